"""Which of the kernels' activations a model's `act_fn` is."""

from __future__ import annotations

from typing import Any

from torch import nn

from opreg.core.torch_private import is_bare
from opreg.models.stock import is_own

_NAMES = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


def activation_name(act_fn: Any) -> str | None:
    """`None` for any other, and for one that has hooks or has been patched."""
    if not isinstance(act_fn, nn.Module):
        return "silu" if act_fn is nn.functional.silu else None
    kind = type(act_fn)
    if is_bare(act_fn) and is_own(kind.forward, kind.__module__):
        return _NAMES.get((kind.__module__, kind.__name__))
    return None
