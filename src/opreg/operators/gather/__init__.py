"""`torch.gather`. `problem` validates a call, `planner` picks a kernel from `kernels`."""

from opreg.operators.gather.planner import plan

__all__ = ["plan"]
