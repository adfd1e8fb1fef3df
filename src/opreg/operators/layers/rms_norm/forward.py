"""One pass over the rows, or two where a tile does not hold one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.division import widen
from opreg.blocks.normalizing import inverse_rms
from opreg.blocks.ordered import tile_sum
from opreg.blocks.rows.layout import is_wide
from opreg.blocks.rows.tiles import lanes, locate, my_tasks, store
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.operators.layers.rms_norm import reference
from opreg.operators.layers.rms_norm.backward import (
    CLASSES,
    FALLS_BACK_ON,
    class_of,
    fused_rms_norm_backward,
)
from opreg.operators.layers.rows import (
    SETTINGS,
    Tiled,
    need_alike,
    need_weight,
    number_bits,
    padded,
    read_weights,
    result_like,
)
from opreg.runtime.custom_op import custom_op, for_backward


# fmt: off
@jit
def _read_sum(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, r: tl.tensor, c: tl.tensor,
    start: tl.tensor, rows: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, res_step: tl.tensor, res_pitch: tl.tensor,
    X_RUN: tl.constexpr, RES_RUN: tl.constexpr, EVICT: tl.constexpr,
) -> tl.tensor:
    """A tile of what is normalized, padded with zeros. A sum is rounded as `total` will hold it."""
    xs = padded(x, r, c, start, rows, length, x_step, x_pitch, X_RUN, EVICT)
    if RES_RUN is not None:
        xs += padded(residual, r, c, start, rows, length, res_step, res_pitch, RES_RUN, EVICT)
        xs = xs.to(total.dtype.element_ty).to(tl.float32)
    return xs


@jit
def rms_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    tasks: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    res_step: tl.tensor, res_pitch: tl.tensor, res_inner: tl.tensor, res_outer: tl.tensor,
    out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    WHOLE: tl.constexpr,  # whether a tile holds its rows; if not, they are read twice
    X_RUN: tl.constexpr, RES_RUN: tl.constexpr,  # `None` for no residual
    WEIGHT_RUN: tl.constexpr, OUT_RUN: tl.constexpr, TOTAL_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, BATCHED: tl.constexpr, WIDE: tl.constexpr,
    UNIT: tl.constexpr, LOOPS: tl.constexpr, EVICT: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    r, c = lanes(ROWS, COLS, 1, WIDE)
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        # Backwards, as whatever wrote the input has left its end in the cache.
        row, inner, outer = locate(widen(tasks - 1 - task, WIDE), bands, batches, ROWS, BATCHED)
        rows = count - row
        x_at = x + (row * x_pitch + inner * x_inner + outer * x_outer)
        res_at = residual + (row * res_pitch + inner * res_inner + outer * res_outer)
        place = row * out_pitch + inner * out_inner + outer * out_outer

        if WHOLE:
            xs = _read_sum(
                x_at, res_at, total, r, c, 0, rows, length, x_step, x_pitch, res_step, res_pitch,
                X_RUN, RES_RUN, EVICT,
            )
            squares, end = xs * xs, COLS
        else:
            squares, end = tl.zeros((ROWS, COLS), tl.float32), length
            for start in range(0, length, COLS):
                part = _read_sum(
                    x_at, res_at, total, r, c, start, rows, length, x_step, x_pitch, res_step,
                    res_pitch, X_RUN, RES_RUN, "",
                )
                squares += part * part
        scale = inverse_rms(tile_sum(squares, 1, FIXED), length, eps)

        for start in range(0, end, COLS):
            if not WHOLE:
                xs = _read_sum(
                    x_at, res_at, total, r, c, start, rows, length, x_step, x_pitch, res_step,
                    res_pitch, X_RUN, RES_RUN, EVICT,
                )
            if RES_RUN is not None:
                store(total + place, xs, r, c, start, rows, length, 1, out_pitch, TOTAL_RUN, 0)
            result = xs * scale * read_weights(weight, offset, r, c, start, length, WEIGHT_RUN)
            store(out + place, result, r, c, start, rows, length, 1, out_pitch, OUT_RUN, 0)
# fmt: on


def _plan(
    target: Target,
    terms: list[TensorSpec],
    weight: TensorSpec,
    eps: float,
    offset: float,
    dtype: torch.dtype | None,
) -> Plan:
    need_alike(*terms)
    x, residual, adds = terms[0], terms[-1], len(terms) > 1
    need_weight(weight, x.shape[-1])
    total = result_like(x, torch.promote_types(x.dtype, residual.dtype))
    result = result_like(total, dtype)
    tensors = [*terms, total, result] if adds else [x, result]
    shape_class, wide = class_of(x), is_wide(*tensors)
    tiled = Tiled(
        target, target.config(shape_class), tensors, working_bytes=24, fixed=target.invariant
    )
    tiling, strides = tiled.tiling, tiled.strides
    launch = task_launch(
        target,
        rms_norm_kernel,
        tiling.all_bands,
        (0, len(terms) - 1, len(terms), OUT, extra(0) if adds else OUT),
        (x.dtype, residual.dtype, weight.dtype, result.dtype, total.dtype),
        (tiling.all_bands, number_bits(eps), number_bits(offset), *tiling.scalars)
        + (*strides(x), *strides(residual), *strides(result)[1:]),
        {
            "WHOLE": tiling.tiles == 1,
            "X_RUN": tiled.run(x),
            "RES_RUN": tiled.run(residual) if adds else None,
            "WEIGHT_RUN": tiled.run(weight),
            "OUT_RUN": tiled.run(result),
            "TOTAL_RUN": tiled.run(total),
            "FIXED": target.invariant,
            **tiled.constants(wide),
        },
        wide,
        tiling.buffer_bytes,
    )
    extras = (total,) if adds else ()
    size = x.numel * x.dtype.itemsize
    return Plan(result, (launch,), shape_class, size, extras=extras, returned=len(extras))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.save_for_backward(x, weight)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    backward = for_backward(fused_rms_norm_backward)
    grad_x, grad_weight, _ = backward(
        grad, x, weight, None, ctx.eps, ctx.offset, ctx.needs_input_grad[1], None
    )
    return grad_x, grad_weight, None, None, None


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.dtypes = x.dtype, residual.dtype
    ctx.save_for_backward(output[1], weight)
    ctx.set_materialize_grads(False)


def _add_gradient(
    ctx: Any, grad: Tensor | None, passing: Tensor | None
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return passing, passing, None, None, None, None
    total, weight = ctx.saved_tensors
    of_x, of_residual = ctx.dtypes
    # Under autocast one term is narrower than the sum. Autograd would cast in a pass of its own.
    also_as = of_x if of_x != total.dtype else of_residual if of_residual != total.dtype else None
    backward = for_backward(fused_rms_norm_backward)
    wide, grad_weight, narrow = backward(
        grad, total, weight, passing, ctx.eps, ctx.offset, ctx.needs_input_grad[2], also_as
    )
    grad_x, grad_residual = (narrow if each == also_as else wide for each in ctx.dtypes)
    return grad_x, grad_residual, grad_weight, None, None, None


_norm = partial(
    custom_op,
    family="fused_norm",
    invariant=True,
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on=FALLS_BACK_ON,
)


@_norm(reference.rms_norm, reference.fake, save=_save, gradient=_gradient, shards="*_ _ -> *_")
def fused_rms_norm(
    target: Target,
    x: TensorSpec,
    weight: TensorSpec,
    eps: float,
    offset: float,
    dtype: torch.dtype | None,
) -> Plan:
    return _plan(target, [x], weight, eps, offset, dtype)


@_norm(
    reference.add_rms_norm,
    reference.fake_add,
    save=_save_sum,
    gradient=_add_gradient,
    shards="*_ *_ _ -> *_ *_",
)
def add_rms_norm(
    target: Target,
    x: TensorSpec,
    residual: TensorSpec,
    weight: TensorSpec,
    eps: float,
    offset: float,
    dtype: torch.dtype | None,
) -> Plan:
    return _plan(target, [x, residual], weight, eps, offset, dtype)
