"""Add up the rows that share a key, in a fixed order, and round once.

Equal keys lie together, in *runs*. Their list is cut into *chunks* of `1 << shift`, so that tasks
are even whatever the ids. A chunk also finishes its last run, if that ends within the next chunk. A
run that goes further is *long*: each of its chunks leaves a sum, and a second launch joins those.
If `FIXED`, no run counts as long, so that its sum does not depend on where the chunks begin.
"""

from __future__ import annotations

from opreg.blocks.division import widen
from opreg.blocks.grouping import is_marked
from opreg.blocks.rows.tiles import my_tasks
from opreg.blocks.sorting import count_below
from opreg.core.faults import asserting, require
from opreg.core.language import jit, tl
from opreg.operators.index.tiles import cells, columns_from, down, most, number, rows_from

NO_KEY = tl.constexpr(-1)


# fmt: off
@jit
def _key_at(keys: tl.tensor, position: tl.tensor, count: tl.tensor) -> tl.tensor:
    is_there = (position >= 0) & (position < count)
    return tl.where(is_there, tl.load(keys + tl.where(is_there, position, 0)), NO_KEY)


@jit
def _one_row(total: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        return total
    else:
        return tl.sum(total, 0)


@jit
def _before(source: tl.tensor, mask: tl.tensor, ONTO_ZERO: tl.constexpr) -> tl.tensor:
    if ONTO_ZERO:
        return tl.zeros(source.shape, source.dtype.element_ty)
    else:
        return tl.load(source, mask)


@jit
def _plus(old: tl.tensor, total: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return (old.to(total.dtype) + total * alpha).to(old.dtype)


@jit
def _entry(
    keys: tl.tensor, order: tl.tensor, position: tl.tensor, count: tl.tensor, stop: tl.tensor,
    size: tl.tensor, skip: tl.tensor, taken: tl.tensor, finished: tl.tensor, long: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """A position's key and row of values, whether the chunk adds that, and whether a run ends."""
    key, following = _key_at(keys, position, count), _key_at(keys, position + 1, count)
    is_own = (key != taken) & ((position < stop) | (key == finished))
    adds = is_own & (key >= 0) & (key < size) & (key != skip)
    source = tl.load(order + tl.minimum(position, count - 1))
    return key, source, adds, adds & (key != following) & (key != long)


@asserting
@jit
def sum_chunks(
    table: tl.tensor, input: tl.tensor, values: tl.tensor,
    keys: tl.tensor, order: tl.tensor, sums: tl.tensor,
    tasks: tl.tensor, pieces: tl.tensor, count: tl.tensor, shift: tl.tensor,
    size: tl.tensor, allowed: tl.tensor, skip: tl.tensor,
    width: tl.tensor, table_row: tl.tensor, table_column: tl.tensor,
    values_row: tl.tensor, values_column: tl.tensor,
    table_start: tl.tensor, values_start: tl.tensor, low: tl.tensor, high: tl.tensor,
    ONTO_ZERO: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr, VEC: tl.constexpr,
    TABLE: tl.constexpr, VALUES: tl.constexpr, SUMS: tl.constexpr, EVICT: tl.constexpr,
    FIXED: tl.constexpr, LOOPS: tl.constexpr, WIDE: tl.constexpr,
    faults: tl.tensor,
) -> None:
    """An index that was out of range has the key `size`, which fails unless below `allowed`."""
    SUM: tl.constexpr = sums.dtype.element_ty
    table, input, values = table + table_start, input + table_start, values + values_start
    count, shift, alpha = count.to(tl.int32), shift.to(tl.int32), number(low, high, SUM)
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        chunk = widen(task, WIDE) // pieces
        column = columns_from((task - chunk * pieces) * COLUMNS, 1, COLUMNS)
        inside = column < width // VEC * VEC
        position = chunk.to(tl.int32) << shift
        stop = position + (1 << shift)
        before, last = _key_at(keys, position - 1, count), _key_at(keys, stop - 1, count)
        is_inside = (_key_at(keys, stop, count) == before) & (before != NO_KEY)
        goes_on = _key_at(keys, stop + (1 << shift), count) == last
        # The keys of runs: one that the chunk before takes, one that this finishes, a long one.
        taken = tl.where(is_inside, NO_KEY, before)
        finished = tl.where(goes_on, NO_KEY, last)
        long = tl.where(is_inside | goes_on, last, NO_KEY)
        if FIXED:
            taken, finished, long = before, tl.where(last == before, NO_KEY, last), NO_KEY

        total, highest, more = tl.zeros([COLUMNS], SUM), before, position < count
        while more:
            if UNROLL > 1:
                fetched = ()  # unannotated, as Triton 3.2 has no `tl.tuple` to look up
            for ahead in tl.static_range(UNROLL):
                key, source, adds, ends = _entry(
                    keys, order, position + ahead, count, stop, size, skip, taken, finished, long
                )
                highest, row = tl.maximum(highest, key), key * table_row
                term = cells(values, source * values_row, column, values_column, VALUES, 1)
                was = cells(input, row, column, table_column, TABLE, 1)
                if UNROLL > 1:
                    value = tl.load(term, inside & adds, 0, eviction_policy=EVICT)
                    old = _before(was, inside & ends, ONTO_ZERO)
                    fetched = fetched + ((value, old, row, ends),)  # type: ignore[assignment]
                elif adds:  # for chips with few cores, which have no tuples and only plain masks
                    total += tl.load(term, inside, 0, eviction_policy=EVICT).to(SUM)
                    if ends:
                        new = _plus(_before(was, inside, ONTO_ZERO), total, alpha)
                        tl.store(cells(table, row, column, table_column, TABLE, 1), new, inside)
                        total = tl.zeros([COLUMNS], SUM)
            if UNROLL > 1:
                for ahead in tl.static_range(UNROLL):
                    value, old, row, ends = fetched[ahead]  # type: ignore[var-annotated]
                    total += value.to(SUM)
                    if ends:
                        new = _plus(old, total, alpha)
                        tl.store(cells(table, row, column, table_column, TABLE, 1), new, inside)
                        total = tl.zeros([COLUMNS], SUM)
            position += UNROLL
            is_own = (position < stop) | (_key_at(keys, position, count) == finished)
            more = is_own & (position < count)
        if long != NO_KEY:
            tl.store(cells(sums, chunk * width, column, 1, SUMS, 1), total, inside)
        require(highest < allowed, faults, "index out of bounds")


@jit
def _chunks_of(
    keys: tl.tensor, key: tl.tensor, head: tl.tensor, count: tl.tensor, shift: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """How many chunks hold a sum of the long run that starts in `head`."""
    found, tried = head * 0, head * 0
    while found == tried:
        stops = tl.minimum(rows_from(head + tried + 1, AT_ONCE), (count >> shift) + 1) << shift
        found += _one_row((_key_at(keys, stops, count) == key).to(tl.int32), AT_ONCE)
        tried += AT_ONCE
    return found


@jit
def join_chunks(
    table: tl.tensor, input: tl.tensor, keys: tl.tensor, marks: tl.tensor, sums: tl.tensor,
    tasks: tl.tensor, groups: tl.tensor, strips: tl.tensor, turns: tl.tensor,
    count: tl.tensor, levels: tl.tensor, shift: tl.tensor, size: tl.tensor, skip: tl.tensor,
    width: tl.tensor, table_row: tl.tensor, table_column: tl.tensor, table_start: tl.tensor,
    low: tl.tensor, high: tl.tensor,
    ONTO_ZERO: tl.constexpr, PROBES: tl.constexpr, DEPTH: tl.constexpr, STRIP: tl.constexpr,
    KEPT: tl.constexpr, ACROSS: tl.constexpr, MARKED: tl.constexpr, VEC: tl.constexpr,
    TABLE: tl.constexpr, SUMS: tl.constexpr, LOOPS: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """The first `groups * strips` tasks each try `PROBES` chunks for the start of a long run.

    Any others give the rows that no run reaches what the input has, in `turns` of `KEPT` rows.
    """
    SUM: tl.constexpr = sums.dtype.element_ty
    table, input = table + table_start, input + table_start
    count, shift, edge = count.to(tl.int32), shift.to(tl.int32), width // VEC * VEC
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        if task < groups * strips:
            group = widen(task, WIDE) // strips
            left = (task - group * strips) * STRIP
            probe = (group + groups * rows_from(group * 0, PROBES)).to(tl.int32)
            start = tl.minimum(probe, count >> shift) << shift
            found = _key_at(keys, start + (2 << shift), count)
            is_long = (found == _key_at(keys, start + (1 << shift) - 1, count)) & (found != NO_KEY)
            is_head = is_long & (found != _key_at(keys, start - 1, count))
            heads = tl.where(is_head & (found < size) & (found != skip), probe, -1)
            for _ in range(_one_row((heads >= 0).to(tl.int32), PROBES)):
                chunk = most(heads, PROBES)
                key = most(tl.where(heads == chunk, found, 0), PROBES)
                heads = tl.where(heads == chunk, -1, heads)
                across, row = columns_from(left, 1, STRIP), key * table_row
                was = cells(input, row, across, table_column, TABLE, 1)
                old, total = _before(was, across < edge, ONTO_ZERO), tl.zeros([STRIP], SUM)
                column, lane = columns_from(left, DEPTH, STRIP), rows_from(chunk * 0, DEPTH)
                parts = _chunks_of(keys, key, chunk, count, shift, PROBES)
                for done in range(0, parts, DEPTH):
                    mask, part = column < edge, down((chunk + done + lane) * width, DEPTH)
                    if DEPTH > 1:
                        mask &= down(lane < parts - done, DEPTH)
                    at = cells(sums, part, column, 1, SUMS, DEPTH)
                    total += _one_row(tl.load(at, mask, 0), DEPTH)
                new = _plus(old, total, number(low, high, SUM))
                tl.store(cells(table, row, across, table_column, TABLE, 1), new, across < edge)
        elif KEPT > 0:
            for turn in range(turns):
                kept = rows_from(((task - groups * strips) * turns + turn) * KEPT, KEPT)
                _keep_rows(
                    table, input, keys, marks, kept.to(tl.int32), count, levels.to(tl.int32),
                    size, skip, edge, table_row, table_column,
                    ONTO_ZERO, KEPT, ACROSS, MARKED, TABLE,
                )


@jit
def _keep_rows(
    table: tl.tensor, input: tl.tensor, keys: tl.tensor, marks: tl.tensor, key: tl.tensor,
    count: tl.tensor, levels: tl.tensor, size: tl.tensor, skip: tl.tensor,
    width: tl.tensor, table_row: tl.tensor, table_column: tl.tensor,
    ONTO_ZERO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MARKED: tl.constexpr,
    TABLE: tl.constexpr,
) -> None:
    if MARKED:
        has_run = is_marked(marks, key, size)
    else:
        has_run = _key_at(keys, count_below(keys, 0, count, key, levels), count) == key
    is_kept, row = (key < size) & ((key == skip) | ~has_run), down(key * table_row, ROWS)
    for piece in range(tl.cdiv(width, COLUMNS)):
        column = columns_from(piece * COLUMNS, ROWS, COLUMNS)
        mask = down(is_kept, ROWS) & (column < width)
        old = _before(cells(input, row, column, table_column, TABLE, ROWS), mask, ONTO_ZERO)
        tl.store(cells(table, row, column, table_column, TABLE, ROWS), old, mask)
# fmt: on
