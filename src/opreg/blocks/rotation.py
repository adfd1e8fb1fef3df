"""The rotary embedding in plain PyTorch, for the references of the ops that apply it."""

from __future__ import annotations

import torch
from torch import Tensor


def pairs_of(x: Tensor, rot: int, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    if interleaved:
        return x[..., 0:rot:2], x[..., 1:rot:2]
    return x[..., : rot // 2], x[..., rot // 2 : rot]


def halves_of(table: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The table's values for the first and for the second of each pair, for every head."""
    first, second = pairs_of(table[:, None], table.shape[-1])
    return first, first if interleaved else second


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` is `[batch, heads, ..., size]`, and the tables are `[batch or 1, ..., rot]`."""
    rot = cos.shape[-1]
    (cos_a, cos_b), (sin_a, sin_b) = halves_of(cos, interleaved), halves_of(sin, interleaved)
    a, b = pairs_of(x, rot, interleaved)
    return torch.cat((a * cos_a - b * sin_a, b * cos_b + a * sin_b, x[..., rot:]), -1)
