"""The local steps of a sharded table: looking rows up, and merging their gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.blocks.references import FLOATS, INDICES, adjacent, need_one_device, need_tensor
from opreg.runtime.direct.library import define


def merge_rows(rows: Tensor, ids: Tensor, bound: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sum the rows that share an id, and ignore ids outside `[0, bound)`. It records no gradient.

    Returns `size` sums, their ids in ascending order, and how many there are. Past that count the
    sums are zero and the ids -1.
    """
    rows = adjacent(rows.detach() if rows.requires_grad else rows)
    return _merge_rows(rows, ids.contiguous(), bound, size)


def _merge_fake(rows: Tensor, ids: Tensor, bound: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    need_tensor("merge_rows", "rows", rows, ("count", "width"), FLOATS)
    need_tensor("merge_rows", "ids", ids, ("count",), INDICES)
    need_one_device("merge_rows", rows=rows, ids=ids)
    count = rows.shape[0]
    if ids.shape[0] != count:
        raise ValueError(f"merge_rows: there are {count} rows, but {ids.shape[0]} ids")
    if not 0 <= bound < 2**31 or (size < count and size < bound):
        raise ValueError(f"merge_rows: {count} ids below {bound} do not fit a size of {size}")
    unique, runs = (ids.new_empty(length, dtype=torch.int32) for length in (size, 1))
    return rows.new_empty(size, rows.shape[1]), unique, runs


def _merge_reference(
    rows: Tensor, ids: Tensor, bound: int, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    _merge_fake(rows, ids, bound, size)
    keys, order = torch.where((ids >= 0) & (ids < bound), ids, bound).sort(stable=True)
    starts = (keys.diff(prepend=keys.new_full((1,), -1)) != 0) & (keys < bound)
    run = torch.where(keys < bound, starts.cumsum(0) - 1, size)  # dead rows go to a spare one
    precise = rows[order].to(torch.promote_types(rows.dtype, torch.float32))
    sums = precise.new_zeros(size + 1, rows.shape[1])
    # Each is the one that adds in a fixed order there.
    if rows.is_cpu:
        sums.index_add_(0, run, precise)
    else:
        sums.index_put_((run,), precise, accumulate=True)
    unique = keys.new_full((size + 1,), -1, dtype=torch.int32).scatter_(0, run, keys.int())
    count = starts.sum(0, keepdim=True, dtype=torch.int32)
    return sums[:size].to(rows.dtype, copy=True), unique[:size].clone(), count


_merge_rows = define(
    "merge_rows(Tensor rows, Tensor ids, SymInt bound, SymInt size) -> (Tensor, Tensor, Tensor)",
    _merge_reference,
    _merge_fake,
)
