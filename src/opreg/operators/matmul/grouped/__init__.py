"""Matmuls in which each group of rows has a matrix of its own, as an MoE layer's experts do.

Group `g` is rows `ends[g - 1]` to `ends[g]`. Only the device reads `ends`. Rows past the last group
are never read, and in a result or a gradient they are not initialised.
"""
