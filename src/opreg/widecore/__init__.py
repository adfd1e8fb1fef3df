"""Kernels and planners for chips with a few dozen large cores, each with its own buffer.

One program runs on each core and loops over tasks. The code keeps to what the forks of Triton 3.2
accept: no tuples, no choosing between pointers, and no `and` or `or` of constexprs.
"""
