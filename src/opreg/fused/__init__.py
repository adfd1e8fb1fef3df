"""Fused layers of a transformer, for inference and training. `docs/fused.md` describes them."""

from opreg.fused.experts import moe_experts
from opreg.fused.glu import geglu, swiglu
from opreg.fused.linear_loss import linear_cross_entropy
from opreg.fused.loss import cross_entropy
from opreg.fused.norm import add_rms_norm, rms_norm
from opreg.fused.rotation import rotary
from opreg.fused.routing import moe_route

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "geglu",
    "linear_cross_entropy",
    "moe_experts",
    "moe_route",
    "rms_norm",
    "rotary",
    "swiglu",
]
