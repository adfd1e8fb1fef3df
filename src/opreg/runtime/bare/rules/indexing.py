"""Ops that pick elements by a mask or reorder them, from prefix sums and lookups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.plan import Decline
from opreg.core.torch_private import aten_overload
from opreg.runtime.bare.rules.table import rule

Indices = Sequence[Tensor | None]


def _count_to(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, device=like.device)


@rule("nonzero")
def nonzero(input: Tensor) -> Tensor:
    is_set = (input != 0).flatten()
    ranks = is_set.cumsum(0)
    count = int(ranks[-1]) if len(ranks) else 0
    result = ranks.new_empty(count, input.dim())
    if count:
        # The zeros all go to slot 0, which is dropped.
        flat = ranks.new_zeros(count + 1)
        flat = flat.scatter_add_(0, ranks * is_set, _count_to(len(ranks), ranks) * is_set)[1:]
        for dim in reversed(range(input.dim())):
            result[:, dim] = flat % input.shape[dim]
            flat = flat // input.shape[dim]
    return result


def _without_masks(input: Tensor, indices: Indices) -> list[Tensor | None]:
    expanded: list[Tensor | None] = []
    for each in indices:
        if each is None or each.dtype not in (torch.bool, torch.uint8):
            expanded.append(each)
        elif each.shape != input.shape[len(expanded) :][: each.dim()]:
            raise IndexError(
                f"The shape of the mask {list(each.shape)} at index {len(expanded)} does not "
                f"match the shape of the indexed tensor {list(input.shape)}"
            )
        else:
            expanded += each.nonzero().unbind(1)
    return expanded


@rule("index.Tensor")
def index(input: Tensor, indices: Indices) -> Tensor:
    return aten_overload("index.Tensor")(input, _without_masks(input, indices))


@rule("_index_put_impl_")
def index_put_(
    input: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    indices = _without_masks(input, indices)
    if any(each is not None and not each.numel() for each in indices) or not input.numel():
        return input
    return aten_overload("_index_put_impl_")(input, indices, values.clone(), accumulate, unsafe)


@rule("masked_select")
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, _need_bool(mask))
    return input.flatten()[mask.flatten()]


@rule("masked_scatter_")
def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    places = _need_bool(mask).expand_as(input).flatten().nonzero()[:, 0]
    if len(places) > source.numel():
        raise RuntimeError("masked_scatter: source has fewer elements than the mask has ones")
    return put_(input, places, source.flatten()[: len(places)])


def _need_bool(mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"expected a mask of torch.bool, not of {mask.dtype}")
    return mask


@rule("put_")
def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = input.flatten().index_put((index.flatten(),), source.flatten(), accumulate)
    return input.copy_(flat.view(input.shape))


@rule("flip")
def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    if len({range(max(1, input.dim()))[dim] for dim in dims}) < len(dims):
        raise RuntimeError(f"flip: a dim appears multiple times in {dims}")
    for dim in dims if input.dim() else ():
        last = input.shape[dim] - 1
        input = input.index_select(dim, torch.arange(last, -1, -1, device=input.device))
    return input


@rule("repeat_interleave.Tensor")
def repeated_places(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if len(repeats) and repeats.amin() < 0:
        raise RuntimeError("repeats can not be negative")
    ends = repeats.cumsum(0)
    total = int(ends[-1]) if len(ends) else 0
    if output_size not in (None, total):
        raise RuntimeError(f"output_size is {output_size}, but the repeats add up to {total}")
    steps = ends.new_zeros(total + 1).index_add_(0, ends, torch.ones_like(ends))
    return steps[:total].cumsum(0).to(repeats.dtype)


@rule("bincount")
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.dim() != 1 or input.is_floating_point() or (len(input) and input.amin() < 0):
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs")
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    length = max(minlength, int(input.amax()) + 1 if len(input) else 0)
    return weights.new_zeros(length).index_add_(0, input.long(), weights)


@rule("scatter.src", "scatter.value", "scatter_add", "index_add", "index_copy")
def unchanged(input: Tensor, dim: int, index: Tensor, source: Any, **_: Any) -> Tensor:
    """Where there are no indices. With some, a kernel is the only way."""
    if index.numel():
        raise Decline
    return input.clone()
