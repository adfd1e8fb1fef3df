"""Where repeated indices write an element twice, either value may stay."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.core.tensors import same


def of_index_put(
    ours: list[Tensor],
    native: list[Tensor],
    input: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    *_: Any,
) -> list[Tensor] | None:
    if accumulate:
        return None
    stayed = same(torch.ops.aten.index(ours[0], indices), values).int()
    return _settled(ours, native, torch.ops.aten.index_put_(_zeros(input), indices, stayed, True))


def of_index_copy(
    ours: list[Tensor], native: list[Tensor], input: Tensor, dim: int, index: Tensor, source: Tensor
) -> list[Tensor]:
    stayed = same(ours[0].index_select(dim, index), source).int()
    return _settled(ours, native, _zeros(input).index_add_(dim, index, stayed))


def of_scatter(
    ours: list[Tensor], native: list[Tensor], input: Tensor, dim: int, index: Tensor, src: Any
) -> list[Tensor]:
    if not isinstance(src, Tensor):  # a number leaves no choice
        return ours
    written = src[tuple(slice(size) for size in index.shape[: src.dim()])]
    stayed = same(ours[0].gather(dim, index), written).int()
    return _settled(ours, native, _zeros(input).scatter_add_(dim, index, stayed))


def _zeros(input: Tensor) -> Tensor:
    return torch.zeros(input.shape, dtype=torch.int32, device=input.device)


def _settled(ours: list[Tensor], native: list[Tensor], writes_that_stayed: Tensor) -> list[Tensor]:
    return [torch.where(writes_that_stayed > 0, native[0], ours[0])]
