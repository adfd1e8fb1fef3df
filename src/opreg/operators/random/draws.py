"""Random fills and dropout: one kernel, with a formula for each distribution."""

from __future__ import annotations

from functools import partial
from math import inf, tau
from typing import Any

import torch
from torch import Generator, Tensor

from opreg.blocks.casts import cast, number
from opreg.blocks.random import below, fraction, random_words, waiting_time
from opreg.blocks.rows.layout import FLOATS, INTEGERS, accumulator
from opreg.blocks.strided import (
    MANY_DIMS,
    block_of,
    lines_through,
    need_dtype,
    new,
    new_like,
    spread,
    start_of,
    strided_kernel,
    tile_of,
)
from opreg.core.faults import asserting_if, require
from opreg.core.floats import float_bits, rounded
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Decline, Plan, TensorSpec, destination
from opreg.core.values import own
from opreg.operators.random.likeness import drawing
from opreg.runtime.samples import BF16, FP32, random, samples

TAU = tl.constexpr(tau)
EXACT_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


# fmt: off
@jit
def uniform(
    high: tl.tensor, low: tl.tensor, start: tl.tensor, end: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    value = (start + fraction(high, low, start.dtype) * (end - start)).to(OUT).to(start.dtype)
    return tl.where(value < end, value, start)  # rounding may reach the end


@jit
def normal(
    high: tl.tensor, low: tl.tensor, mean: tl.tensor, std: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    radius = tl.sqrt(2 * waiting_time(high, low, mean.dtype))
    return mean + std * radius * tl.cos(fraction(low, high, mean.dtype) * TAU)


@jit
def exponential(
    high: tl.tensor, low: tl.tensor, mean: tl.tensor, _: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    return mean * waiting_time(high, low, mean.dtype)


@jit
def bernoulli(
    high: tl.tensor, low: tl.tensor, p: tl.tensor, _: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    return (fraction(high, low, p.dtype) <= p).to(p.dtype)


@jit
def integer(
    high: tl.tensor, low: tl.tensor, start: tl.tensor, count: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    return start + below(high, low, count)


@asserting_if(lambda constants: constants["GIVEN"] == "chances")
@strided_kernel
def draw_kernel(
    seed: tl.tensor, x: tl.tensor, out: tl.tensor, mask: tl.tensor, a: tl.tensor, b: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor, length: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    FORMULA: tl.constexpr, WORKING: tl.constexpr, GIVEN: tl.constexpr, BLOCK: tl.constexpr,
    faults: tl.tensor,
) -> None:
    """`x` holds "chances", which stand for `a`, or "values" to drop and scale by `b`."""
    OUT: tl.constexpr = out.dtype.element_ty
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        line, column = tile_of(task, tiles, BLOCK)
        inside = column < length
        first, second = number(a, WORKING), number(b, WORKING)
        if GIVEN != "nothing":
            source = x + start_of(line, rows, batches, x_pitch, x_inner, x_outer)
            given = tl.load(source + column * x_step, inside, 0.0).to(WORKING)
        if GIVEN == "chances":
            require((given >= 0) & (given <= 1), faults, "a probability is not between 0 and 1")
            first = given
        high, low = random_words(seed, line * length + column)
        value = FORMULA(high, low, first, second, OUT)
        place = start_of(line, rows, batches, out_pitch, out_inner, out_outer) + column * out_step
        if GIVEN == "values":
            tl.store(mask + place, cast(value, tl.uint8), inside)
            value = given * value * second
        tl.store(out + place, cast(value, OUT), inside)
# fmt: on


def _plan(
    target: Target,
    formula: Any,
    out: TensorSpec,
    a: float,
    b: float = 0.0,
    x: TensorSpec | None = None,
    mask: TensorSpec | None = None,
) -> Plan:
    takes_floats_only = formula not in (integer, bernoulli) or mask is not None
    need_dtype(out, FLOATS if takes_floats_only else FLOATS + INTEGERS)
    returned = () if mask is None else (mask,)
    if out.numel == 0:
        return Plan(out, extras=returned, returned=len(returned))
    working = torch.int64
    if formula is not integer:
        working = accumulator(out.dtype) if takes_floats_only else torch.float32
        a, b = float_bits(a, working), float_bits(b, working)
    destination(out, out)
    lines = lines_through(out if x is None else _broadcast(x, out), out)
    seed, block = new(out, (), torch.int64), block_of(target)
    tasks = lines.tasks(block)
    given = "nothing" if x is None else "chances" if mask is None else "values"
    launch = spread(
        *(target, draw_kernel, tasks[0], seed, x, out, mask, a, b),
        *(*tasks, *lines.shape, *lines.strides[0], *lines.strides[1]),
        *(formula, working, given, block, None),
    )
    size, count = out.numel * out.dtype.itemsize, len(returned)
    extras = (*returned, seed)
    return Plan(out, (launch,), "any", size, None, extras, count, elementwise=True, seed=count)


def _broadcast(tensor: TensorSpec, like: TensorSpec) -> TensorSpec:
    missing = len(like.shape) - len(tensor.shape)
    dims = [*zip(tensor.shape, tensor.strides, like.shape[missing:])]
    if missing < 0 or any([size not in (1, full) for size, _, full in dims]):
        raise Decline("the shapes do not broadcast")
    strides = (0,) * missing + tuple([0 if size == 1 else stride for size, stride, _ in dims])
    return tensor._replace(shape=like.shape, strides=strides)


def _need(is_valid: bool) -> None:
    if not is_valid:
        raise Decline("a parameter is outside the distribution's range")


_fill = partial(drawing, family="random", falls_back_on=f"complex dtypes; {MANY_DIMS}")


@_fill("uniform_", overloads=("uniform_",), aliases=("rand",))
def plan_uniform(
    target: Target,
    input: TensorSpec,
    start: float = 0.0,
    end: float = 1.0,
    *,
    generator: Generator | None = None,
    inplace: bool = True,
) -> Plan:
    need_dtype(input, FLOATS)
    most = torch.finfo(input.dtype).max
    _need(-most <= start <= end <= most and end - start <= most)
    return _plan(target, uniform, input, rounded(start, input.dtype), rounded(end, input.dtype))


@_fill("normal_", overloads=("normal_",), aliases=("randn",))
def plan_normal(
    target: Target,
    input: TensorSpec,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    generator: Generator | None = None,
    inplace: bool = True,
) -> Plan:
    _need(std >= 0)
    return _plan(target, normal, input, mean, std)


@_fill("exponential_", overloads=("exponential_",))
def plan_exponential(
    target: Target,
    input: TensorSpec,
    lambd: float = 1.0,
    *,
    generator: Generator | None = None,
    inplace: bool = True,
) -> Plan:
    _need(0 < lambd <= inf)
    return _plan(target, exponential, input, 1 / lambd)


def _chances(p: Any, _: Any) -> None:
    if isinstance(p, Tensor):
        own(p).uniform_()


@_fill("bernoulli_", overloads=("bernoulli_.float", "bernoulli_.Tensor"), valid={"p": _chances})
def plan_bernoulli(
    target: Target,
    input: TensorSpec,
    p: float | TensorSpec = 0.5,
    *,
    generator: Generator | None = None,
    inplace: bool = True,
) -> Plan:
    if isinstance(p, TensorSpec):
        need_dtype(p, FLOATS)
        return _plan(target, bernoulli, input, 0.0, x=p)
    _need(0 <= p <= 1)
    return _plan(target, bernoulli, input, p)


@_fill(
    "random_",
    overloads=("random_", "random_.to", "random_.from"),
    aliases=("randint",),
    falls_back_on=f"bounds that a float cannot hold exactly; {MANY_DIMS}",
)
def plan_random(
    target: Target,
    input: TensorSpec,
    *bounds: int | None,
    generator: Generator | None = None,
    inplace: bool = True,
) -> Plan:
    need_dtype(input, FLOATS + INTEGERS)
    if input.dtype in FLOATS:
        least, most = -(1 << EXACT_BITS[input.dtype]), 1 << EXACT_BITS[input.dtype]
    elif input.dtype == torch.bool:
        least, most = 0, 1
    else:
        least, most = torch.iinfo(input.dtype).min, torch.iinfo(input.dtype).max
    start, end = ((0, None), (0, *bounds), bounds)[len(bounds)]
    assert start is not None
    last = most if end is None else end - 1
    _need(least <= start <= last <= most)
    count = last - start + 1
    return _plan(target, integer, input, start, count - 2**64 if count >= 2**63 else count)


@_fill("native_dropout", overloads=("native_dropout",), aliases=("dropout",))
def plan_dropout(target: Target, input: TensorSpec, p: float, train: bool | None) -> Plan:
    _need(0 <= p <= 1)
    kept = 1.0 if train is False else 1 - p
    out, mask = new_like(input, input.dtype), new_like(input, torch.bool)
    return _plan(target, bernoulli, out, kept, 1 / kept if kept > 0 else 0.0, input, mask)


@samples(plan_dropout, bench=[(8192,)], eager=torch.native_dropout)
def activations(tokens: int, hidden: int = 4096) -> tuple[Any, ...]:
    return random(tokens, hidden), 0.1, True


_filling = partial(samples, small=(), reads=lambda input, *_: input.nbytes, inplace=True)


@_filling(plan_normal, eager=Tensor.normal_)
def weights(length: int, dtype: torch.dtype = BF16) -> tuple[Any, ...]:
    return torch.zeros(length, dtype=dtype), 0.0, 0.02


@_filling(plan_uniform, eager=Tensor.uniform_)
def biases(length: int, dtype: torch.dtype = FP32) -> tuple[Any, ...]:
    return torch.zeros(length, dtype=dtype), -0.1, 0.1


@_filling(plan_exponential, eager=Tensor.exponential_)
def noise(length: int) -> tuple[Any, ...]:
    return torch.zeros(length), 1.0


@_filling(plan_bernoulli, eager=Tensor.bernoulli_)
def masks(length: int) -> tuple[Any, ...]:
    return torch.zeros(length, dtype=torch.bool), torch.rand(length)


@_filling(plan_random, eager=Tensor.random_)
def tokens(length: int) -> tuple[Any, ...]:
    return torch.zeros(length, dtype=torch.int64), 0, 50257
