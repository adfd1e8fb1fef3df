"""`torch.gather`. `problem` validates a call, `planner` picks a kernel from `kernels`."""
