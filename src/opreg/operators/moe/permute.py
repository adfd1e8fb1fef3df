"""Copy each token to the rows of its slots: (tokens, hidden) -> (rows, hidden).

A token is read once and written top-k times, since a gather would read it again for each row.
"""

from __future__ import annotations

import torch

from opreg.blocks.row_tiles import (
    CLASSES,
    SETTINGS,
    at,
    band_rows,
    down,
    need_dense,
    need_rows,
    tile,
    tiling,
)
from opreg.core.geometry import WORDS, cdiv, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import Target, op
from opreg.core.plan import OUT, Decline, Plan, TensorSpec
from opreg.operators.moe.maps import VALID_MAPS

CLEARED_ROWS = tl.constexpr(32)  # that one task looks at


# fmt: off
@jit
def clear_unfilled(
    out: tl.tensor, slots: tl.tensor, sources: tl.tensor,
    task: tl.tensor, rows: tl.tensor, slot_count: tl.tensor, width: tl.tensor,
    VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """Zero those of the task's rows that no slot points to."""
    COLUMNS: tl.constexpr = 16 * VEC
    row = band_rows(task, CLEARED_ROWS)
    source = tl.load(sources + row, row < rows.to(tl.int32), -1)
    claimed = tl.load(slots + source, (source >= 0) & (source < slot_count.to(tl.int32)), -1)
    unfilled = (claimed != row) & (row < rows.to(tl.int32))
    if tl.max(unfilled.to(tl.int32)) > 0:
        zeros = tl.zeros([CLEARED_ROWS, COLUMNS], out.dtype.element_ty)
        for start in range(0, width.to(tl.int32) * VEC, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            inside = column < width.to(tl.int32) * VEC
            tl.store(at(out, row, width, column, VEC, WIDE), zeros, down(unfilled) & inside)


@jit
def moe_permute_kernel(
    x: tl.tensor, slots: tl.tensor, sources: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    clearing: tl.tensor, tokens: tl.tensor, topk: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        if task < clearing:
            clear_unfilled(out, slots, sources, task, rows, tokens * topk, width, VEC, WIDE)
        else:
            token, column = tile(task - clearing, pieces, multiplier, code, ROWS, COLUMNS)
            inside = column < width.to(tl.int32) * VEC
            value = tl.load(at(x, token, stride, column, VEC, WIDE), down(token < tokens) & inside)
            for k in range(topk):
                row = tl.load(slots + (token * topk + k), token < tokens, -1)
                live = (row >= 0) & (row < rows)
                tl.store(at(out, row, width, column, VEC, WIDE), value, down(live) & inside)
# fmt: on


def need_maps(
    slots: TensorSpec, sources: TensorSpec, tokens: int | None = None, rows: int | None = None
) -> None:
    need_dense(slots, 2, (torch.int32,))
    need_dense(sources, 1, (torch.int32,))
    if tokens not in (None, slots.shape[0]) or rows not in (None, sources.shape[0]):
        raise Decline("the routing is for another number of tokens or rows")


def clearing_tasks(rows: int) -> int:
    return cdiv(rows, CLEARED_ROWS.value)


@op(
    "moe_permute",
    valid=VALID_MAPS,
    matches="bits",
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="complex128",
)
def plan(target: Target, x: TensorSpec, slots: TensorSpec, sources: TensorSpec) -> Plan:
    need_rows(x, None)
    need_maps(slots, sources, x.shape[0])
    if x.dtype.itemsize not in WORDS:
        raise Decline(f"{x.dtype} is wider than any integer")
    (tokens, topk), rows, word = slots.shape, sources.shape[0], WORDS[x.dtype.itemsize]
    result = dense_like(x, (rows, x.shape[1]))
    if 0 in result.shape:
        return Plan(result)
    tiles, clearing = tiling(target, x, result), clearing_tasks(rows)
    launch = tiles.launch(
        moe_permute_kernel,
        clearing + tiles.tasks(tokens),
        {0: word, 1: slots.dtype, 2: sources.dtype, OUT: word},
        (clearing, tokens, topk, rows, tiles.stride(x)),
    )
    return Plan(result, (launch,), tiles.shape_class, result.numel * x.dtype.itemsize)
