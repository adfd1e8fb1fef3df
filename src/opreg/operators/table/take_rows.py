"""Look rows up in a table. An index outside it gives a row of zeros."""

from __future__ import annotations

import triton
import triton.language as tl

from opreg.blocks.row_tiles import (
    CLASSES,
    INDICES,
    SETTINGS,
    at,
    down,
    need_dense,
    need_rows,
    tile,
    tiling,
)
from opreg.core.geometry import WORDS, dense_like
from opreg.core.op import Target, op
from opreg.core.plan import INT32_LIMIT, OUT, Decline, Plan, TensorSpec


# fmt: off
@triton.jit
def take_rows_kernel(
    table: tl.tensor, index: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    count: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        request, column = tile(task, pieces, multiplier, code, ROWS, COLUMNS)
        inside = column < width.to(tl.int32) * VEC
        row = tl.load(index + request, request < count, -1)
        live = (row >= 0) & (row < rows)
        value = tl.load(at(table, row, stride, column, VEC, WIDE), down(live) & inside, 0)
        tl.store(at(out, request, width, column, VEC, WIDE), value, down(request < count) & inside)
# fmt: on


@op("take_rows", matches="bits", classes=CLASSES, settings=SETTINGS, falls_back_on="complex128")
def plan(target: Target, table: TensorSpec, index: TensorSpec) -> Plan:
    need_rows(table, None)
    need_dense(index, 1, INDICES)
    if table.dtype.itemsize not in WORDS or table.shape[0] >= INT32_LIMIT:
        raise Decline("the table's elements are too wide, or its rows too many")
    count, word = index.shape[0], WORDS[table.dtype.itemsize]
    result = dense_like(table, (count, table.shape[1]))
    if 0 in result.shape:
        return Plan(result)
    tiles = tiling(target, table, result)
    launch = tiles.launch(
        take_rows_kernel,
        tiles.tasks(count),
        {0: word, 1: index.dtype, OUT: word},
        (count, table.shape[0], tiles.stride(table)),
    )
    return Plan(result, (launch,), tiles.shape_class, result.numel * table.dtype.itemsize)
