"""Ops whose every result element depends only on the inputs' elements at the same place.

`declare.py` turns a formula into an op. The modules imported here hold nothing but formulas.
"""

from opreg.operators.pointwise.activations import *  # noqa: F403
from opreg.operators.pointwise.arithmetic import *  # noqa: F403
from opreg.operators.pointwise.logic import *  # noqa: F403
from opreg.operators.pointwise.moves import *  # noqa: F403
from opreg.operators.pointwise.unary import *  # noqa: F403
