"""Parts that kernels and planners of several families share."""
