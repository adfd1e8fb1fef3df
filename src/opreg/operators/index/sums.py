"""Add values to a table in a fixed order: sort by where they go, then sum each run."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import torch

from opreg.blocks.sorting import Keys, sort
from opreg.core.geometry import (
    Dim,
    cdiv,
    dense_strides,
    gcd,
    is_dense,
    merge_dims,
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
from opreg.operators.index.moves import TAKE, clear, copy, locate, move
from opreg.operators.index.sum_kernels import INPUT, ITSELF, ZERO, prepare_runs, sum_runs
from opreg.operators.index.tiles import ADJACENT, ALIGNED, STRIDED

SHORT_RUN, LONG_RUN = 16, 64  # between these, a run is long if it is well above the average
PER_CORE = 8  # tasks that look for long runs
MANY_TASKS = 24  # for each core, past which a task takes several turns
PROBES = 16  # places where one of them looks
MANY_STRIPS = 8  # in a row, past which they are twice as wide
LONG_ROW_BYTES = 256  # beside which the search for a row's run costs little
WALKED_ROWS = 2**19  # of a table that has more than the values, each with a bound in scratch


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
    is_worthwhile = rows.size <= rows.number or (
        rows.width * table.spec.dtype.itemsize >= LONG_ROW_BYTES and rows.size <= WALKED_ROWS
    )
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
    window_bytes: int,
) -> None:
    """The table becomes `input`, which may be itself or `None` for zeros, plus the values.

    The sums of the windows take at most `window_bytes`.
    """
    table, values = rows.access.table, rows.access.values
    if not by_key and input is not table:
        clear(draft, table) if input is None else copy(draft, input, table)
        input = table
    keys, order = _sort(draft, rows)
    order, values_row = _in_values(draft, rows, order)

    config, count, width, size = draft.config, rows.number, rows.width, rows.size
    allowed, skip = (size, -1) if skip is None else (size + 1, skip)
    # A long run's task adds up to two windows of rows, and a sum for each window: keep both short.
    window = max(config["WINDOW"], (1 << cdiv((count - 1).bit_length(), 2)) // 4)
    summed = sum_type(table.spec.dtype)
    while count // window * width * summed.itemsize > window_bytes:
        window *= 2
    # A walk over the whole table lasts longer, and so hides the wait for a longer run.
    short = min(max(SHORT_RUN, 3 * count // size), LONG_RUN)
    owners = size if by_key else count
    bounds = draft.scratch(owners + by_key, torch.int32)
    sums = draft.scratch(max(1, count // window * width), summed)

    vec = 1 if draft.has_few_cores else vector_length(table, values)
    values_layout = layout_of(values, rows.values_column, width, vec, values_row)
    table_layout = min(
        layout_of(each, rows.table_column, width, vec, rows.pitch)
        for each in (table, input or table)
    )
    vec = vec if ALIGNED.value in (table_layout, values_layout) else 1
    itemsize = table.spec.dtype.itemsize
    lanes = config["TILE_BYTES"] // itemsize
    if draft.has_few_cores:
        is_strided = STRIDED.value in (table_layout, values_layout)
        height = depth = probes = 1
        columns = strip = min(lanes, SCATTERED_LANES) if is_strided else lanes
        buffer_bytes = columns * (SCATTERED_LANE_BYTES if is_strided else 12 * itemsize)
    else:
        height, columns = draft.tile(width, lanes, config["ROW_BYTES"] // itemsize)
        strip = config["STRIP_BYTES"] // itemsize
        depth, strip = draft.tile(width, lanes, strip * (1 + (width > MANY_STRIPS * strip)))
        probes, buffer_bytes = PROBES, 0
    shared = {
        "BY_KEY": by_key,
        "DEPTH": depth,
        "STRIP": strip,
        "VEC": vec,
        "UNROLL": config["UNROLL"],
        "VALUES": values_layout,
        "SUMS": (ALIGNED if vec > 1 else ADJACENT).value,
        "EVICT": "evict_first" if config["evict_first"] else "",
        "num_warps": config["num_warps"],
    }

    strips, searches = cdiv(width, strip), cdiv(owners + by_key, config["BLOCK"])
    tasks = searches + count // window * strips
    draft.launch(
        prepare_runs,
        tasks,
        (values, keys, order, bounds, sums),
        (
            *(tasks, searches, strips, count, count.bit_length() - 1, window, size, allowed, skip),
            *(width, values_row, rows.values_column, values.start),
        ),
        {"BLOCK": config["BLOCK"], **shared},
        buffer_bytes + config["BLOCK"] * SCATTERED_LANE_BYTES,
    )

    multiples, pieces = cdiv(count, short), cdiv(width, columns)
    cores = draft.target.device.limits.cores
    enough = PER_CORE * cores // strips
    groups = max(cdiv(multiples, probes), min(multiples, enough)) if count > short else 0
    spare = owners * pieces // (height * MANY_TASKS * cores)
    turns = max(1, min(config["TURNS"], spare))
    tasks = groups * strips + cdiv(owners, height * turns) * pieces
    shift = window.bit_length() - 1
    onto = ZERO if input is None else ITSELF if input is table else INPUT
    draft.launch(
        sum_runs,
        tasks,
        (table, input or table, values, keys, order, bounds, sums),
        (
            *(tasks, groups, strips, pieces, turns, count, size, skip, short, shift),
            *(width, rows.pitch, rows.table_column, values_row, rows.values_column),
            *(table.start, values.start, *halves(alpha, summed)),
        ),
        {"ONTO": onto.value, "ROWS": height, "COLUMNS": columns, "TABLE": table_layout}
        | {"PROBES": probes, **shared},
        buffer_bytes,
    )


def _sort(draft: Draft, rows: Rows) -> tuple[Operand, Operand]:
    """The rows' keys in order, and the number of the row that has each."""
    access, pitch = rows.access, rows.pitch
    dims = merge_dims([(n, (strides[0] // pitch, *strides[2:])) for n, strides in rows.dims])
    sizes, index = [size for size, _ in dims], access.picks[0].ids
    if len(access.picks) > 1 or any(strides[0] for _, strides in dims):
        picks = [Pick(index, size, step // pitch) for index, size, step in access.picks]
        index = locate(draft, picks, dims, access.wraps)
    elif not is_dense(sizes, strides := [each[1] for _, each in dims]) or index.start:
        source, index = index, draft.scratch(rows.number, index.spec.dtype)
        dense = dense_strides(sizes, range(len(sizes)))
        copy(draft, source, index, list(zip(sizes, zip(strides, dense))) or [(1, (0, 0))])
    ids = Keys(index.position, index.spec.dtype, rows.number, rows.size, wraps=access.wraps)
    launches, keys, order = sort(draft.target, ids, draft.extras)
    draft.launches += launches
    count = rows.number
    return draft.vector_at(keys, count, torch.int32), draft.vector_at(order, count, torch.int32)


def _in_values(draft: Draft, rows: Rows, order: Operand) -> tuple[Operand, int]:
    """Numbers and a stride, whose products are the offsets of the values' rows in `order`."""
    dims = merge_dims([(size, strides[1:2]) for size, strides in rows.dims])
    if len(dims) <= 1:
        return order, dims[0][1][0] if dims else 0
    pitch = gcd(*[stride for _, (stride,) in dims])
    offsets = locate(draft, [], [(size, (stride // pitch,)) for size, (stride,) in dims])
    ordered, count = draft.scratch(rows.number), rows.number
    access = Access(offsets, ordered, [Pick(order, count, 1)], [(count, (0, 1, 1))])
    move(draft, TAKE, access, tile_bytes=4 * draft.config["BLOCK"])
    return ordered, pitch
