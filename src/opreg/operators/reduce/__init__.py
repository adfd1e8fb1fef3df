"""Reductions, softmax, cumsum and topk, along any dim."""
