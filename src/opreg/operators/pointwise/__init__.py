"""Ops whose every result element depends only on the inputs' elements at the same place.

`declare.py` turns a formula into an op. Most other modules hold nothing but formulas.
"""
