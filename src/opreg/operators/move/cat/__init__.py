"""`torch.cat`, which vstack, hstack and stack decompose to.

`problem` validates a call, `planner` picks a kernel from `kernels`.
"""
