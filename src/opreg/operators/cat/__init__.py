"""`torch.cat`, which vstack, hstack and stack decompose to.

`problem` validates a call, `planner` picks a kernel from `kernels`.
"""

from opreg.operators.cat.planner import plan

__all__ = ["plan"]
