"""Fused layers of a transformer, for inference and training. `docs/fused.md` describes them."""

from opreg.fused.glu import geglu, swiglu
from opreg.fused.norm import add_rms_norm, rms_norm
from opreg.fused.rotation import rotary

__all__ = [
    "add_rms_norm",
    "geglu",
    "rms_norm",
    "rotary",
    "swiglu",
]
