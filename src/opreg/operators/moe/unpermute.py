"""Bring each token's rows home, weight them and add them up; and the backward of that."""

from __future__ import annotations

from opreg.blocks.division import divide, magic
from opreg.blocks.row_tiles import (
    CLASSES,
    FLOATS,
    SETTINGS,
    at,
    band_rows,
    down,
    need_dense,
    need_rows,
    tile,
    tiling,
)
from opreg.core.geometry import cdiv, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import Target, op
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, extra
from opreg.operators.moe.maps import VALID_MAPS
from opreg.operators.moe.permute import clear_unfilled, clearing_tasks, need_maps

MAX_UNROLLED = 8


# fmt: off
@jit
def moe_unpermute_kernel(
    y: tl.tensor, slots: tl.tensor, weights: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    tokens: tl.tensor, topk: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    WEIGHTED: tl.constexpr, UNROLL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token, column = tile(task, pieces, multiplier, code, ROWS, COLUMNS)
        inside = column < width.to(tl.int32) * VEC
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, topk, UNROLL):
            for k in tl.static_range(UNROLL):
                slot = token * topk + (first + k)
                row = tl.load(slots + slot, (token < tokens) & (first + k < topk), -1)
                live = (row >= 0) & (row < rows)
                value = tl.load(at(y, row, stride, column, VEC, WIDE), down(live) & inside, 0.0)
                if WEIGHTED:
                    weight = tl.load(weights + slot, live, 0.0).to(tl.float32)
                    total += value.to(tl.float32) * down(weight)
                else:
                    total += value.to(tl.float32)
        result = at(out, token, width, column, VEC, WIDE)
        tl.store(result, total.to(out.dtype.element_ty), down(token < tokens) & inside)


@jit
def moe_unpermute_backward_kernel(
    grad: tl.tensor, y: tl.tensor, slots: tl.tensor, sources: tl.tensor, weights: tl.tensor,
    grad_y: tl.tensor, grad_weights: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    clearing: tl.tensor, slot_count: tl.tensor, rows: tl.tensor,
    topk: tl.tensor, topk_multiplier: tl.tensor, topk_code: tl.tensor,
    grad_stride: tl.tensor, y_stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """A task takes whole rows, so that it alone sums their weights' gradients."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        if task < clearing:
            clear_unfilled(grad_y, slots, sources, task, rows, slot_count, width, VEC, WIDE)
        else:
            slot = band_rows(task - clearing, ROWS)
            token = divide(slot, topk, topk_multiplier, topk_code, False, False)
            row = tl.load(slots + slot, slot < slot_count, -1)
            live = (row >= 0) & (row < rows)
            weight = tl.load(weights + slot, live, 0.0).to(tl.float32)
            products = tl.zeros([ROWS, COLUMNS], tl.float32)
            for start in range(0, width.to(tl.int32) * VEC, COLUMNS):
                column = start + tl.arange(0, COLUMNS)[None, :]
                mask = down(live) & (column < width.to(tl.int32) * VEC)
                value = tl.load(at(y, row, y_stride, column, VEC, WIDE), mask, 0.0)
                upstream = tl.load(at(grad, token, grad_stride, column, VEC, WIDE), mask, 0.0)
                products += upstream.to(tl.float32) * value.to(tl.float32)
                scaled = (upstream.to(tl.float32) * down(weight)).to(grad_y.dtype.element_ty)
                tl.store(at(grad_y, row, width, column, VEC, WIDE), scaled, mask)
            if ROWS > 1:
                dot = tl.sum(products, 1)
            else:
                dot = tl.sum(products)
            tl.store(grad_weights + slot, dot.to(grad_weights.dtype.element_ty), slot < slot_count)
# fmt: on


def _need_weights(weights: TensorSpec, slots: TensorSpec) -> None:
    need_dense(weights, 2, FLOATS)
    if weights.shape != slots.shape:
        raise Decline("the weights do not match the slots")


@op("moe_unpermute", valid=VALID_MAPS, classes=CLASSES, settings=SETTINGS, falls_back_on="fp64")
def forward(
    target: Target,
    y: TensorSpec,
    slots: TensorSpec,
    sources: TensorSpec,
    weights: TensorSpec | None,
) -> Plan:
    need_rows(y)
    need_maps(slots, sources, rows=y.shape[0])
    if weights is not None:
        _need_weights(weights, slots)
    tokens, topk = slots.shape
    result = dense_like(y, (tokens, y.shape[1]))
    if 0 in result.shape:
        return Plan(result)
    tiles = tiling(target, y, result)
    weighting = (0, y.dtype) if weights is None else (3, weights.dtype)
    launch = tiles.launch(
        moe_unpermute_kernel,
        tiles.tasks(tokens),
        [(0, y.dtype), (1, slots.dtype), weighting, (OUT, y.dtype)],
        (tokens, topk, y.shape[0], tiles.stride(y)),
        WEIGHTED=weights is not None,
        UNROLL=1 if target.device.limits.has_few_cores else max(1, min(topk, MAX_UNROLLED)),
    )
    return Plan(result, (launch,), tiles.shape_class, result.numel * y.dtype.itemsize)


@op(
    "moe_unpermute_backward",
    valid=VALID_MAPS,
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="fp64",
)
def backward(
    target: Target,
    grad: TensorSpec,
    y: TensorSpec,
    slots: TensorSpec,
    sources: TensorSpec,
    weights: TensorSpec,
) -> Plan:
    need_rows(y)
    need_rows(grad, (y.dtype,))
    need_maps(slots, sources, grad.shape[0], y.shape[0])
    _need_weights(weights, slots)
    rows, width = y.shape
    if grad.shape[1] != width:
        raise Decline("the gradient does not match the rows")
    result, extras = dense_like(y, y.shape), (dense_like(weights, weights.shape),)
    tiles, clearing = tiling(target, grad, y, result), clearing_tasks(rows)
    tasks = clearing + cdiv(slots.numel, tiles.rows)
    if tasks == 0:
        return Plan(result, extras=extras, returned=1)
    pointers = {0: y.dtype, 1: y.dtype, 2: slots.dtype, 3: sources.dtype, 4: weights.dtype}
    strides = (tiles.stride(grad), tiles.stride(y))
    launch = tiles.launch(
        moe_unpermute_backward_kernel,
        tasks,
        pointers | {OUT: y.dtype, extra(0): weights.dtype},
        (clearing, slots.numel, rows, *magic(slots.shape[1] or 1), *strides),
    )
    return Plan(result, (launch,), tiles.shape_class, y.numel * y.dtype.itemsize, None, extras, 1)
