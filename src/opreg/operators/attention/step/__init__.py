"""One token's attention in decoding, with the norms, the rotation and the write to the cache."""

from opreg.operators.attention.step.planner import attention_step

__all__ = ["attention_step"]
