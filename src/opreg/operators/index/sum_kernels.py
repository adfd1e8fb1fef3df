"""Add up the rows that share a key, in a fixed order, and round once.

Sorted keys lie in *runs*. A short run falls to its *owner*, which adds a row at a time. That would
stall on a hot key, so a long run is cut into narrow strips, each summed `DEPTH` rows at a time by
one of the first tasks. Before that, `prepare_runs` sums each *window* that lies within one run.

`BY_KEY`, every possible key is an owner, and `bounds` holds where its run starts. Otherwise every
sorted position is, and `bounds` holds its run's end if it is the first, or else its run's start.
"""

from __future__ import annotations

from opreg.blocks.division import widen
from opreg.blocks.sorting import count_below
from opreg.core.faults import asserting, require
from opreg.core.language import jit, tl
from opreg.operators.index.tiles import cells, columns_from, down, most, number, rows_from

# What a sum is added to.
ITSELF = tl.constexpr(0)  # the table's row, so that rows without a run are left alone
INPUT = tl.constexpr(1)  # another tensor's
ZERO = tl.constexpr(2)


# fmt: off
@jit
def _add_rows(
    total: tl.tensor, values: tl.tensor, order: tl.tensor,
    start: tl.tensor, count: tl.tensor, longest: tl.tensor, gap_start: tl.tensor, gap: tl.tensor,
    row_stride: tl.tensor, column: tl.tensor, column_stride: tl.tensor, inside: tl.tensor,
    ORDERED: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    UNROLL: tl.constexpr, EVICT: tl.constexpr,
) -> tl.tensor:
    """Add to each row every `STEP`-th of `count` rows from `start`, stepping over a gap."""
    for done in range(0, longest, STEP * UNROLL):
        for ahead in tl.static_range(UNROLL):
            live = done + ahead * STEP < count
            row = start + (done + ahead * STEP)
            row = tl.where(live, row + tl.where(row < gap_start, 0, gap), 0)
            if ORDERED:
                row = tl.load(order + row)
            row = down(row * row_stride, ROWS)
            source = cells(values, row, column, column_stride, LAYOUT, ROWS)
            mask = inside if ROWS * UNROLL == 1 else inside & down(live, ROWS)
            total += tl.load(source, mask, 0, eviction_policy=EVICT).to(total.dtype)
    return total


@jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        return tl.zeros([COLUMNS], dtype)
    else:
        return tl.zeros([ROWS, COLUMNS], dtype)


