"""nll_loss and its gradient, also over the pixels of images."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from opreg.blocks.rows.layout import FLOATS, accumulator
from opreg.blocks.strided import (
    SETTINGS,
    block_of,
    lines_through,
    need_dtype,
    new,
    spread,
    start_of,
    strided_kernel,
    tile_of,
)
from opreg.core.faults import asserting, require
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.op import Bound, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec, destination
from opreg.core.values import below, positive
from opreg.runtime.samples import FP32, SECTOR_BYTES, random, samples

NONE, MEAN, SUM = range(3)  # PyTorch's numbers for the reductions
PARTS = 64  # of the labels, which are summed side by side


# fmt: off
@jit
def _labels(
    labels: tl.tensor, inside: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor,
    classes: tl.tensor, ignored: tl.tensor, faults: tl.tensor, ACC: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each label, whether it counts, and its weight."""
    label = tl.load(labels, inside, 0).to(tl.int64)
    counts, is_class = inside & (label != ignored), (label >= 0) & (label < classes)
    require(is_class | ~counts, faults, "a target is out of bounds")
    counts &= is_class
    if weights is None:
        weight = counts.to(ACC)
    else:
        weight = tl.load(weights + label * weight_stride, counts, 0.0).to(ACC)
    return label, counts, weight


@asserting
@strided_kernel
def nll_loss_kernel(
    x: tl.tensor, labels: tl.tensor, weights: tl.tensor, losses: tl.tensor, sums: tl.tensor,
    classes: tl.tensor, class_stride: tl.tensor, weight_stride: tl.tensor, ignored: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor, length: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    x_stride: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    label_step: tl.tensor, label_pitch: tl.tensor, label_inner: tl.tensor, label_outer: tl.tensor,
    BLOCK: tl.constexpr, faults: tl.tensor,
) -> None:
    """Each program leaves in `sums` that of its losses, and that of their weights."""
    ACC: tl.constexpr = sums.dtype.element_ty
    total, total_weight = tl.zeros([BLOCK], ACC), tl.zeros([BLOCK], ACC)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        line, column = tile_of(task, tiles, BLOCK)
        own = labels + start_of(line, rows, batches, label_pitch, label_inner, label_outer)
        label, counts, weight = _labels(
            own + column * label_step, column < length, weights, weight_stride,
            classes, ignored, faults, ACC,
        )
        source = x + start_of(line, rows, batches, x_pitch, x_inner, x_outer)
        chosen = tl.load(source + (column * x_stride + label * class_stride), counts, 0.0)
        loss = tl.where(counts, chosen.to(ACC) * weight * -1.0, 0.0)
        total, total_weight = total + loss, total_weight + weight
        if losses is not None:
            result = losses + start_of(line, rows, batches, out_pitch, out_inner, out_outer)
            tl.store(result + column * out_step, loss.to(x.dtype.element_ty), column < length)
    tl.store(sums + tl.program_id(0), tl.sum(total, 0))
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), tl.sum(total_weight, 0))


@strided_kernel
def nll_loss_sum_kernel(
    sums: tl.tensor, loss: tl.tensor, total_weight: tl.tensor, parts: tl.tensor,
    AVERAGES: tl.constexpr, PARTS: tl.constexpr,
) -> None:
    part = tl.arange(0, PARTS)
    total = tl.sum(tl.load(sums + part, part < parts, 0.0), 0)
    weight = tl.sum(tl.load(sums + parts + part, part < parts, 0.0), 0)
    if AVERAGES:
        total /= weight
    if loss is not None:
        tl.store(loss, total.to(loss.dtype.element_ty))
    tl.store(total_weight, weight.to(total_weight.dtype.element_ty))


