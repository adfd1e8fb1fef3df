"""Add scattered elements to a 16-bit table through fp32, one slab of the table at a time.

Each slab is widened into the same scratch memory, which is small enough to stay in the cache. It
takes its values atomically there, and is rounded on the way back.
"""

from __future__ import annotations

from math import prod

import torch

from opreg.core.geometry import Dim, cdiv, dense_strides
from opreg.operators.index.access import Access, Operand, Pick
from opreg.operators.index.draft import Draft, halves
from opreg.operators.index.moves import ADD, copy, move

SPARSEST = 8  # elements of the table for each value; past it, sorting the values costs less
COLUMN_GROUP = 64


def fits_slabs(access: Access, slab_bytes: int) -> bool:
    if len(access.picks) > 1:
        return False
    kept = [size for size, strides in access.dims if strides[0] and size > 1]
    reached = prod(kept) * access.picks[0].size
    thinnest = reached // access.dims[_cut(access)][0] if kept else reached
    return reached <= SPARSEST * access.numel and 4 * thinnest <= slab_bytes


def _cut(access: Access) -> int:
    """The dim to cut slabs along: the table's outermost, of those that are not indexed."""
    dims = access.dims
    return max(range(len(dims)), key=lambda d: dims[d][1][0] if dims[d][0] > 1 else 0)


def add_through_slabs(draft: Draft, access: Access, input: Operand, alpha: float) -> None:
    """The table becomes `input`, which may be itself, plus the values."""
    table, values, (pick,), dims, wraps = access
    dims = [(size, strides) if size > 1 else (1, (0, 0, 0)) for size, strides in dims]
    # What the indices can reach of the table: a size and a stride for each dim, then the indexed.
    reach = [(size if strides[0] else 1, strides[0]) for size, strides in dims]
    reach.append((pick.size, pick.step))
    reached = prod([size for size, _ in reach])
    if input is not table and (input.spec.strides, reached) != (
        table.spec.strides,
        table.spec.numel,
    ):
        copy(draft, input, table)
        input = table

    cut = _cut(access)
    length, (table_stride, values_stride, index_stride) = reach[cut][0], dims[cut][1]
    thickness = min(length, draft.target.config("slabs")["SLAB_BYTES"] // 4 // (reached // length))
    if COLUMN_GROUP < thickness < length:
        thickness -= thickness % COLUMN_GROUP
    sizes = [thickness if d == cut else size for d, (size, _) in enumerate(reach)]
    dense = dense_strides(sizes, sorted(range(len(reach)), key=lambda d: reach[d][1]))
    slab, scalar = draft.scratch(prod(sizes), torch.float32), halves(alpha, torch.float32)
    for number in range(cdiv(length, thickness)):
        first = number * thickness
        sizes[cut] = min(thickness, length - first)
        region: list[Dim] = [
            (size, (stride, own)) for size, (_, stride), own in zip(sizes, reach, dense)
        ]
        walk = [
            (size, (own, *strides[1:])) if strides[0] else (whole, strides)
            for size, own, (whole, strides) in zip(sizes, dense, dims)
        ]
        part = Pick(pick.ids._replace(start=first * index_stride), pick.size, dense[-1])
        terms = values._replace(start=first * values_stride)
        copy(draft, input._replace(start=first * table_stride), slab, region)
        move(draft, ADD, Access(slab, terms, [part], walk, wraps), scalar)
        back: list[Dim] = [(size, (own, stride)) for size, (stride, own) in region]
        copy(draft, slab, table._replace(start=first * table_stride), back)
