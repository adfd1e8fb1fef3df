"""A layer as a chain of steps, of which each unbroken run is one autograd node."""