@jit
def _one_row(total: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        return total
    else:
        return tl.sum(total, 0)


@asserting
@jit
def prepare_runs(
    values: tl.tensor, keys: tl.tensor, order: tl.tensor, bounds: tl.tensor, sums: tl.tensor,
    tasks: tl.tensor, searches: tl.tensor, strips: tl.tensor,
    count: tl.tensor, levels: tl.tensor, window: tl.tensor,
    size: tl.tensor, allowed: tl.tensor, skip: tl.tensor,
    width: tl.tensor, values_row: tl.tensor, values_column: tl.tensor, values_start: tl.tensor,
    BLOCK: tl.constexpr, BY_KEY: tl.constexpr, DEPTH: tl.constexpr, STRIP: tl.constexpr,
    VEC: tl.constexpr, UNROLL: tl.constexpr, VALUES: tl.constexpr, SUMS: tl.constexpr,
    EVICT: tl.constexpr, WIDE: tl.constexpr,
    faults: tl.tensor,
) -> None:
    """The first `searches` tasks find `bounds`, and the rest sum a strip of a window.

    An index that was out of range has the key `size`, which fails unless it is below `allowed`.
    """
    count, levels = count.to(tl.int32), levels.to(tl.int32)
    values += values_start
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        if task < searches:
            owner = tl.cast(task, tl.int32) * BLOCK + tl.arange(0, BLOCK)
            if BY_KEY:
                tl.store(bounds + owner, count_below(keys, 0, count, owner, levels), owner <= size)
            else:
                key = tl.load(keys + owner, owner < count, 0)
                previous = tl.load(keys + tl.maximum(tl.minimum(owner, count) - 1, 0))
                is_first = (owner == 0) | (key != previous)
                bound = count_below(keys, 0, count, key + is_first.to(tl.int32), levels)
                tl.store(bounds + owner, tl.where(key < size, bound, owner), owner < count)
            require(tl.load(keys + count - 1) < allowed, faults, "index out of bounds")
        else:
            slot = (task - searches) // strips
            first, last = tl.load(keys + slot * window), tl.load(keys + slot * window + window - 1)
            if ((first == last) & (first < size)) & (first != skip):
                left = (task - searches - slot * strips) * STRIP
                column, lane = columns_from(left, DEPTH, STRIP), rows_from(slot * 0, DEPTH)
                total = _add_rows(
                    _zeros(DEPTH, STRIP, sums.dtype.element_ty), values, order,
                    slot * window + lane, window - lane, window, 0, 0,
                    values_row, column, values_column, column < width // VEC * VEC,
                    True, VALUES, DEPTH, DEPTH, UNROLL, EVICT,
                )
                across = columns_from(left, 1, STRIP)
                to = cells(sums, slot * width, across, 1, SUMS, 1)
                tl.store(to, _one_row(total, DEPTH), across < width // VEC * VEC)


@jit
def _before(
    table: tl.tensor, input: tl.tensor, row: tl.tensor, column: tl.tensor, stride: tl.tensor,
    mask: tl.tensor,
    ONTO: tl.constexpr, TABLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    if ONTO == ZERO:
        return _zeros(ROWS, COLUMNS, table.dtype.element_ty)
    else:
        return tl.load(cells(input, row, column, stride, TABLE, ROWS), mask)


@jit
def _run_at(
    keys: tl.tensor, bounds: tl.tensor, position: tl.tensor, size: tl.tensor, BY_KEY: tl.constexpr
) -> tl.tensor:
    """The key at a sorted position, and the start and end of its run. A bad key's is empty."""
    key = tl.load(keys + position)
    if BY_KEY:
        return key, tl.load(bounds + key), tl.load(bounds + tl.minimum(key + 1, size))
    else:
        start = tl.minimum(tl.load(bounds + position), position.to(tl.int32))
        return key, start, tl.load(bounds + start)


@jit
def sum_runs(
    table: tl.tensor, input: tl.tensor, values: tl.tensor,
    keys: tl.tensor, order: tl.tensor, bounds: tl.tensor, sums: tl.tensor,
    tasks: tl.tensor, groups: tl.tensor, strips: tl.tensor, pieces: tl.tensor, turns: tl.tensor,
    count: tl.tensor, size: tl.tensor, skip: tl.tensor, short: tl.tensor, shift: tl.tensor,
    width: tl.tensor, table_row: tl.tensor, table_column: tl.tensor,
    values_row: tl.tensor, values_column: tl.tensor,
    table_start: tl.tensor, values_start: tl.tensor, low: tl.tensor, high: tl.tensor,
    ONTO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TABLE: tl.constexpr,
    PROBES: tl.constexpr, BY_KEY: tl.constexpr, DEPTH: tl.constexpr, STRIP: tl.constexpr,
    VEC: tl.constexpr, UNROLL: tl.constexpr, VALUES: tl.constexpr, SUMS: tl.constexpr,
    EVICT: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """A run of more than `short` rows holds a multiple of `short`, and is found at the first.

    The first `groups * strips` tasks each try `PROBES` of those multiples. The others take
    `turns` tiles of owners, whose bounds share a line of the cache.
    """
    SUM: tl.constexpr = sums.dtype.element_ty
    table, input, values = table + table_start, input + table_start, values + values_start
    alpha, edge = number(low, high, SUM), width // VEC * VEC
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        if task < groups * strips:
            group = widen(task, WIDE) // strips
            left = (task - group * strips) * STRIP
            probe = (group + groups * rows_from(group * 0, PROBES)) * short
            found, starts, ends = _run_at(keys, bounds, tl.minimum(probe, count - 1), size, BY_KEY)
            is_long = (ends - starts > short) & (found != skip)
            starts = tl.where(is_long & (probe < ends) & (probe - starts < short), starts, -1)
            for _ in range(_one_row((starts >= 0).to(tl.int32), PROBES)):
                # The last of the runs that are left has the highest of all three.
                start = most(starts, PROBES)
                key = most(tl.where(starts >= 0, found, 0), PROBES)
                end = most(tl.where(starts >= 0, ends, 0), PROBES)
                starts = tl.where(starts == start, -1, starts)
                across, row = columns_from(left, 1, STRIP), key * table_row
                old = _before(
                    table, input, row, across, table_column, across < edge, ONTO, TABLE, 1, STRIP
                )
                first = ((start - 1) >> shift) + 1
                windows = tl.maximum((end >> shift) - first, 0)
                rest = end - start - (windows << shift)
                column, lane = columns_from(left, DEPTH, STRIP), rows_from(start * 0, DEPTH)
                part = _add_rows(
                    _zeros(DEPTH, STRIP, SUM), values, order,
                    start + lane, rest - lane, rest, first << shift, windows << shift,
                    values_row, column, values_column, column < edge,
                    True, VALUES, DEPTH, DEPTH, UNROLL, EVICT,
                )
                part = _add_rows(
                    part, sums, order, first + lane, windows - lane, windows, 0, 0,
                    width, column, 1, column < edge, False, SUMS, DEPTH, DEPTH, 1, EVICT,
                )
                new = (old.to(SUM) + _one_row(part, DEPTH) * alpha).to(old.dtype)
                tl.store(cells(table, row, across, table_column, TABLE, 1), new, across < edge)
        else:
            band = (task - groups * strips) // pieces
            piece = task - groups * strips - band * pieces
            columns = columns_from(piece * COLUMNS, ROWS, COLUMNS)
            for turn in range(turns):
                owner = rows_from((band * turns + turn) * ROWS, ROWS)
                _sum_short_runs(
                    table, input, values, keys, order, bounds, owner, columns,
                    size if BY_KEY else count, skip, short, edge, alpha,
                    table_row, table_column, values_row, values_column,
                    ONTO, ROWS, COLUMNS, TABLE, BY_KEY, UNROLL, VALUES, EVICT,
                )


@jit
def _sum_short_runs(
    table: tl.tensor, input: tl.tensor, values: tl.tensor,
    keys: tl.tensor, order: tl.tensor, bounds: tl.tensor, owner: tl.tensor, column: tl.tensor,
    owners: tl.tensor, skip: tl.tensor, short: tl.tensor, width: tl.tensor, alpha: tl.tensor,
    table_row: tl.tensor, table_column: tl.tensor, values_row: tl.tensor, values_column: tl.tensor,
    ONTO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TABLE: tl.constexpr,
    BY_KEY: tl.constexpr, UNROLL: tl.constexpr, VALUES: tl.constexpr, EVICT: tl.constexpr,
) -> None:
    exists, inside = owner < owners, column < width
    owner = tl.minimum(owner, owners - 1)
    if BY_KEY:
        key, start, end = owner, tl.load(bounds + owner), tl.load(bounds + owner + 1)
    else:
        start, end = owner, tl.load(bounds + owner)
        key = tl.where(end > start, tl.load(keys + owner), 0)  # a bad one must not reach an address
    length = tl.where(key != skip, end - start, 0)
    writes = exists & (length <= short)
    if ONTO == ITSELF:
        writes &= length > 0
    length = tl.where(writes, length, 0)
    if ROWS > 1 or writes:
        mask = inside if ROWS == 1 else inside & down(writes, ROWS)
        row = down(key * table_row, ROWS)
        old = _before(table, input, row, column, table_column, mask, ONTO, TABLE, ROWS, COLUMNS)
        total = _add_rows(
            _zeros(ROWS, COLUMNS, alpha.dtype), values, order, start, length, most(length, ROWS),
            0, 0, values_row, column, values_column, inside, True, VALUES, ROWS, 1, UNROLL, EVICT,
        )
        new = (old.to(alpha.dtype) + total * alpha).to(old.dtype)
        to = cells(table, row, column, table_column, TABLE, ROWS)
        tl.store(to, tl.where(down(length > 0, ROWS), new, old), mask)
# fmt: on