@strided_kernel
def zero_kernel(out: tl.tensor, tasks: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        _, place = tile_of(task, tasks, BLOCK)
        tl.store(out + place, 0.0, place < length)


@asserting
@strided_kernel
def nll_loss_backward_kernel(
    out: tl.tensor, labels: tl.tensor, weights: tl.tensor, grad: tl.tensor, divisor: tl.tensor,
    classes: tl.tensor, class_stride: tl.tensor, weight_stride: tl.tensor, ignored: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor, length: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    out_stride: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    grad_stride: tl.tensor, grad_pitch: tl.tensor, grad_inner: tl.tensor, grad_outer: tl.tensor,
    label_step: tl.tensor, label_pitch: tl.tensor, label_inner: tl.tensor, label_outer: tl.tensor,
    ACC: tl.constexpr, BLOCK: tl.constexpr, faults: tl.tensor,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        line, column = tile_of(task, tiles, BLOCK)
        own = labels + start_of(line, rows, batches, label_pitch, label_inner, label_outer)
        label, counts, weight = _labels(
            own + column * label_step, column < length, weights, weight_stride,
            classes, ignored, faults, ACC,
        )
        source = grad + start_of(line, rows, batches, grad_pitch, grad_inner, grad_outer)
        value = tl.load(source + column * grad_stride, column < length, 0.0).to(ACC) * -1.0
        if divisor is not None:
            value /= tl.load(divisor).to(ACC)
        result = out + start_of(line, rows, batches, out_pitch, out_inner, out_outer)
        place = column * out_stride + label * class_stride
        tl.store(result + place, (value * weight).to(out.dtype.element_ty), counts)
# fmt: on


def _class_dim(input: TensorSpec, labels: TensorSpec, weight: TensorSpec | None) -> int:
    """Declines a call that is not valid."""
    need_dtype(input, FLOATS)
    need_dtype(labels, (torch.int64, torch.uint8) if len(input.shape) < 4 else (torch.int64,))
    dim = int(len(input.shape) > 1)
    if len(input.shape) not in (1, 2, 4):
        raise Decline("the input has the wrong number of dims")
    if labels.shape != _without(dim, input.shape) and (dim or labels.shape != (1,)):
        raise Decline("the target's shape does not match the input's")
    if weight is not None and (weight.shape, weight.dtype) != ((input.shape[dim],), input.dtype):
        raise Decline("the weight is not one of the input's dtype for each class")
    return dim


def _without(dim: int, values: tuple[int, ...]) -> tuple[int, ...]:
    return values[:dim] + values[dim + 1 :]


def _geometry(
    scores: TensorSpec,
    dim: int,
    each: TensorSpec,
    labels: TensorSpec,
    weight: TensorSpec | None,
    ignored: int,
    block: int,
) -> tuple[int, list[int]]:
    """The tasks, and the kernels' scalars. `each` has a value for each label, or one for all."""
    shape = _without(dim, scores.shape)
    strides = each.strides if each.shape == shape else (0,) * len(shape)
    layouts = _without(dim, scores.strides), strides, labels.strides[: len(shape)]
    lines = lines_through(*[labels._replace(shape=shape, strides=it) for it in layouts])
    tasks = lines.tasks(block)
    classes = scores.shape[dim], scores.strides[dim], weight.strides[0] if weight else 0
    return tasks[0], [*classes, ignored, *tasks, *lines.shape, *sum(lines.strides, ())]


_in_range = {"labels": below(lambda a: a.input.shape[a.input.dim() > 1])}
_nll = partial(op, family="nll_loss", settings=SETTINGS, bound=Bound.REDUCE)


@_nll(
    "nll_loss",
    overloads=("nll_loss_forward", "nll_loss2d_forward"),
    valid=_in_range,
    invariant=True,
)
def plan_nll_loss(
    target: Target,
    input: TensorSpec,
    labels: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    ignore_index: int,
) -> Plan:
    dim, block = _class_dim(input, labels, weight), block_of(target)
    is_reduced = reduction != NONE or dim == 0
    loss = new(input, () if is_reduced else labels.shape, input.dtype)
    total_weight = new(input, (), input.dtype)
    tasks, scalars = _geometry(input, dim, loss, labels, weight, ignore_index, block)
    parts = max(1, min(tasks, PARTS, target.device.limits.cores))
    sums = new(input, (2 * parts,), accumulator(input.dtype))
    # Without a reduction, PyTorch leaves the total weight at 0.
    losses, total, summed = (None, loss, parts) if is_reduced else (loss, None, 0)
    tensors = input, labels, weight, losses, sums
    launches = (
        spread(target, nll_loss_kernel, parts, *tensors, *scalars, block, None),
        spread(
            target,
            nll_loss_sum_kernel,
            1,
            sums,
            total,
            total_weight,
            summed,
            reduction == MEAN,
            PARTS,
        ),
    )
    size = labels.numel * labels.dtype.itemsize
    return Plan(loss, launches, "any", size, extras=(total_weight, sums), returned=1)


@_nll(
    "nll_loss_backward",
    overloads=("nll_loss_backward", "nll_loss_backward.grad_input", "nll_loss2d_backward"),
    valid={**_in_range, "total_weight": positive},
)
def plan_nll_loss_backward(
    target: Target,
    grad: TensorSpec,
    input: TensorSpec,
    labels: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    ignore_index: int,
    total_weight: TensorSpec,
    *,
    out: TensorSpec | None = None,
) -> Plan:
    dim, block = _class_dim(input, labels, weight), block_of(target)
    is_single = len(grad.shape) <= 1 and grad.numel == 1
    if not (is_single if reduction != NONE or dim == 0 else grad.shape == labels.shape):
        raise Decline("the gradient's shape is not the loss's")
    result = destination(new(input, input.shape, input.dtype), out)
    if {grad.dtype, total_weight.dtype, result.dtype} != {input.dtype} or total_weight.numel != 1:
        raise Decline("the dtypes differ, or the total weight is not one number")
    if not result.contiguous:
        raise Decline("out is not contiguous")
    if result.numel == 0:
        return Plan(result)
    tasks, scalars = _geometry(result, dim, grad, labels, weight, ignore_index, block)
    tensors = result, labels, weight, grad, total_weight if reduction == MEAN else None
    tiles, acc = cdiv(result.numel, block), accumulator(input.dtype)
    launches = (
        spread(target, zero_kernel, tiles, result, tiles, result.numel, block),
        spread(target, nll_loss_backward_kernel, tasks, *tensors, *scalars, acc, block, None),
    )
    return Plan(result, launches, "any", result.numel * result.dtype.itemsize)


def _log_probabilities(tokens: int, vocabulary: int = 250) -> tuple[Any, ...]:
    scores = random(tokens, vocabulary, dtype=FP32).log_softmax(-1)
    return scores, torch.randint(vocabulary, (tokens,)), None, MEAN, 1


LOSSES = samples(
    plan_nll_loss,
    bench=[(4096, 32000)],
    eager=torch.ops.aten.nll_loss_forward,
    reads=lambda _, labels, *rest: labels.nbytes + SECTOR_BYTES * labels.numel(),
)(_log_probabilities)


@samples(plan_nll_loss_backward, small=(), eager=torch.ops.aten.nll_loss_backward)
def gradient(tokens: int) -> tuple[Any, ...]:
    return torch.ones(()), *_log_probabilities(tokens), torch.full((), float(tokens))
