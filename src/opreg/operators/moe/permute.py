"""Copy each token to the rows of its slots: (tokens, hidden) -> (rows, hidden).

A token is read once and written top-k times, since a gather would read it again for each row.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opreg.blocks.references import (
    adjacent,
    need_tensor,
    rows_or_zeros,
)
from opreg.blocks.row_tiles import (
    CLASSES,
    SETTINGS,
    at,
    down,
    need_rows,
    tile,
    tiling,
)
from opreg.core.geometry import WORDS, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Decline, Plan, TensorSpec
from opreg.operators.moe import unpermute  # each is the other's gradient
from opreg.operators.moe.maps import (
    LAYERS,
    SMALL,
    TUNED,
    VALID_MAPS,
    check_maps,
    clear_unfilled,
    clearing_tasks,
    filling,
    need_maps,
    random_maps,
)
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    random,
    samples,
)


def _fake(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    need_tensor("moe_permute", "x", x, ("tokens", "hidden"))
    check_maps("moe_permute", x, slots, sources)
    if x.shape[0] != slots.shape[0]:
        raise ValueError(
            f"moe_permute: x has {x.shape[0]} tokens, but the routing is for {slots.shape[0]}"
        )
    return x.new_empty(sources.shape[0], x.shape[1])


def _reference(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    _fake(x, slots, sources)
    return rows_or_zeros(x, filling(slots, sources) // max(slots.shape[1], 1))


# fmt: off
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


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return unpermute.unpermute_rows(grad, *ctx.saved_tensors), None, None


@custom_op(
    _reference,
    _fake,
    save=_save,
    gradient=_gradient,
    shards="_h -> _h",
    valid=VALID_MAPS,
    matches="bits",
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="complex128",
)
def moe_permute(target: Target, x: TensorSpec, slots: TensorSpec, sources: TensorSpec) -> Plan:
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


def permute_rows(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    """One row for each source: its token if that slot points back to the row, or else zeros."""
    return moe_permute(adjacent(x), slots.contiguous(), sources.contiguous())


@samples(
    moe_permute,
    tune=TUNED,
    bench=LAYERS,
    small=SMALL,
    eager=lambda x, slots, sources: x.index_select(0, sources // slots.shape[1]),
    reads=lambda x, slots, _: x.nbytes + slots.nbytes,
    goal=AT_BANDWIDTH,
)
def packed(tokens: int, topk: int = 2, experts: int = 8, hidden: int = 64) -> tuple[Tensor, ...]:
    return random(tokens, hidden), *random_maps(tokens, topk, experts)
