"""Add up the rows that share a key, in a fixed order, and round once.

Sorted keys lie in *runs*, and are cut into *windows* of equal length. `prepare_runs` sums each
window that lies within one run, so that a long run is shared among many programs. Each run then has
one *owner* in `sum_runs`, which adds those sums and the rows at either end.
"""

from __future__ import annotations

import triton
import triton.language as tl

from opreg.core.compiler import asserting
from opreg.core.division import widen
from opreg.operators.indexing.tiles import cells, columns_from, most, number, rows_from
from opreg.operators.sorting import count_below

# What a sum is added to.
ITSELF = tl.constexpr(0)  # the table's row, so that rows without a run are left alone
INPUT = tl.constexpr(1)  # another tensor's
ZERO = tl.constexpr(2)


# fmt: off
@triton.jit
def _add_rows(
    total: tl.tensor, values: tl.tensor, order: tl.tensor,
    start: tl.tensor, count: tl.tensor, gap_start: tl.tensor, gap: tl.tensor,
    row_stride: tl.tensor, column: tl.tensor, column_stride: tl.tensor, inside: tl.tensor,
    VALUES: tl.constexpr, ROWS: tl.constexpr, UNROLL: tl.constexpr, EVICT: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Add the rows at `count` sorted positions from `start`, stepping over a gap."""
    for done in range(0, most(count, ROWS), UNROLL):
        for ahead in tl.static_range(UNROLL):
            position = start + done + ahead
            position += tl.where(position < gap_start, 0, gap)
            live = done + ahead < count
            row = tl.load(order + tl.where(live, position, 0)) * row_stride
            source = cells(values, row, column, column_stride, VALUES, ROWS)
            mask = inside if ROWS * UNROLL == 1 else inside & live
            total += tl.load(source, mask, 0, eviction_policy=EVICT).to(total.dtype)
    return total


# fmt: off
@asserting
@triton.jit
def prepare_runs(
    values: tl.tensor, keys: tl.tensor, order: tl.tensor, bounds: tl.tensor, sums: tl.tensor,
    tasks: tl.tensor, searches: tl.tensor, pieces: tl.tensor,
    count: tl.tensor, depth: tl.tensor, window: tl.tensor,
    size: tl.tensor, allowed: tl.tensor, skip: tl.tensor,
    width: tl.tensor, values_row: tl.tensor, values_column: tl.tensor,
    BLOCK: tl.constexpr, BY_KEY: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, UNROLL: tl.constexpr,
    VALUES: tl.constexpr, SUMS: tl.constexpr,
    EVICT: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    # fmt: on
    """The first `searches` tasks find the bounds of runs, and the rest sum windows.

    `BY_KEY`, every possible key is an owner, and `bounds` gets where its run starts. Otherwise
    every position is, and `bounds` gets where the run that starts there ends.
    An index that was out of range has the key `size`, which fails unless it is below `allowed`.
    """
    count, depth = count.to(tl.int32), depth.to(tl.int32)
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        if task < searches:
            owner = tl.cast(task, tl.int32) * BLOCK + tl.arange(0, BLOCK)
            if BY_KEY:
                tl.store(bounds + owner, count_below(keys, 0, count, owner, depth), owner <= size)
            else:
                key = tl.load(keys + owner, owner < count, 0)
                previous = tl.load(keys + tl.maximum(tl.minimum(owner, count) - 1, 0))
                starts = ((owner == 0) | (key != previous)) & (key < size)
                end = count_below(keys, 0, count, key + 1, depth)
                tl.store(bounds + owner, tl.where(starts, end, owner), owner < count)
            tl.device_assert(tl.load(keys + count - 1) < allowed, "index out of bounds")
        else:
            band = (task - searches) // pieces
            slot = rows_from(band * ROWS, ROWS)
            exists = slot < count // window
            start = tl.where(exists, slot * window, 0)
            first, last = tl.load(keys + start), tl.load(keys + start + window - 1)
            is_wanted = (first < size) & (first != skip)
            length = tl.where(exists & is_wanted & (first == last), window, 0)
            if most(length, ROWS) > 0:
                column = columns_from((task - searches - band * pieces) * COLUMNS, ROWS, COLUMNS)
                inside = column < width // VEC * VEC
                to = cells(sums, slot * width, column, 1, SUMS, ROWS)
                total = _add_rows(
                    tl.zeros(to.shape, sums.dtype.element_ty), values, order, start, length, 0, 0,
                    values_row, column, values_column, inside, VALUES, ROWS, UNROLL, EVICT,
                )  # fmt: skip
                tl.store(to, total, inside if ROWS == 1 else inside & (length > 0))


# fmt: off
@triton.jit
def sum_runs(
    table: tl.tensor, input: tl.tensor, values: tl.tensor,
    keys: tl.tensor, order: tl.tensor, bounds: tl.tensor, sums: tl.tensor,
    tasks: tl.tensor, pieces: tl.tensor, owners: tl.tensor, shift: tl.tensor, width: tl.tensor,
    table_row: tl.tensor, table_column: tl.tensor, values_row: tl.tensor, values_column: tl.tensor,
    skip: tl.tensor, low: tl.tensor, high: tl.tensor,
    ONTO: tl.constexpr, BY_KEY: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, UNROLL: tl.constexpr,
    TABLE: tl.constexpr, VALUES: tl.constexpr, SUMS: tl.constexpr,
    EVICT: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    # fmt: on
    SUM: tl.constexpr = sums.dtype.element_ty
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        band = widen(task, WIDE) // pieces
        column = columns_from((task - band * pieces) * COLUMNS, ROWS, COLUMNS)
        inside = column < width // VEC * VEC
        owner = rows_from(band * ROWS, ROWS)
        exists = owner < owners
        owner = tl.minimum(owner, owners - 1)
        if BY_KEY:
            key, start, end = owner, tl.load(bounds + owner), tl.load(bounds + owner + 1)
        else:
            key, start, end = tl.load(keys + owner), owner, tl.load(bounds + owner)
        length = tl.where(exists & (key != skip), end - start, 0)
        if not BY_KEY:
            key = tl.where(length > 0, key, 0)  # a bad one must not reach an address
        writes = length > 0 if ONTO == ITSELF else exists
        mask = inside if ROWS == 1 else inside & writes
        to = cells(table, key * table_row, column, table_column, TABLE, ROWS)
        before = tl.zeros(to.shape, table.dtype.element_ty)
        if ONTO == INPUT:
            before = tl.load(cells(input, key * table_row, column, table_column, TABLE, ROWS), mask)

        if most(length, ROWS) > 0:
            if ONTO == ITSELF:
                before = tl.load(to, mask)
            first = ((start - 1) >> shift) + 1
            windows = tl.maximum(((start + length) >> shift) - first, 0)
            total = _add_rows(
                tl.zeros(to.shape, SUM), values, order,
                start, length - (windows << shift), first << shift, windows << shift,
                values_row, column, values_column, inside, VALUES, ROWS, UNROLL, EVICT,
            )  # fmt: skip
            for done in range(0, most(windows, ROWS), UNROLL):
                for ahead in tl.static_range(UNROLL):
                    source = cells(sums, (first + done + ahead) * width, column, 1, SUMS, ROWS)
                    live = inside if ROWS * UNROLL == 1 else inside & (done + ahead < windows)
                    total += tl.load(source, live, 0)
            after = (before.to(SUM) + total * number(low, high, SUM)).to(before.dtype)
            tl.store(to, after if ROWS == 1 else tl.where(length > 0, after, before), mask)
        elif ONTO != ITSELF:
            tl.store(to, before, mask)
