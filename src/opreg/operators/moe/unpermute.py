"""Bring each token's rows home, weight them and add them up; and the backward of that."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.division import divide, magic
from opreg.blocks.references import (
    FLOATS,
    adjacent,
    need_one_device,
    need_tensor,
    rows_or_zeros,
    widened,
)
from opreg.blocks.row_tiles import (
    CLASSES,
    KERNEL_FLOATS,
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
from opreg.core.op import Target
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, extra
from opreg.operators.moe import permute  # each is the other's gradient
from opreg.operators.moe.maps import (
    LAYERS,
    MAX_UNROLLED,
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


def _fake(rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor | None) -> Tensor:
    op = "moe_unpermute"
    need_tensor(op, "rows", rows, ("rows", "hidden"), FLOATS)
    check_maps(op, rows, slots, sources)
    if rows.shape[0] != sources.shape[0]:
        raise ValueError(
            f"{op}: there are {rows.shape[0]} rows, but the routing is for {sources.shape[0]}"
        )
    if weights is not None:
        need_tensor(op, "weights", weights, ("tokens", "top_k"), FLOATS)
        need_one_device(op, rows=rows, weights=weights)
        if weights.shape != slots.shape:
            raise ValueError(
                f"{op}: weights must have shape {list(slots.shape)}, not {list(weights.shape)}"
            )
    return rows.new_empty(slots.shape[0], rows.shape[1])


def _only_live(values: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    return torch.where((slots >= 0) & (slots < rows.shape[0]), values, 0)


def _reference(rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor | None) -> Tensor:
    _fake(rows, slots, sources, weights)
    terms = widened(rows_or_zeros(rows, slots))
    if weights is not None:
        terms = terms * _only_live(weights, slots, rows).unsqueeze(2)
    return terms.sum(1).to(rows.dtype)


def _fake_backward(
    grad: Tensor, rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    result = _fake(rows, slots, sources, weights)
    if (grad.shape, grad.dtype, grad.device) != (result.shape, result.dtype, result.device):
        raise ValueError("moe_unpermute: the gradient's shape, dtype or device is not the result's")
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


def _reference_backward(
    grad: Tensor, rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    _fake_backward(grad, rows, slots, sources, weights)
    upstream = widened(grad).unsqueeze(1)
    dots = (upstream * rows_or_zeros(rows, slots)).sum(2)
    scaled = (upstream * weights.unsqueeze(2)).to(rows.dtype).flatten(0, 1)
    grad_rows = rows_or_zeros(scaled, filling(slots, sources))
    return grad_rows, _only_live(dots, slots, rows).to(weights.dtype)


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
    need_dense(weights, 2, KERNEL_FLOATS)
    if weights.shape != slots.shape:
        raise Decline("the weights do not match the slots")


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    rows, *maps, weights = inputs
    ctx.save_for_backward(None if weights is None else rows, *maps, weights)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, slots, sources, weights = ctx.saved_tensors
    if weights is None:
        return permute.permute_rows(grad, slots, sources), None, None, None
    grad_rows, grad_weights = unpermute_backward(grad, rows, slots, sources, weights)
    return grad_rows, None, None, grad_weights


@custom_op(
    _reference,
    _fake,
    save=_save,
    gradient=_gradient,
    invariant=True,
    valid=VALID_MAPS,
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="fp64",
)
def moe_unpermute(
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


def _save_all(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _second_gradient(ctx: Any, of_rows: Tensor, of_weights: Tensor) -> tuple[Tensor | None, ...]:
    grad, rows, slots, sources, weights = ctx.saved_tensors
    through_rows = unpermute_rows(of_rows, slots, sources, weights)
    through_weights = unpermute_rows(rows, slots, sources, of_weights)
    grad_rows, grad_weights = unpermute_backward(grad, of_rows, slots, sources, of_weights)
    return through_rows + through_weights, grad_rows, None, None, grad_weights


@custom_op(
    _reference_backward,
    _fake_backward,
    save=_save_all,
    gradient=_second_gradient,
    valid=VALID_MAPS,
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="fp64",
)
def moe_unpermute_backward(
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


def unpermute_rows(
    rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor | None = None
) -> Tensor:
    weights = None if weights is None else weights.contiguous()
    return moe_unpermute(adjacent(rows), slots.contiguous(), sources.contiguous(), weights)


def unpermute_backward(
    grad: Tensor, rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `unpermute_rows` for its rows and its weights, in one pass."""
    maps = (slots.contiguous(), sources.contiguous(), weights.contiguous())
    return moe_unpermute_backward(adjacent(grad), adjacent(rows), *maps)


def _eager(y: Tensor, slots: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    return (y[slots].float() * weights[..., None]).sum(1).to(y.dtype)


def _eager_backward(
    grad: Tensor, y: Tensor, slots: Tensor, order: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Written out, which is faster than autograd's accumulating `index_put_`."""
    upstream = grad[order // slots.shape[1]].to(weights.dtype)
    grad_y = upstream * weights.flatten()[order, None]
    return grad_y.to(y.dtype), (upstream * y).sum(1)[slots]


def _bytes_read(*args: Tensor) -> int:
    return sum(each.nbytes for each in args) - args[-2].nbytes  # all but `sources`


_samples = partial(samples, tune=TUNED, small=SMALL, reads=_bytes_read, goal=AT_BANDWIDTH)


def _outputs(tokens: int, topk: int = 2, experts: int = 8, hidden: int = 64) -> tuple[Tensor, ...]:
    maps = random_maps(tokens, topk, experts)
    return random(tokens * topk, hidden), *maps, torch.rand(tokens, topk)


OUTPUTS = _samples(moe_unpermute, bench=[*LAYERS, (256, 8, 160, 5120)], eager=_eager)(_outputs)


@_samples(moe_unpermute_backward, bench=LAYERS, eager=_eager_backward)
def gradients(tokens: int, topk: int = 2, experts: int = 8, hidden: int = 64) -> tuple[Tensor, ...]:
    return random(tokens, hidden), *_outputs(tokens, topk, experts, hidden)
