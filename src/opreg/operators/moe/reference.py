"""The MoE steps in plain PyTorch, and their fake kernels, which check the arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.blocks.references import FLOATS, INDICES, need_one_device, need_tensor
from opreg.operators.table.take_rows import rows_or_zeros

INT32 = torch.int32


def sort_fake(ids: Tensor, buckets: int, width: int, checked: bool) -> tuple[Tensor, ...]:
    need_tensor("moe_sort", "topk_ids", ids, ("tokens", "top_k"), INDICES)
    if buckets < 1 or width < 1 or buckets * width >= 2**31:
        raise ValueError(f"moe_sort: num_experts must be from 1 to 2^31 - 1, not {buckets * width}")
    shapes = ((ids.numel(),), ids.shape, (buckets + (3 if checked else 1),))
    return tuple(ids.new_empty(shape, dtype=INT32) for shape in shapes)


def sort(ids: Tensor, buckets: int, width: int, checked: bool) -> tuple[Tensor, ...]:
    kinds = sort_fake(ids, buckets, width, checked)[2].shape[0]
    valid = (ids >= 0) & (ids < buckets * width)
    keys = torch.where(valid, ids.long() // width, buckets)
    if checked:
        repeats = (ids.unsqueeze(2) == ids.unsqueeze(1)).tril(-1).any(2)
        keys = torch.where(valid & repeats, buckets + 2, keys)
        keys = torch.where(valid | (ids == -1), keys, buckets + 1)
    keys, order = keys.flatten().sort(stable=True)
    rows = torch.where(keys < buckets, torch.arange(len(keys), device=ids.device), -1)
    slots = torch.empty_like(rows).scatter(0, order, rows).view(ids.shape)
    edges = torch.searchsorted(keys, torch.arange(kinds + 1, device=ids.device))
    return order.to(INT32), slots.to(INT32), edges.diff().to(INT32)


def _check_maps(op: str, data: Tensor, slots: Tensor, sources: Tensor) -> None:
    need_tensor(op, "routing.slots", slots, ("tokens", "top_k"), (INT32,))
    need_tensor(op, "routing.order", sources, ("rows",), (INT32,))
    need_one_device(op, input=data, slots=slots, order=sources)


def permute_fake(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    need_tensor("moe_permute", "x", x, ("tokens", "hidden"))
    _check_maps("moe_permute", x, slots, sources)
    if x.shape[0] != slots.shape[0]:
        raise ValueError(
            f"moe_permute: x has {x.shape[0]} tokens, but the routing is for {slots.shape[0]}"
        )
    return x.new_empty(sources.shape[0], x.shape[1])


def _filling(slots: Tensor, sources: Tensor) -> Tensor:
    """Each row's flat slot, or -1 if no slot points to it."""
    pointed_to = rows_or_zeros(slots.reshape(-1, 1) + 1, sources).squeeze(1) - 1
    rows = torch.arange(sources.shape[0], device=sources.device)
    return torch.where(pointed_to == rows, sources, -1)


def permute(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    permute_fake(x, slots, sources)
    return rows_or_zeros(x, _filling(slots, sources) // max(slots.shape[1], 1))


def unpermute_fake(rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor | None) -> Tensor:
    op = "moe_unpermute"
    need_tensor(op, "rows", rows, ("rows", "hidden"), FLOATS)
    _check_maps(op, rows, slots, sources)
    if rows.shape[0] != sources.shape[0]:
        raise ValueError(
            f"{op}: there are {rows.shape[0]} rows, but the routing is for {sources.shape[0]}"
        )
    if weights is not None:
        need_tensor(op, "weights", weights, ("tokens", "top_k"), FLOATS)
        need_one_device(op, rows=rows, weights=weights)
        if weights.shape != slots.shape:
            raise ValueError(
                f"{op}: weights must have shape {list(slots.shape)}, not {list(weights.shape)}"
            )
    return rows.new_empty(slots.shape[0], rows.shape[1])


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _only_live(values: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    return torch.where((slots >= 0) & (slots < rows.shape[0]), values, 0)


def unpermute(rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor | None) -> Tensor:
    unpermute_fake(rows, slots, sources, weights)
    terms = _precise(rows_or_zeros(rows, slots))
    if weights is not None:
        terms = terms * _only_live(weights, slots, rows).unsqueeze(2)
    return terms.sum(1).to(rows.dtype)


def unpermute_backward_fake(
    grad: Tensor, rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    result = unpermute_fake(rows, slots, sources, weights)
    if (grad.shape, grad.dtype, grad.device) != (result.shape, result.dtype, result.device):
        raise ValueError("moe_unpermute: the gradient's shape, dtype or device is not the result's")
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


def unpermute_backward(
    grad: Tensor, rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    unpermute_backward_fake(grad, rows, slots, sources, weights)
    upstream = _precise(grad).unsqueeze(1)
    dots = (upstream * rows_or_zeros(rows, slots)).sum(2)
    scaled = (upstream * weights.unsqueeze(2)).to(rows.dtype).flatten(0, 1)
    grad_rows = rows_or_zeros(scaled, _filling(slots, sources))
    return grad_rows, _only_live(dots, slots, rows).to(weights.dtype)
