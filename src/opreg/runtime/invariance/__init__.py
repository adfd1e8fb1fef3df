"""`invariant=True`: a token gets the same bits in any batch.

Planners read `target.invariant`. Other code reads `invariance.is_on`, at each call.
"""

is_on = False  # whether the live scope has the option
