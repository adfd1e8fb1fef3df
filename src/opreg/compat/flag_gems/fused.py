"""`flag_gems.fused`: its layers that opreg has kernels for, with its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.operators.moe.sum.function import moe_sum

__all__ = [
    "add_rms_norm",
    "apply_rotary_pos_emb",
    "cross_entropy_loss",
    "fused_add_rms_norm",
    "geglu",
    "gelu_and_mul",
    "moe_sum",
    "silu_and_mul",
    "silu_and_mul_out",
    "swiglu",
]


def silu_and_mul(A: Tensor, B: Tensor) -> Tensor:
    return fused.swiglu(*torch.broadcast_tensors(A, B))


def silu_and_mul_out(A: Tensor, B: Tensor, out: Tensor) -> Tensor:
    return out.copy_(silu_and_mul(A, B))


def gelu_and_mul(x: Tensor, y: Tensor, approximate: str = "none") -> Tensor:
    return fused.geglu(*torch.broadcast_tensors(x, y), approximate=approximate)


def swiglu(input_tensor: Tensor, quantizer: object = None) -> Tensor:
    """FlagGems ignores `quantizer` too."""
    return fused.swiglu(input_tensor)


def geglu(input_tensor: Tensor, quantizer: object = None) -> Tensor:
    return fused.geglu(input_tensor, approximate="tanh")


def add_rms_norm(
    x1: Tensor, x2: Tensor, normalized_shape: Sequence[int], weight: Tensor, eps: float = 1e-5
) -> Tensor:
    return _add_and_normalize(x1, x2, len(normalized_shape), weight, eps)[0]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, normalized_shape: Sequence[int], weight: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """In place: `residual` gets the sum, and `x` its norm."""
    normalized, total = _add_and_normalize(x, residual, len(normalized_shape), weight, eps)
    return x.copy_(normalized), residual.copy_(total)


def _add_and_normalize(
    x: Tensor, residual: Tensor, dims: int, weight: Tensor, eps: float
) -> list[Tensor]:
    results = fused.add_rms_norm(x.flatten(-dims), residual.flatten(-dims), weight.flatten(), eps)
    return [each.reshape(x.shape) for each in results]


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`q` and `k` are `[..., heads, dim]`, and `cos` and `sin` are `[positions, dim / 2]`."""
    seq = q.shape[-3]
    places = slice(seq) if position_ids is None else position_ids.reshape(-1, seq)
    cos, sin = (each[places].tile(1, 1, 2) for each in (cos, sin))
    heads = [each.reshape(-1, *each.shape[-3:]).transpose(1, 2) for each in (q, k)]
    results = []
    for given, found in zip(
        (q, k), fused.rotary(heads[0], heads[1], cos, sin, interleaved=rotary_interleaved)
    ):
        if rotary_interleaved:  # opreg leaves the pairs apart, in the two halves
            found = found.unflatten(-1, (2, -1)).mT
        found = found.transpose(1, 2).reshape(given.shape)
        results.append(given.copy_(found) if inplace else found)
    return results[0], results[1]


def cross_entropy_loss(
    inp: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction}
    options["label_smoothing"] = label_smoothing
    if inp.dim() == 2 and target.dim() == 1:
        return fused.cross_entropy(inp, target, class_weight=weight, **options).to(inp.dtype)
    return functional.cross_entropy(inp, target, weight, **options)
