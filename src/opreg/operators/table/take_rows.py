"""Look rows up in a table. An index outside it gives a row of zeros."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.blocks.references import INDICES, adjacent, need_one_device, need_tensor, rows_or_zeros
from opreg.blocks.row_tiles import CLASSES, SETTINGS, at, down, need_dense, need_rows, tile, tiling
from opreg.core.geometry import WORDS, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, OUT, Decline, Plan, TensorSpec
from opreg.core.values import below
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import random, samples


def _fake(table: Tensor, index: Tensor) -> Tensor:
    need_tensor("take_rows", "table", table, ("rows", "width"))
    need_tensor("take_rows", "index", index, ("count",), INDICES)
    need_one_device("take_rows", table=table, index=index)
    return table.new_empty(index.shape[0], table.shape[1])


def _reference(table: Tensor, index: Tensor) -> Tensor:
    _fake(table, index)
    return rows_or_zeros(table, index)


# fmt: off
@jit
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


@custom_op(
    _reference,
    _fake,
    matches="bits",
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="complex128",
    valid={"index": below(lambda a: max(1, len(a.table)))},
)
def take_rows(target: Target, table: TensorSpec, index: TensorSpec) -> Plan:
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


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`take_rows` of tensors in any layout. It records no gradient."""
    return take_rows(adjacent(table.detach() if table.requires_grad else table), index.contiguous())


def _eager(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.clamp(min=0)).masked_fill_(index[:, None] < 0, 0)


def _bytes_read(table: Tensor, index: Tensor) -> int:
    return len(index.unique()) * table[0].nbytes + index.nbytes


@samples(
    take_rows,
    tune=[(80,), (256,), (1280,), (5120,), (333,)],
    bench=[(512 * 24, 128, 2**19), (8192 * 24, 128, 2**19), (32768, 2048, 2**17)],
    small=[(24, 128, 1000)],
    eager=_eager,
    reads=_bytes_read,
)
def lookups(count: int, width: int = 128, rows: int = 0) -> tuple[Tensor, Tensor]:
    """In a shard of an Engram table."""
    rows = rows or count
    return random(rows, width), torch.randint(-1, rows, (count,), dtype=torch.int32)
