"""An op as a contributor would add it: multiply each row by a factor that an index picks."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.core.geometry import dense_like, next_power_of_two
from opreg.core.language import jit, tl
from opreg.core.launching import launch
from opreg.core.op import WARPS, Target
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.core.values import below
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import random, samples


def reference(x: Tensor, factors: Tensor, index: Tensor) -> Tensor:
    return x * factors[index, None]


@jit
def kernel(x, factors, index, out, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    factor = tl.load(factors + tl.load(index + row)).to(tl.float32)
    values = tl.load(x + row * width + column, column < width).to(tl.float32)
    tl.store(out + row * width + column, values * factor, column < width)


@custom_op(
    reference,
    settings={"num_warps": WARPS},
    falls_back_on="strided tensors",
    valid={"index": below(lambda a: len(a.factors))},
)
def scale_rows(target: Target, x: TensorSpec, factors: TensorSpec, index: TensorSpec) -> Plan:
    if not (x.contiguous and factors.contiguous and index.contiguous):
        raise Decline("a tensor is strided")
    (rows, width), out = x.shape, dense_like(x, x.shape)
    config = {"BLOCK": next_power_of_two(width), **target.config("any")}
    scaling = launch(kernel, rows, x, factors, index, out, width, **config)
    return Plan(out, (scaling,), size=x.numel * x.dtype.itemsize)


@samples(scale_rows, tune=[(4096,)], bench=[(8192, 4096)])
def scaled(rows: int, width: int = 64) -> tuple[Tensor, ...]:
    return random(rows, width), random(3), torch.randint(3, (rows,))
