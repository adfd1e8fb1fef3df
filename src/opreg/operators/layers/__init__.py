"""The fused layers around a transformer's matmuls. `docs/fused.md` describes them."""

from opreg.operators.layers.glu import (
    plan_geglu,
    plan_geglu_backward,
    plan_swiglu,
    plan_swiglu_backward,
)
from opreg.operators.layers.norm import plan_add_rms_norm, plan_fused_rms_norm
from opreg.operators.layers.norm_backward import plan_fused_rms_norm_backward
from opreg.operators.layers.rotary import plan_rotary, plan_rotary_backward

__all__ = [
    "plan_add_rms_norm",
    "plan_fused_rms_norm",
    "plan_fused_rms_norm_backward",
    "plan_geglu",
    "plan_geglu_backward",
    "plan_rotary",
    "plan_rotary_backward",
    "plan_swiglu",
    "plan_swiglu_backward",
]
