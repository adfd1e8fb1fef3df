"""One kernel gives the product, the gradients, or both."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.activations import GELUS, SILU
from opreg.blocks.division import widen
from opreg.blocks.rows.layout import is_wide
from opreg.blocks.rows.tiles import lanes, load, locate, my_tasks, store
from opreg.core.geometry import VECTOR_BYTES
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.operators.layers.glu import reference
from opreg.operators.layers.rows import (
    SETTINGS,
    Tiled,
    need_alike,
    result_like,
)
from opreg.runtime.custom_op import custom_op, for_backward


# fmt: off
@jit
def glu_kernel(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, out: tl.tensor, up_out: tl.tensor,
    product: tl.tensor, tasks: tl.tensor, tiles: tl.tensor,
    up_start: tl.tensor, up_out_start: tl.tensor,  # past the pointers, where halves share a tensor
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    grad_step: tl.tensor, grad_pitch: tl.tensor, grad_inner: tl.tensor, grad_outer: tl.tensor,
    gate_step: tl.tensor, gate_pitch: tl.tensor, gate_inner: tl.tensor, gate_outer: tl.tensor,
    up_step: tl.tensor, up_pitch: tl.tensor, up_inner: tl.tensor, up_outer: tl.tensor,
    out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    product_pitch: tl.tensor, product_inner: tl.tensor, product_outer: tl.tensor,
    ACTIVATE: tl.constexpr, BACKWARD: tl.constexpr,
    GRAD_RUN: tl.constexpr, PRODUCT_RUN: tl.constexpr,  # `None` for no gradients, or no product
    GATE_RUN: tl.constexpr, UP_RUN: tl.constexpr, OUT_RUN: tl.constexpr, UP_OUT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, BATCHED: tl.constexpr, WIDE: tl.constexpr,
    UNIT: tl.constexpr, LOOPS: tl.constexpr, EVICT: tl.constexpr,
) -> None:
    r, c = lanes(ROWS, COLS, 1, WIDE)
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        # Backwards, as whatever wrote the input has left its end in the cache.
        tile = widen(tasks - 1 - task, WIDE)
        band = tile // tiles
        row, inner, outer = locate(band, bands, batches, ROWS, BATCHED)
        rows, start = count - row, (tile - band * tiles) * COLS
        gate_at = gate + (row * gate_pitch + inner * gate_inner + outer * gate_outer)
        gates = load(gate_at, r, c, start, rows, length, gate_step, gate_pitch, GATE_RUN, EVICT)
        up_at = up + (row * up_pitch + inner * up_inner + outer * up_outer + up_start)
        ups = load(up_at, r, c, start, rows, length, up_step, up_pitch, UP_RUN, EVICT)
        gates, ups = gates.to(tl.float32), ups.to(tl.float32)
        active = ACTIVATE(gates)
        if GRAD_RUN is not None:
            grad_at = grad + (row * grad_pitch + inner * grad_inner + outer * grad_outer)
            grads = load(grad_at, r, c, start, rows, length, grad_step, grad_pitch, GRAD_RUN, EVICT)
            grads = grads.to(tl.float32)
            place = row * out_pitch + inner * out_inner + outer * out_outer
            of_gate, up_place = BACKWARD(grads * ups, gates), up_out + (place + up_out_start)
            store(out + place, of_gate, r, c, start, rows, length, 1, out_pitch, OUT_RUN, 0)
            store(up_place, active * grads, r, c, start, rows, length, 1, out_pitch, UP_OUT_RUN, 0)
        if PRODUCT_RUN is not None:
            at = product + (row * product_pitch + inner * product_inner + outer * product_outer)
            store(at, active * ups, r, c, start, rows, length, 1, product_pitch, PRODUCT_RUN, 0)
# fmt: on


def _halves(both: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    half, odd = divmod(both.shape[-1], 2)
    if odd:
        raise Decline("the last dim is odd")
    first = both._replace(shape=(*both.shape[:-1], half), contiguous=False)
    past = both.misalignment + half * both.strides[-1] * both.dtype.itemsize
    return first, first._replace(misalignment=past % VECTOR_BYTES)


def _plan(
    target: Target,
    functions: tuple[Any, Any] | None,
    grad: TensorSpec | None,
    gate: TensorSpec,
    up: TensorSpec | None,
    with_product: bool = True,
) -> Plan:
    """The forward pass, or with a `grad` the backward."""
    if functions is None:
        raise Decline("the approximation is unknown")
    given = [gate] if up is None else [gate, up]
    need_alike(*given)
    x, y = (gate, up) if up else _halves(gate)
    product = result_like(x, torch.promote_types(x.dtype, y.dtype))
    result = out = up_out = product
    extras: tuple[TensorSpec | None, ...] = ()
    tensors = [x, y, product]
    if grad is not None:
        result, of_up = result_like(gate, None), up and result_like(up, None)
        out, up_out = (result, of_up) if of_up else _halves(result)
        extras = (of_up, product if with_product else None)
        tensors += [grad, up_out, out]

    tiled = Tiled(target, target.config("any"), tensors, working_bytes=40)
    tiling, strides = tiled.tiling, tiled.strides
    first, half = int(grad is not None), 0 if up else x.shape[-1]
    tasks, wide = tiling.all_bands * tiling.tiles, is_wide(*given, *tensors, result)
    launch = task_launch(
        target,
        glu_kernel,
        tasks,
        (0, first, first + len(given) - 1, OUT, extra(0) if grad and up else OUT)
        + (extra(1) if grad else OUT,),
        ((grad or x).dtype, x.dtype, y.dtype, out.dtype, up_out.dtype, product.dtype),
        (tasks, tiling.tiles, half * gate.strides[-1], half, *tiling.scalars)
        + (*strides(grad or x), *strides(x), *strides(y), *strides(out)[1:], *strides(product)[1:]),
        {
            "ACTIVATE": functions[0],
            "BACKWARD": grad and functions[1],
            "GRAD_RUN": tiled.run(grad),
            "PRODUCT_RUN": tiled.run(product) if with_product else None,
            "GATE_RUN": tiled.run(x),
            "UP_RUN": tiled.run(y),
            "OUT_RUN": tiled.run(out),
            "UP_OUT_RUN": tiled.run(up_out),
            **tiled.constants(wide),
        },
        wide,
        tiling.buffer_bytes,
    )
    size = x.numel * x.dtype.itemsize
    return Plan(result, (launch,), "any", size, extras=extras, returned=len(extras))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.approximate = inputs[2:]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    backward = for_backward(geglu_backward if ctx.approximate else swiglu_backward)
    grads = backward(grad, *ctx.saved_tensors, *ctx.approximate, False)
    return *grads[:2], *[None] * len(ctx.approximate)


def _shards(gate: Tensor, up: Tensor | None, *_: str) -> str:
    return "*_ -> *_" if up is None else "* * -> *"


_glu = partial(custom_op, family="glu", settings=SETTINGS, falls_back_on="fp64; empty inputs")
_forward = partial(_glu, invariant=True)


@_forward(reference.swiglu, reference.fake, save=_save, gradient=_gradient, shards=_shards)
def swiglu(target: Target, gate: TensorSpec, up: TensorSpec | None) -> Plan:
    return _plan(target, SILU, None, gate, up)


@_forward(reference.geglu, reference.fake, save=_save, gradient=_gradient, shards=_shards)
def geglu(target: Target, gate: TensorSpec, up: TensorSpec | None, approximate: str) -> Plan:
    return _plan(target, GELUS.get(approximate), None, gate, up)


@_glu(reference.swiglu_backward, reference.fake_backward)
def swiglu_backward(
    target: Target, grad: TensorSpec, gate: TensorSpec, up: TensorSpec | None, with_product: bool
) -> Plan:
    return _plan(target, SILU, grad, gate, up, with_product)


@_glu(reference.geglu_backward, reference.fake_backward)
def geglu_backward(
    target: Target,
    grad: TensorSpec,
    gate: TensorSpec,
    up: TensorSpec | None,
    approximate: str,
    with_product: bool,
) -> Plan:
    return _plan(target, GELUS.get(approximate), grad, gate, up, with_product)
