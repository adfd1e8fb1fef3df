"""Add values to a table in a fixed order: group them by where they go, then sum each run."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import torch

from opreg.blocks.grouping import group
from opreg.blocks.sorting import Keys
from opreg.core.geometry import (
    Dim,
    cdiv,
    dense_strides,
    gcd,
    is_dense,
    merge_dims,
    next_power_of_two,
)
from opreg.operators.index.access import Access, Operand, Pick
from opreg.operators.index.draft import (
    SCATTERED_LANE_BYTES,
    SCATTERED_LANES,
    Draft,
    halves,
    layout_of,
    vector_length,
)
from opreg.operators.index.moves import TAKE, clear, copy, locate, move_indices
from opreg.operators.index.sum_kernels import join_chunks, sum_chunks
from opreg.operators.index.tiles import ADJACENT, ALIGNED, STRIDED

LONG_ROW_BYTES = 256  # beside which asking whether a row has values costs little
MIN_CHUNK = 8
WARP_BYTES = 512  # of a row, in one access
BUSY_WARPS = 24  # on a core, for which chunks are cut shorter
PROBES = 32  # chunks that a task tries for the start of a long run
JOINERS = 16  # such tasks for each core, if there are chunks enough
JOINED, MAX_DEPTH = 2048, 128  # sums that one adds at a time, and from how many chunks
KEPT_BYTES, KEPT_ROW_BYTES = 4096, 2048  # in a tile of the rows that get no values


class Rows(NamedTuple):
    """An access as a `number` of rows of values, each of which goes to a row of the table."""

    access: Access
    width: int
    table_column: int  # strides within a row
    values_column: int
    dims: list[Dim]  # those that lead from row to row
    number: int
    pitch: int  # a row of the table starts at its *key* times this
    size: int  # keys are below it

    def is_at_least(self, width: int) -> bool:
        """Whether a row is that many adjacent elements of the table."""
        return self.width >= width and self.table_column == 1


def as_rows(access: Access) -> Rows:
    """Rows run along the dim, of those that no index varies in, that is densest in the table."""
    dims = merge_dims(access.dims)
    whole = [dim for dim in dims if dim[1][0] and not any(dim[1][2:])]
    along = min(whole, key=lambda dim: dim[1][0], default=(1, (1, 1)))
    dims = [dim for dim in dims if dim is not along] or [(1, (0,) * (2 + len(access.picks)))]
    reaches = [(size, strides[0]) for size, strides in dims]
    reaches += [(pick.size, pick.step) for pick in access.picks]
    pitch = gcd(*[stride for size, stride in reaches if size > 1]) or 1
    size = sum([(size - 1) * stride for size, stride in reaches]) // pitch + 1
    count = prod([size for size, _ in dims])
    return Rows(access, along[0], along[1][0], along[1][1], dims, count, pitch, size)


def visits_table(rows: Rows, input: Operand | None) -> bool:
    """Whether to walk the table's rows, and not the values'. It then needs no copy of `input`."""
    table = rows.access.table
    if rows.size <= rows.number and input is table:
        return True
    if input is table or (input is not None and input.spec.strides != table.spec.strides):
        return False
    reached = [size for size, strides in rows.dims if strides[0]]
    is_whole = rows.size == prod(reached) * prod([pick.size for pick in rows.access.picks])
    row_bytes = rows.width * table.spec.dtype.itemsize
    is_worthwhile = rows.size <= rows.number or row_bytes >= LONG_ROW_BYTES
    return is_whole and is_worthwhile and rows.size * rows.width == table.spec.numel


def sum_type(dtype: torch.dtype) -> torch.dtype:
    if dtype.itemsize == 8:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def add_in_order(
    draft: Draft,
    rows: Rows,
    input: Operand | None,
    by_key: bool,
    alpha: float,
    skip: int | None,
    sums_bytes: int,
) -> None:
    """The table becomes `input`, which may be itself or `None` for zeros, plus the values.

    The sums of the chunks take at most `sums_bytes`.
    """
    table, values, few_cores = rows.access.table, rows.access.values, draft.has_few_cores
    keeps = by_key and input is not table and not few_cores
    if not keeps and input is not table:
        clear(draft, table) if input is None else copy(draft, input, table)
        input = input and table
    keys, order, marks = _group(draft, rows)
    order, values_row = _in_values(draft, rows, order)

    config, count, width, size = draft.config, rows.number, rows.width, rows.size
    allowed, skip = (size, -1) if skip is None else (size + 1, skip)
    itemsize, summed = table.spec.dtype.itemsize, sum_type(table.spec.dtype)
    shift = _chunk_shift(draft, rows, sums_bytes)
    chunks = cdiv(count, 1 << shift)
    sums = draft.scratch(max(1, (count >> shift) * width), summed)

    vec = 1 if few_cores else vector_length(table, values)
    values_layout = layout_of(values, rows.values_column, width, vec, values_row)
    table_layout = min(
        layout_of(each, rows.table_column, width, vec, rows.pitch)
        for each in (table, input or table)
    )
    vec = vec if ALIGNED.value in (table_layout, values_layout) else 1
    lanes = min(config["TILE_BYTES"], config["ROW_BYTES"]) // itemsize
    if few_cores:
        is_strided = STRIDED.value in (table_layout, values_layout)
        unroll, depth, probes, join_warps = 1, 1, 1, config["num_warps"]
        columns = strip = min(lanes, SCATTERED_LANES) if is_strided else lanes
        buffer_bytes = columns * (SCATTERED_LANE_BYTES if is_strided else 12 * itemsize)
    else:
        columns = min(next_power_of_two(width), lanes)
        unroll = cdiv(config["UNROLL"], 1 if vec > 1 else 2)  # each element then takes a register
        depth, strip = draft.tile(width, JOINED, config["STRIP_BYTES"] // summed.itemsize)
        depth, probes, join_warps, buffer_bytes = min(depth, MAX_DEPTH), PROBES, 1, 0
    shared = {
        "ONTO_ZERO": input is None,
        "VEC": vec,
        "TABLE": table_layout,
        "SUMS": (ALIGNED if vec > 1 else ADJACENT).value,
        "LOOPS": few_cores,
    }
    in_table, scale = (width, rows.pitch, rows.table_column), halves(alpha, summed)

    pieces = cdiv(width, columns)
    draft.launch(
        sum_chunks,
        chunks * pieces,
        (table, input or table, values, keys, order, sums),
        (
            *(chunks * pieces, pieces, count, shift, size, allowed, skip, *in_table),
            *(values_row, rows.values_column, table.start, values.start, *scale),
        ),
        {
            "COLUMNS": columns,
            "UNROLL": unroll,
            "VALUES": values_layout,
            "FIXED": draft.target.invariant,
            "EVICT": "evict_first" if config["evict_first"] else "",
            "num_warps": max(1, config["num_warps"] * columns // lanes),
            **shared,
        },
        buffer_bytes,
    )

    strips, turns = cdiv(width, strip), config["TURNS"]
    enough = JOINERS * draft.target.device.limits.cores // strips
    groups = 0 if draft.target.invariant else max(cdiv(chunks, probes), min(chunks, enough))
    kept, across = draft.tile(width, KEPT_BYTES // itemsize, KEPT_ROW_BYTES // itemsize)
    tasks = groups * strips + (cdiv(size, kept * turns) if keeps else 0)
    if draft.target.invariant and not keeps:
        return
    draft.launch(
        join_chunks,
        tasks,
        (table, input or table, keys, marks if keeps and marks else keys, sums),
        (
            *(tasks, groups, strips, turns, count, count.bit_length() - 1, shift, size, skip),
            *(*in_table, table.start, *scale),
        ),
        {"PROBES": probes, "DEPTH": depth, "STRIP": strip, "num_warps": join_warps, **shared}
        | {"KEPT": kept * keeps, "ACROSS": across * keeps, "MARKED": bool(keeps and marks)},
        buffer_bytes,
    )


def _chunk_shift(draft: Draft, rows: Rows, sums_bytes: int) -> int:
    """Long chunks leave few sums to join, and short ones fill the card."""
    count, dtype = rows.number, rows.access.table.spec.dtype
    warps = count * cdiv(rows.width * dtype.itemsize, WARP_BYTES)
    filling = warps // (BUSY_WARPS * draft.target.device.limits.cores)
    chunk = max(MIN_CHUNK, min(draft.config["WINDOW"], filling))
    fitting = cdiv(count * rows.width * sum_type(dtype).itemsize, sums_bytes)
    # One task may have to join the sums of all the chunks, so they grow as the count's root.
    joinable = count.bit_length() // 2 - 3
    return max(chunk.bit_length() - 1, (fitting - 1).bit_length(), joinable)


def _group(draft: Draft, rows: Rows) -> tuple[Operand, Operand, Operand | None]:
    """The rows' keys in runs, the number of the row that has each, and any marks of the keys."""
    access, pitch = rows.access, rows.pitch
    dims = merge_dims([(n, (strides[0] // pitch, *strides[2:])) for n, strides in rows.dims])
    sizes, index = [size for size, _ in dims], access.picks[0].ids
    if len(access.picks) > 1 or any(strides[0] for _, strides in dims):
        picks = [Pick(index, size, step // pitch) for index, size, step in access.picks]
        index = locate(draft, picks, dims, access.wraps)
    elif not is_dense(sizes, strides := [each[1] for _, each in dims]) or index.start:
        source, index = index, draft.scratch(rows.number, index.spec.dtype)
        dense = dense_strides(sizes, range(len(sizes)))
        walk: list[Dim] = list(zip(sizes, zip(strides, dense))) or [(1, (0, 0))]
        move_indices(draft, TAKE, Access(source, index, (), walk))
    ids = Keys(index.position, index.spec.dtype, rows.number, rows.size, wraps=access.wraps)
    values = access.values
    wanted = values.position, values.spec.span * values.spec.dtype.itemsize
    launches, keys, order, marks = group(draft.target, ids, draft.extras, *wanted)
    draft.launches += launches
    return (
        draft.vector_at(keys, rows.number, torch.int32),
        draft.vector_at(order, rows.number, torch.int32),
        None if marks is None else draft.vector_at(marks, rows.size, torch.int8),
    )


def _in_values(draft: Draft, rows: Rows, order: Operand) -> tuple[Operand, int]:
    """Numbers and a stride, whose products are the offsets of the values' rows in `order`."""
    dims = merge_dims([(size, strides[1:2]) for size, strides in rows.dims])
    if len(dims) <= 1:
        return order, dims[0][1][0] if dims else 0
    pitch = gcd(*[stride for _, (stride,) in dims])
    offsets = locate(draft, [], [(size, (stride // pitch,)) for size, (stride,) in dims])
    ordered, count = draft.scratch(rows.number), rows.number
    access = Access(offsets, ordered, [Pick(order, count, 1)], [(count, (0, 1, 1))])
    move_indices(draft, TAKE, access)
    return ordered, pitch
