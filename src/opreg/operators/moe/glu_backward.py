"""The backward of the experts' activation and routing weights, in one pass.

A slot's weight scales its expert's output, or just as well the input of the down projection. Taken
there, its gradient needs none of the experts' outputs, so the forward need not keep them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.activations import APPROXIMATIONS, activate, activation_named, slope
from opreg.blocks.references import (
    need_one_device,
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
    tiling,
)
from opreg.core.geometry import cdiv, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, extra
from opreg.operators.moe.maps import (
    SMALL,
    VALID_MAPS,
    need_maps,
    random_maps,
)
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    random,
    samples,
)


def _fake(
    grad: Tensor, gate_up: Tensor, slots: Tensor, sources: Tensor, weights: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    need_one_device("moe_experts", grad=grad, gate_up=gate_up, slots=slots, weights=weights)
    if gate_up.shape != (slots.numel(), 2 * grad.shape[1]) or weights.shape != slots.shape:
        raise ValueError("moe_experts: the gradient does not match the routing")
    return grad.new_empty(gate_up.shape), grad.new_empty(grad.shape), weights.new_empty(slots.shape)


def _reference(
    grad: Tensor, gate_up: Tensor, slots: Tensor, sources: Tensor, weights: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """`gate_up`'s gradient, the activations times their weights, and the weights' gradient."""
    _fake(grad, gate_up, slots, sources, weights, activation)
    live = (slots.flatten()[sources] >= 0).unsqueeze(1)
    weight = weights.reshape(-1, 1)[sources]
    upstream, both, weight = (torch.where(live, widened(t), 0) for t in (grad, gate_up, weight))
    approximate = APPROXIMATIONS[activation]
    gate, up, scaled = both[:, : grad.shape[1]], both[:, grad.shape[1] :], upstream * weight
    activated = activate(gate, *approximate)
    grad_both = torch.cat((slope(gate, *approximate) * up * scaled, activated * scaled), -1)
    active = activated * up
    dots = rows_or_zeros((upstream * active).sum(1, keepdim=True), slots).squeeze(2)
    return grad_both.to(grad.dtype), (active * weight).to(grad.dtype), dots.to(weights.dtype)


# fmt: off
@jit
def moe_glu_backward_kernel(
    grad: tl.tensor, gate_up: tl.tensor, slots: tl.tensor, sources: tl.tensor, weights: tl.tensor,
    grad_gate_up: tl.tensor, weighted: tl.tensor, grad_weights: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    rows: tl.tensor, grad_stride: tl.tensor, stride: tl.tensor,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """A task takes whole rows. Those of unrouted slots are never read, and get zeros."""
    DTYPE: tl.constexpr = weighted.dtype.element_ty
    length = width.to(tl.int32) * VEC
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = band_rows(task, ROWS)
        slot = tl.load(sources + row, row < rows, -1)
        known = (slot >= 0) & (slot < rows)
        live = tl.load(slots + slot, known, -1) == row
        weight = down(tl.load(weights + slot, live, 0.0).to(tl.float32))
        products = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, length, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            read, written = down(live) & (column < length), down(row < rows) & (column < length)
            upstream = tl.load(at(grad, row, grad_stride, column, VEC, WIDE), read, 0.0)
            gate = tl.load(at(gate_up, row, stride, column, VEC, WIDE), read, 0.0)
            up = tl.load(at(gate_up, row, stride, column + length, VEC, WIDE), read, 0.0)
            upstream, gate, up = upstream.to(tl.float32), gate.to(tl.float32), up.to(tl.float32)
            active = ACTIVATION(gate)
            products += upstream * (active * up)
            upstream *= weight
            result = at(grad_gate_up, row, 2 * width, column, VEC, WIDE)
            tl.store(result, BACKWARD(upstream * up, gate).to(DTYPE), written)
            result = at(grad_gate_up, row, 2 * width, column + length, VEC, WIDE)
            tl.store(result, (upstream * active).to(DTYPE), written)
            result = at(weighted, row, width, column, VEC, WIDE)
            tl.store(result, (active * up * weight).to(DTYPE), written)
        if ROWS > 1:
            dot = tl.sum(products, 1)
        else:
            dot = tl.sum(products)
        tl.store(grad_weights + slot, dot.to(grad_weights.dtype.element_ty), known)
# fmt: on


@custom_op(
    _reference, _fake, valid=VALID_MAPS, classes=CLASSES, settings=SETTINGS, falls_back_on="fp64"
)
def moe_glu_backward(
    target: Target,
    grad: TensorSpec,
    gate_up: TensorSpec,
    slots: TensorSpec,
    sources: TensorSpec,
    weights: TensorSpec,
    activation: str,
) -> Plan:
    need_rows(grad)
    need_rows(gate_up, (grad.dtype,))
    rows, width = grad.shape
    need_maps(slots, sources, rows=rows)
    need_dense(weights, 2, KERNEL_FLOATS)
    if (gate_up.shape, weights.shape, slots.numel) != ((rows, 2 * width), slots.shape, rows):
        raise Decline("the shapes do not match")
    function, backward = activation_named(activation)
    result = dense_like(grad, gate_up.shape)
    extras = (dense_like(grad, grad.shape), dense_like(weights, weights.shape))
    if rows == 0:
        return Plan(result, extras=extras, returned=2)
    tiles, dtype = tiling(target, grad, gate_up, result), grad.dtype
    pointers = {0: dtype, 1: dtype, 2: slots.dtype, 3: sources.dtype, 4: weights.dtype}
    launch = tiles.launch(
        moe_glu_backward_kernel,
        cdiv(rows, tiles.rows),
        pointers | {OUT: dtype, extra(0): dtype, extra(1): weights.dtype},
        (rows, tiles.stride(grad), tiles.stride(gate_up)),
        ACTIVATION=function,
        BACKWARD=backward,
    )
    return Plan(
        result, (launch,), tiles.shape_class, result.numel * dtype.itemsize, None, extras, 2
    )


@samples(
    moe_glu_backward,
    tune=[(10, 64, 512), (8, 64, 1536), (2, 64, 6400), (4, 64, 1531)],
    bench=[(8192, 8, 128, 768), (4096, 8, 256, 2048), (3001, 4, 60, 1408), (4096, 2, 8, 14336)],
    small=SMALL,
    goal=AT_BANDWIDTH,
)
def gradients(tokens: int, topk: int = 2, experts: int = 8, width: int = 64) -> tuple[Any, ...]:
    rows = random(tokens * topk, width), random(tokens * topk, 2 * width)
    return *rows, *random_maps(tokens, topk, experts), torch.rand(tokens, topk), "silu"
