"""Rows along any dim, cut into tiles: the engine under reductions, softmax and norms."""
