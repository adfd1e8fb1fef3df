"""SwiGLU and GeGLU, and both their gradients from one pass over their inputs."""
