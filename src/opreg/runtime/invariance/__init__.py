"""`invariant=True`: a token gets the same bits in any batch.

Planners read `target.invariant`. Other code reads `invariance.is_on`, at each call. `rules.py` says
what becomes of each op, and `guard.py` refuses the calls that could break the promise.
"""

is_on = False  # whether the live scope has the option
