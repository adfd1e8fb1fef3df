"""One kernel that visits each pair of elements of an `Access`, in no particular order."""

from __future__ import annotations

from itertools import chain
from math import prod

import torch

from opreg.blocks.division import divide, magic, widen
from opreg.blocks.scratch import MAX_SCRATCH, need_room
from opreg.core.faults import asserting_if, require
from opreg.core.geometry import Dim, cdiv, dense_strides, gcd, merge_dims
from opreg.core.language import jit, tl
from opreg.core.plan import Decline
from opreg.operators.index.access import Access, Operand, Pick, dims_of
from opreg.operators.index.draft import (
    SCATTERED_LANE_BYTES,
    SCATTERED_LANES,
    Draft,
    as_words,
    layout_of,
    vector_length,
)
from opreg.operators.index.tiles import (
    ALIGNED,
    cells,
    columns_from,
    down,
    number,
    resolve,
    rows_from,
)

MAX_DIMS = 4
MIN_ROW = 8
STEADY_ROW = 32
MARKED_BYTES = 2**24  # of slices, past which marking them costs less than copying them
MARKED_ROW = 256  # bytes
REREAD = 2  # times that the mean row is taken, from which it should stay in the cache
STRIP = 512  # bytes
CACHED_BYTES = 2**23  # of a table, that stay there beside the stream of results

# What is done for each pair.
TAKE = tl.constexpr(0)  # the value becomes the table's element
PUT = tl.constexpr(1)  # the reverse
FILL = tl.constexpr(2)  # the table's element becomes the scalar
ADD = tl.constexpr(3)  # it gains the value times the scalar, atomically
LOCATE = tl.constexpr(4)  # the value becomes the offset of the table's element
RELOCATE = tl.constexpr(5)  # it gains that offset
KEEP = tl.constexpr(6)  # as `TAKE`, but an index out of range leaves the value alone
GAIN = tl.constexpr(7)  # as `ADD`, in fp32, where no two values meet and so no atomics are needed

# How many indices a row has.
NONE = tl.constexpr(0)
ONE = tl.constexpr(1)
EACH = tl.constexpr(2)


