"""SwiGLU and GeGLU, and both their gradients from one pass over their inputs."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from opreg.core.division import widen
from opreg.core.geometry import VECTOR_BYTES
from opreg.core.op import Target, op
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.operators.layers.rows import (
    SETTINGS,
    need_alike,
    result_like,
    tile_constants,
    tile_rows,
)
from opreg.operators.pointwise import activations
from opreg.operators.reductions.layout import is_wide
from opreg.operators.reductions.tiles import lanes, load, locate, my_tasks, store

# Each activation with its backward.
SILU = (activations._silu, activations._silu_backward)
GELUS = {
    "none": (activations._gelu, activations._gelu_backward),
    "tanh": (activations._gelu_tanh, activations._gelu_tanh_backward),
}


# fmt: off
@triton.jit
def glu_kernel(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, out: tl.tensor, up_out: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor,
    half: tl.tensor,  # the columns by which `up` and `up_out` lie past their pointers
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    grad_step: tl.tensor, grad_pitch: tl.tensor, grad_inner: tl.tensor, grad_outer: tl.tensor,
    gate_step: tl.tensor, gate_pitch: tl.tensor, gate_inner: tl.tensor, gate_outer: tl.tensor,
    up_step: tl.tensor, up_pitch: tl.tensor, up_inner: tl.tensor, up_outer: tl.tensor,
    out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    ACTIVATE: tl.constexpr, BACKWARD: tl.constexpr,
    GRAD_RUN: tl.constexpr,  # `None` for the forward pass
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
        up_at = up + (row * up_pitch + inner * up_inner + outer * up_outer + half * up_step)
        ups = load(up_at, r, c, start, rows, length, up_step, up_pitch, UP_RUN, EVICT)
        gates, ups = gates.to(tl.float32), ups.to(tl.float32)
        place = row * out_pitch + inner * out_inner + outer * out_outer
        if GRAD_RUN is None:
            result = ACTIVATE(gates) * ups
        else:
            grad_at = grad + (row * grad_pitch + inner * grad_inner + outer * grad_outer)
            grads = load(grad_at, r, c, start, rows, length, grad_step, grad_pitch, GRAD_RUN, EVICT)
            grads = grads.to(tl.float32)
            result, of_up = BACKWARD(grads * ups, gates), ACTIVATE(gates) * grads
            up_place = up_out + (place + half)
            store(up_place, of_up, r, c, start, rows, length, 1, out_pitch, UP_OUT_RUN, 0)
        store(out + place, result, r, c, start, rows, length, 1, out_pitch, OUT_RUN, 0)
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
) -> Plan:
    """The forward pass, or with a `grad` the backward."""
    if functions is None:
        raise Decline("the approximation is unknown")
    given = [gate, up] if up else [gate]
    need_alike(*given)
    x, y = (gate, up) if up else _halves(gate)
    if grad is None:
        result = out = up_out = result_like(x, torch.promote_types(x.dtype, y.dtype))
        tensors, extras = [x, y, out], ()
    else:
        result, of_up = result_like(gate, None), up and result_like(up, None)
        out, up_out = (result, of_up) if of_up else _halves(result)
        tensors, extras = [grad, x, y, up_out, out], (of_up,)

    tiling = tile_rows(target, target.config("any"), tensors, working_bytes=40)
    first = int(grad is not None)
    grad_strides, x_strides, y_strides, out_strides = (
        tiling.layout.strides[n] for n in (0, first, first + 1, -1)
    )
    tasks, wide = tiling.all_bands * tiling.tiles, is_wide(*given, *tensors, result)
    launch = task_launch(
        target,
        glu_kernel,
        tasks,
        (0, first, first + len(given) - 1, OUT, extra(0) if grad and up else OUT),
        (tensors[0].dtype, x.dtype, y.dtype, out.dtype, up_out.dtype),
        (tasks, tiling.tiles, 0 if up else x.shape[-1], *tiling.scalars)
        + (*grad_strides, *x_strides, *y_strides, *out_strides[1:]),
        {
            "ACTIVATE": functions[0],
            "BACKWARD": functions[1],
            "GRAD_RUN": grad and tiling.run(grad, grad_strides),
            "GATE_RUN": tiling.run(x, x_strides),
            "UP_RUN": tiling.run(y, y_strides),
            "OUT_RUN": tiling.run(out, out_strides, written=True),
            "UP_OUT_RUN": tiling.run(up_out, out_strides, written=True),
            **tile_constants(tiling, wide),
        },
        wide,
        tiling.buffer_bytes,
    )
    size = x.numel * x.dtype.itemsize
    return Plan(result, (launch,), "any", size, extras=extras, returned=len(extras))


_glu = partial(
    op,
    family="glu",
    exact=False,
    classes=("any",),
    settings=SETTINGS,
    falls_back_on="fp64; empty inputs",
)


@_glu("swiglu")
def plan_swiglu(target: Target, gate: TensorSpec, up: TensorSpec | None) -> Plan:
    return _plan(target, SILU, None, gate, up)


@_glu("swiglu_backward")
def plan_swiglu_backward(
    target: Target, grad: TensorSpec, gate: TensorSpec, up: TensorSpec | None
) -> Plan:
    return _plan(target, SILU, grad, gate, up)


@_glu("geglu")
def plan_geglu(target: Target, gate: TensorSpec, up: TensorSpec | None, approximate: str) -> Plan:
    return _plan(target, GELUS.get(approximate), None, gate, up)


@_glu("geglu_backward")
def plan_geglu_backward(
    target: Target, grad: TensorSpec, gate: TensorSpec, up: TensorSpec | None, approximate: str
) -> Plan:
    return _plan(target, GELUS.get(approximate), grad, gate, up)
