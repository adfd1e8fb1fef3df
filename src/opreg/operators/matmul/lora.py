"""LoRA's thin products, two to a call, from matrices that may be wider than the activations.

cuBLAS would need them cast, and takes ten times as long on the host for a new number of tokens.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import (
    FLOATS,
    need_numbers,
    need_one_device,
    need_shape,
    need_tensor,
    widened,
)
from opreg.core.geometry import dense_like
from opreg.core.op import WARPS, Target, powers_of_two
from opreg.core.plan import Decline, Launch, Plan, TensorSpec
from opreg.operators.matmul.operands import LEAST_SIDE, Matrices, need_floats
from opreg.operators.matmul.tiled import Product, tiled_launch
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import FP32, random, samples

MAX_RANK = 64  # where cuBLAS is already a little faster on the device, though not on the host
SETTINGS = {
    "THIN": powers_of_two(16, 128),  # rows of a tile that is as wide as the rank...
    "DEPTH": powers_of_two(32, 512),  # ...and its depth, at a rank of 16
    "num_stages": range(1, 9),
    "ROWS": powers_of_two(16, 256),  # of a tile that is as deep as the rank
    "COLUMNS": powers_of_two(16, 256),
    "num_warps": WARPS,
}
_UNTUNED = {"PARTS": 1, "STACK": 1, "per_core": 0, "descriptors": "none", "flatten": False}


def _factors(
    x: Tensor, total: Tensor | None, down: Tensor, up: Tensor, scale: float, backward: bool
) -> tuple[Tensor, Tensor]:
    """What `x` is multiplied by, in turn."""
    op = "lora_add"
    need_tensor(op, "x", x, ("tokens", "features"), FLOATS)
    need_tensor(op, "down", down, ("rank", "inputs"), FLOATS)
    need_tensor(op, "up", up, ("outputs", "rank"), FLOATS)
    need_shape(op, "up", up, (up.shape[0], down.shape[0]))
    first, second = (up, down) if backward else (down.T, up.T)
    need_shape(op, "x", x, (x.shape[0], first.shape[0]))
    if total is not None:
        need_tensor(op, "total", total, ("tokens", "features"), (x.dtype,))
        need_shape(op, "total", total, (x.shape[0], second.shape[1]))
    need_one_device(op, x=x, total=total, down=down, up=up)
    need_numbers(op, scale=scale)
    return first, second


def _add(
    x: Tensor, total: Tensor | None, down: Tensor, up: Tensor, scale: float, backward: bool
) -> tuple[Tensor, Tensor]:
    first, second = (each.to(x.dtype) for each in _factors(x, total, down, up, scale, backward))
    hidden = x @ first
    if total is None:
        return hidden @ second * scale, hidden
    return torch.addmm(total, hidden, second, alpha=scale), hidden


def _gradients(
    x: Tensor, grad: Tensor, hidden: Tensor, of_hidden: Tensor, scale: float, widens: bool
) -> tuple[Tensor, Tensor]:
    of_down, of_up = of_hidden.T @ x, grad.T @ hidden
    if widens:
        of_down, of_up = widened(of_down), widened(of_up)
    return of_down * scale, of_up * scale


def _rank_side(target: Target, rank: int) -> int:
    if rank > MAX_RANK and not target.invariant:
        raise Decline(f"the rank is over {MAX_RANK}")
    return next((side for side in (LEAST_SIDE, 2 * LEAST_SIDE) if rank <= side), MAX_RANK)


def _product(
    a: Matrices, b: Matrices, out: Matrices, scale: float, total: TensorSpec | None = None
) -> Product:
    (_, height, depth), width = a.shape, b.shape[2]
    term = total and Matrices.of(total)
    shapes = [b.shape[1:], out.shape[1:], (term or out).shape[1:]]
    if shapes != [(depth, width), (height, width), (height, width)] or 0 in (height, width, depth):
        raise Decline("the shapes do not match, or are empty")
    stored = a.stored(), b.stored(), term and term.stored(False), out.stored(False)
    return Product(1, height, width, depth, *stored, float(scale), 1.0)


def _to_rank(target: Target, shape_class: str, product: Product) -> Launch:
    config, side = target.config(shape_class), _rank_side(target, product.width)
    depth = config["DEPTH"] * LEAST_SIDE * 2 // (side * product.a.tensor.dtype.itemsize)
    tile = {"ROWS": max(side, config["THIN"]), "COLUMNS": side, "DEPTH": depth, "num_warps": 4}
    return tiled_launch(target, {**config, **_UNTUNED, **tile}, product)


def _from_rank(target: Target, product: Product) -> Launch:
    tile = {"DEPTH": _rank_side(target, product.depth), "num_stages": 1}
    return tiled_launch(target, {**target.config("add"), **_UNTUNED, **tile}, product)


def _need_matrices(*tensors: Any) -> None:
    for each in tensors:
        if not isinstance(each, TensorSpec) or len(each.shape) != 2:
            raise Decline("an argument is not a matrix")
        need_floats(each)


_lora = partial(
    custom_op,
    family="lora",
    classes=("add", "gradients"),
    settings=SETTINGS,
    reads_flags=True,
    rounds_midway=True,
    falls_back_on=f"fp64; empty inputs; ranks over {MAX_RANK}",
)


@_lora(_add, invariant=True)
def lora_add(
    target: Target,
    x: TensorSpec,
    total: TensorSpec | None,
    down: TensorSpec,
    up: TensorSpec,
    scale: float,
    backward: bool,
) -> Plan:
    """`total + x @ down.T @ up.T * scale`, and `x @ down.T`. Going `backward`, `x @ up @ down`.

    `down` and `up` are first rounded to the dtype of the others.
    """
    _need_matrices(x, total or x, down, up)
    need_floats(x, total)
    first, second = map(Matrices.of, (up, down) if backward else (down, up))
    if not backward:
        first, second = first.transposed, second.transposed
    hidden, result = (dense_like(x, (x.shape[0], each.shape[2])) for each in (first, second))
    launches = (
        _to_rank(target, "add", _product(Matrices.of(x), first, Matrices.of(hidden), 1.0)),
        _from_rank(
            target, _product(Matrices.of(hidden), second, Matrices.of(result), scale, total)
        ),
    )
    size = (x.numel + result.numel) * x.dtype.itemsize
    return Plan(result, launches, "add", size, extras=(hidden,), returned=1)


@_lora(_gradients)
def lora_gradients(
    target: Target,
    x: TensorSpec,
    grad: TensorSpec,
    hidden: TensorSpec,
    of_hidden: TensorSpec,
    scale: float,
    widens: bool,
) -> Plan:
    """Those of `down` and `up`, in fp32 if it `widens`. Each pass of `lora_add` gave a thin one."""
    _need_matrices(x, grad, hidden, of_hidden)
    need_floats(x, grad, hidden, of_hidden)
    like, rank = x._replace(dtype=FP32) if widens else x, hidden.shape[1]
    of_down, of_up = dense_like(like, (rank, x.shape[1])), dense_like(like, (grad.shape[1], rank))
    inputs, grads, downs = (Matrices.of(each).transposed for each in (x, grad, of_down))
    products = (
        _product(grads, Matrices.of(hidden), Matrices.of(of_up), scale),
        _product(inputs, Matrices.of(of_hidden), downs, scale),
    )
    launches = tuple([_to_rank(target, "gradients", each) for each in products])
    size = (x.numel + grad.numel) * x.dtype.itemsize
    return Plan(of_down, launches, "gradients", size, extras=(of_up,), returned=1)


LAYERS = [(3001, 2048, 8192), (8192, 14336, 4096, 32)]  # tokens, inputs, outputs and rank


@samples(lora_add, tune=[(256, 512), (136, 72, 6, True)], bench=LAYERS, small=[(4, 2048, 2048)])
def adapted(
    tokens: int, inputs: int = 256, outputs: int = 256, rank: int = 16, backward: bool = False
) -> tuple[Any, ...]:
    x, y = random(tokens, inputs), random(tokens, outputs)
    down, up = (random(*shape, dtype=FP32) for shape in ((rank, inputs), (outputs, rank)))
    return *((y, x) if backward else (x, y)), down * inputs**-0.5, up * rank**-0.5, 2.0, backward


@samples(lora_gradients, tune=[(256, 512)], bench=LAYERS, small=[])
def trained(tokens: int, inputs: int = 256, outputs: int = 256, rank: int = 16) -> tuple[Any, ...]:
    return *[random(tokens, width) for width in (inputs, outputs, rank, rank)], 2.0, True