# fmt: off
@asserting_if(lambda given: given["INDICES"] != NONE.value and given["ACTION"] != KEEP.value)
@jit
def move_tiles(
    table: tl.tensor, values: tl.tensor, index: tl.tensor,
    tasks: tl.tensor, pieces: tl.tensor, rows: tl.tensor, width: tl.tensor,
    size: tl.tensor, step: tl.tensor, wrap: tl.tensor, low: tl.tensor, high: tl.tensor,
    n1: tl.tensor, m1: tl.tensor, code1: tl.tensor,
    n2: tl.tensor, m2: tl.tensor, code2: tl.tensor,
    table_start: tl.tensor, values_start: tl.tensor, index_start: tl.tensor,
    table0: tl.tensor, values0: tl.tensor, index0: tl.tensor,
    table1: tl.tensor, values1: tl.tensor, index1: tl.tensor,
    table2: tl.tensor, values2: tl.tensor, index2: tl.tensor,
    table3: tl.tensor, values3: tl.tensor, index3: tl.tensor,
    ACTION: tl.constexpr, INDICES: tl.constexpr, DEEP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr,
    TABLE: tl.constexpr, VALUES: tl.constexpr, EVICT: tl.constexpr,
    REPEAT: tl.constexpr,  # spare lanes repeat the last element, and need no mask to be harmless
    BY_STRIPS: tl.constexpr,  # all rows' first pieces come before any second one
    WIDE: tl.constexpr,
    faults: tl.tensor,
) -> None:
    # fmt: on
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        if BY_STRIPS:
            piece = widen(task, WIDE) // (tasks // pieces)
            band = task - piece * (tasks // pieces)
        else:
            band = widen(task, WIDE) // pieces
            piece = task - band * pieces
        row = rows_from(band * ROWS, ROWS)
        column = columns_from(piece * COLUMNS, ROWS, COLUMNS)
        live = column < width // VEC * VEC
        if ROWS > 1:
            live &= down(row < rows, ROWS)
            row = tl.minimum(row, rows - 1)
        mask = live
        if REPEAT:
            column = tl.minimum(column, width - 1)
            mask = column >= 0

        table_row, values_row, index_row = table_start, values_start, index_start
        if DEEP:
            plane = divide(row, n1, m1, code1, WIDE, False)
            block = divide(plane, n2, m2, code2, WIDE, False)
            row, plane = row - plane * n1, plane - block * n2
            table_row += plane * table2 + block * table3
            values_row += plane * values2 + block * values3
            index_row += plane * index2 + block * index3
        table_row += row * table1
        values_row += row * values1
        index_row += row * index1

        if INDICES == ONE:
            picks, valid = resolve(tl.load(index + index_row), size, wrap)
            table_row += picks * step
            if ACTION != TAKE:
                mask &= down(valid, ROWS)
        table_row, values_row = down(table_row, ROWS), down(values_row, ROWS)
        if INDICES == EACH:
            source = index + down(index_row, ROWS) + column * index0
            picks, valid = resolve(tl.load(source, mask, 0), size, wrap)
            table_row += picks * step
            if ACTION != TAKE:
                mask &= valid

        there = cells(table, table_row, column, table0, TABLE, ROWS)
        here = cells(values, values_row, column, values0, VALUES, ROWS)
        if (ACTION == TAKE) | (ACTION == KEEP):
            taken = tl.load(there, mask).to(values.dtype.element_ty)
            tl.store(here, taken, mask, eviction_policy=EVICT)
        elif ACTION == PUT:
            tl.store(there, tl.load(here, live | REPEAT, eviction_policy=EVICT), mask)
        elif ACTION == FILL:
            tl.store(there, number(low, high, table.dtype.element_ty), mask)
        elif ACTION == ADD:
            term = tl.load(here, live, eviction_policy=EVICT).to(table.dtype.element_ty)
            term *= number(low, high, table.dtype.element_ty)
            tl.atomic_add(there, term, live & mask, sem="relaxed")
        elif ACTION == GAIN:
            term = tl.load(here, live).to(tl.float32) * number(low, high, tl.float32)
            total = tl.load(there, mask).to(tl.float32) + term
            tl.store(there, total.to(table.dtype.element_ty), mask)
        elif ACTION == LOCATE:
            tl.store(here, table_row + column * table0, live | REPEAT)
        else:
            tl.store(here, tl.load(here, live) + table_row + column * table0, live)
        if (INDICES != NONE) & (ACTION != KEEP):
            require(valid, faults, "index out of bounds")


def arranged(dims: list[Dim]) -> list[Dim]:
    """The dims merged, with first the one that lanes should run along."""

    def nearness(dim: Dim) -> tuple[bool, int]:
        size, (table, values, *indices) = dim
        is_row = table == 1 and size >= MIN_ROW and not any(indices)
        return not is_row, values or max(indices, default=0) or table

    return merge_dims(sorted(dims, key=nearness)) or [(1, (0, 0, 0))]


def moves_rows(dims: list[Dim], fills: bool = False) -> bool:
    """Whether one index serves a run of memory in both tensors. `dims` are `arranged`."""
    width, (table, values, *indices) = dims[0]
    return width >= MIN_ROW and table == 1 and (values == 1 or fills) and not any(indices)


def move(
    draft: Draft,
    action: tl.constexpr,
    access: Access,
    scalar: tuple[int, int] = (0, 0),
    tile_bytes: int = 0,
    steady: bool = False,
) -> None:
    """Launch `move_tiles`, with the config's tile unless `tile_bytes` gives another.

    If `steady`, one kernel serves all but the shortest rows, however they are aligned.
    """
    if len(access.picks) > 1:
        access = _with_one_index(draft, access)
    table, values, picks, dims, wraps = access
    index, size, step = picks[0] if picks else (values, 0, 0)
    dims = [(n, (*strides, 0)[:3]) for n, strides in arranged(dims)]
    if len(dims) > MAX_DIMS:
        raise Decline(f"more than {MAX_DIMS} dims are left after merging")
    (width, inner), *outer = dims
    padded = [*outer, *[(1, (0, 0, 0))] * (MAX_DIMS - len(dims))]
    sizes, strides = zip(*padded)
    table_rows, values_rows, _ = zip(*strides)

    fills, has_each = action is FILL, bool(picks and inner[2])
    vec = 1 if steady or has_each or draft.has_few_cores else vector_length(table, values)
    table_layout = layout_of(table, inner[0], width, vec, step, *table_rows)
    values_layout = table_layout if fills else layout_of(values, inner[1], width, vec, *values_rows)
    itemsize = max(table.spec.dtype.itemsize, values.spec.dtype.itemsize)
    config, by_rows = draft.config, moves_rows(dims, fills)
    lanes = (tile_bytes or config["TILE_BYTES"]) // itemsize
    count = prod(sizes)
    is_reread = action is TAKE and len(outer) == 1 and count >= REREAD * size
    is_aligned = table_layout == values_layout == ALIGNED.value
    by_strips = is_reread and is_aligned and _suits_strips(size, width * itemsize)
    if draft.has_few_cores and by_rows:
        rows, columns, buffer_bytes = 1, lanes, 4 * lanes * itemsize
    else:
        if draft.has_few_cores:
            limits = draft.target.device.limits
            lanes = limits.lanes_within(min(lanes, SCATTERED_LANES), SCATTERED_LANE_BYTES)
        longest = lanes if tile_bytes else (STRIP if by_strips else config["ROW_BYTES"]) // itemsize
        rows, columns = draft.tile(width, lanes, STEADY_ROW if steady else longest)
        buffer_bytes = lanes * SCATTERED_LANE_BYTES
    pieces = cdiv(width, columns)
    tasks = cdiv(count, rows) * pieces
    scalars = (
        *(tasks, pieces, count, width, size, step, size * wraps, *scalar),
        *(*magic(sizes[0]), *magic(sizes[1]), table.start, values.start, index.start),
        *chain(inner, *strides),
    )
    constants = {
        "ACTION": action.value,
        "INDICES": (EACH if has_each else ONE if picks else NONE).value,
        "DEEP": len(outer) > 1,
        "ROWS": rows,
        "COLUMNS": columns,
        "VEC": vec if ALIGNED.value in (table_layout, values_layout) else 1,
        "TABLE": table_layout,
        "VALUES": values_layout,
        "EVICT": "evict_first" if config["evict_first"] and not tile_bytes else "",
        "REPEAT": draft.has_few_cores and not by_rows and action is not RELOCATE,
        "BY_STRIPS": by_strips,
        "num_warps": 4 if tile_bytes else config["num_warps"],
    }
    draft.launch(move_tiles, tasks, (table, values, index), scalars, constants, buffer_bytes)


def move_indices(draft: Draft, action: tl.constexpr, access: Access) -> None:
    """These are few, and their number changes from call to call."""
    tile_bytes = 4 * draft.config["BLOCK"] * access.values.spec.dtype.itemsize
    move(draft, action, access, tile_bytes=tile_bytes, steady=not draft.has_few_cores)


def _suits_strips(rows: int, row_bytes: int) -> bool:
    """Whether the cache would hold a strip of the table, but not all of it."""
    is_large = rows * row_bytes >= CACHED_BYTES and row_bytes >= 4 * STRIP
    return is_large and rows * STRIP <= 2 * CACHED_BYTES


def copy(draft: Draft, source: Operand, to: Operand, dims: list[Dim] | None = None) -> None:
    """Copy and cast. `dims` has strides in `source` and `to`, and by default covers both."""
    if source.spec.dtype == to.spec.dtype:
        source, to = as_words(source), as_words(to)
    dims = dims or dims_of(to.spec.shape, source.spec.strides, to.spec.strides)
    move(draft, TAKE, Access(source, to, (), dims), tile_bytes=32 * draft.config["BLOCK"])


def copy_unpicked(draft: Draft, input: Operand, access: Access) -> None:
    """Copy `input` to the table. If it pays, slices that the values replace are left out."""
    table, _, (pick, *others), dims, wraps = access
    picked: list[Dim] = [(size, (0, 0, strides[2])) for size, strides in dims if not strides[0]]
    across = [(size, strides[2]) for size, strides in dims if strides[0] and size > 1]
    slice_size = prod([size for size, _ in across])
    is_whole = slice_size * pick.size == table.spec.numel and not any(s for _, s in across)
    saved = min(access.numel, table.spec.numel) * table.spec.dtype.itemsize
    pays = saved >= MARKED_BYTES and pick.step * table.spec.dtype.itemsize >= MARKED_ROW
    if others or not is_whole or not pays or 4 * pick.size > MAX_SCRATCH or draft.has_few_cores:
        copy(draft, input, table)
        return
    marks = draft.scratch(pick.size, torch.int32)
    clear(draft, marks)
    marking = Access(marks, marks, [pick._replace(step=1)], picked, wraps)
    move(draft, FILL, marking, (1, 0), tile_bytes=4 * draft.config["BLOCK"])
    is_indexed = [int(dim == pick[1:]) for dim in zip(table.spec.shape, table.spec.strides)]
    dims = dims_of(table.spec.shape, input.spec.strides, table.spec.strides, is_indexed)
    move(draft, KEEP, Access(as_words(input), as_words(table), [Pick(marks, 1, 0)], dims))


def clear(draft: Draft, table: Operand) -> None:
    table = as_words(table)
    dims = dims_of(table.spec.shape, table.spec.strides, table.spec.strides)
    move(draft, FILL, Access(table, table, (), dims), tile_bytes=32 * draft.config["BLOCK"])


def locate(draft: Draft, picks: list[Pick], dims: list[Dim], wraps: bool = False) -> Operand:
    """A new vector of each position's offset. `dims` has strides of offsets, then of each index."""
    sizes = [size for size, _ in dims]
    dense = dense_strides(sizes, range(len(sizes)))
    offsets = draft.scratch(prod(sizes))
    for n in range(len(picks) or 1):
        walk = [
            (size, (0 if n else strides[0], stride, *strides[1 + n : 2 + n]))
            for (size, strides), stride in zip(dims, dense)
        ]
        access = Access(offsets, offsets, picks[n : n + 1], walk, wraps)
        move_indices(draft, RELOCATE if n else LOCATE, access)
    return offsets


def _with_one_index(draft: Draft, access: Access) -> Access:
    """The same access, through the sum of the offsets that its indices pick."""
    table, values, picks, dims, wraps = access
    varying = [(size if any(strides[2:]) else 1, (0, *strides[2:])) for size, strides in dims]
    pitch = gcd(*[pick.step for pick in picks]) or 1  # which tells how rows are aligned
    picks = [Pick(index, size, step // pitch) for index, size, step in picks]
    offsets = locate(draft, picks, varying, wraps)
    need_room(draft.extras)
    dense = dense_strides([size for size, _ in varying], range(len(dims)))
    dims = [
        (size, (*strides[:2], stride if any(strides[2:]) else 0))
        for (size, strides), stride in zip(dims, dense)
    ]
    return Access(table, values, [Pick(offsets, table.spec.span, pitch)], dims)
