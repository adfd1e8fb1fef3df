"""Fused layers of a transformer, for inference and training. `docs/fused.md` describes them."""

from opreg.fused.attending import attention
from opreg.fused.experts import moe_experts
from opreg.fused.layers import add_rms_norm, geglu, moe_route, rms_norm, rotary, swiglu
from opreg.fused.linear_loss import linear_cross_entropy
from opreg.fused.logprobs import token_logprobs
from opreg.fused.loss import cross_entropy
from opreg.fused.sampling import sample

__all__ = [
    "add_rms_norm",
    "attention",
    "cross_entropy",
    "geglu",
    "linear_cross_entropy",
    "moe_experts",
    "moe_route",
    "rms_norm",
    "rotary",
    "sample",
    "swiglu",
    "token_logprobs",
]
