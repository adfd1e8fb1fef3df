"""Cross-entropy over the last dim, and its backward. Each reads the logits once."""

from opreg.operators.cross_entropy.planner import backward, forward

__all__ = ["backward", "forward"]
