"""Cut a sum of many rows into passes, which sort in the same scratch memory one after another."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from opreg.blocks.sorting import MAX_KEYS
from opreg.core.geometry import cdiv
from opreg.core.plan import Decline
from opreg.operators.index.access import Access, Operand
from opreg.operators.index.draft import Draft
from opreg.operators.index.moves import clear, copy
from opreg.operators.index.sums import Rows, add_in_order, as_rows, sum_type, visits_table

# A row takes up to 44 bytes. With the chunks' sums and a widened table, that fits `MAX_SCRATCH`.
PASS_ROWS = 2**19
SUMS_BYTES = 2**23  # half as many beside a widened table, and twice as many beside few rows
WIDENED = 2**20  # elements of a 16-bit table that stays in fp32 between passes


def add_in_passes(
    draft: Draft, rows: Rows, input: Operand | None, whole: bool, alpha: float, skip: int | None
) -> None:
    """As `add_in_order`. If `whole`, all the values for one element come in the same pass.

    That is for calls in which PyTorch also sorts all the ids, and rounds once.
    """
    if rows.number > MAX_KEYS:
        raise Decline("there are too many ids to sort")
    # Where ids and values are read as they lie, a row takes 20 bytes.
    is_simple = [(strides[0], *strides[2:]) for _, strides in rows.dims] == [(0, 1)]
    if _cut(rows, whole) is None or (is_simple and rows.number <= 2 * PASS_ROWS):
        room = SUMS_BYTES * (1 + (rows.number <= PASS_ROWS // 2))
        add_in_order(draft, rows, input, visits_table(rows, input), alpha, skip, room)
        return

    table = total = rows.access.table
    dtype = table.spec.dtype
    if not whole and dtype in (torch.float16, torch.bfloat16) and table.spec.span <= WIDENED:
        spec = table.spec._replace(dtype=sum_type(dtype), misalignment=0)
        total = Operand(draft.scratch(spec.span, spec.dtype).position, spec)
    if input is not total:
        clear(draft, total) if input is None else copy(draft, input, total)
    kept = len(draft.extras)
    for part in _parts(rows.access._replace(table=total), whole):
        draft.extras.reuse_from(kept)
        own = part.access.table
        add_in_order(draft, part, own, visits_table(part, own), alpha, skip, SUMS_BYTES // 2)
    if total is not table:
        copy(draft, total, table)


def _cut(rows: Rows, whole: bool) -> int | None:
    """Which of the rows' dims to cut. One that moves through the table leaves every run whole."""
    if rows.number <= PASS_ROWS:
        return None
    long = [d for d, (size, _) in enumerate(rows.dims) if size > 1]
    apart = [d for d in long if rows.dims[d][1][0]]
    return apart[-1] if apart else None if whole else long[-1]


def _parts(access: Access, whole: bool) -> Iterator[Rows]:
    rows = as_rows(access)
    if (cut := _cut(rows, whole)) is None:
        yield rows
        return
    length, strides = rows.dims[cut]
    count = cdiv(length, max(1, PASS_ROWS // (rows.number // length)))
    thickness, first = cdiv(length, count), 0
    along = rows.width, (rows.table_column, rows.values_column, *[0] * len(access.picks))
    operands = access.table, access.values, *[pick.ids for pick in access.picks]
    while first < length:
        table, values, *indices = [
            each._replace(start=each.start + first * stride)
            for each, stride in zip(operands, strides)
        ]
        picks = [pick._replace(ids=ids) for pick, ids in zip(access.picks, indices)]
        dims = [along, *rows.dims]
        dims[1 + cut] = min(thickness, length - first), strides
        yield from _parts(Access(table, values, picks, dims, access.wraps), whole)
        first += thickness
