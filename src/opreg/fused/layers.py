"""The layers that are one op each, with their defaults."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.operators.layers.glu import ops as glu
from opreg.operators.layers.rms_norm import forward as norms
from opreg.operators.layers.rotary import ops as rotation
from opreg.operators.moe import route


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, the last dim of `gate` holds the gate and then `up`."""
    return glu.swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate) * up`, with `up` as in `swiglu`."""
    return glu.geglu(gate, up, approximate)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x², -1) + eps) * (offset + weight)`, rounded once to `dtype` or else x's."""
    return norms.fused_rms_norm(x, weight, eps, offset, dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one pass."""
    return norms.add_rms_norm(x, residual, weight, eps, offset, dtype)


def rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Rotate the first `rot` features of `q` and `k`, which are `[batch, heads, seq, dim]`.

    `cos` and `sin` are `[batch or 1, seq, rot]`. Feature `i` pairs with `i + rot / 2`. If
    `interleaved`, `2i` pairs with `2i + 1`, and they go to `i` and `i + rot / 2`. With the weights,
    each head first goes through `rms_norm`. Results lie in memory as `[batch, seq, heads, dim]`.
    """
    return rotation.rotary(q, k, cos, sin, q_weight, k_weight, eps, interleaved)


def moe_route(
    logits: Tensor, top_k: int, *, normalize: bool = True, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The `top_k` greatest of `logits[..., experts].softmax(-1)`, and their int64 ids.

    The weights are in `dtype` or the logits', and with `normalize` add up to one. Of equal logits,
    the lowest id goes first.
    """
    return route.moe_route(logits, top_k, normalize, dtype)
