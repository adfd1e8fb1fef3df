"""histc. Each task counts a part of the input into some of the bins, so nothing is atomic."""

from __future__ import annotations

from math import inf
from typing import Any

import torch

from opreg.blocks.casts import number
from opreg.blocks.ranking import PAIR_BYTES
from opreg.blocks.rows.layout import FLOATS, INTEGERS, accumulator
from opreg.blocks.strided import (
    MANY_DIMS,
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
from opreg.core.floats import float_bits, rounded
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.op import Bound, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec, destination
from opreg.runtime.samples import samples

BINS = 32  # that a task counts into


# fmt: off
@asserting
@strided_kernel
def range_kernel(
    x: tl.tensor, bounds: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor, length: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    BLOCK: tl.constexpr, faults: tl.tensor,
) -> None:
    """The least and the greatest value, or if they are equal, 1 less and 1 more."""
    any_one = tl.load(x).to(bounds.dtype.element_ty)
    least = tl.zeros([BLOCK], any_one.dtype) + any_one
    most = least
    for task in range(tasks):
        line, column = tile_of(task, tiles, BLOCK)
        source = x + start_of(line, rows, batches, x_pitch, x_inner, x_outer)
        value = tl.load(source + column * x_step, column < length, 0).to(any_one.dtype)
        require(value - value == 0, faults, "the range of the values is not finite")
        value = tl.where(column < length, value, any_one)
        least, most = tl.minimum(least, value), tl.maximum(most, value)
    low, high = tl.min(least, 0), tl.max(most, 0)
    margin = (low == high).to(low.dtype)
    tl.store(bounds, low - margin)
    tl.store(bounds + 1, high + margin)


@jit
def _bin_of(
    value: tl.tensor, low: tl.tensor, high: tl.tensor, bins: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """PyTorch rounds each step to the input's type."""
    ACC: tl.constexpr = value.dtype
    if tl.int64 == ACC:
        place = (value - low) * bins // (high - low)
    else:
        scaled = (value - low).to(TYPE).to(ACC) * bins.to(ACC).to(TYPE).to(ACC)
        scaled, width = scaled.to(TYPE).to(ACC), (high - low).to(TYPE).to(ACC)
        if tl.float32 == ACC:
            place = tl.div_rn(scaled, tl.zeros(scaled.shape, ACC) + width).to(TYPE).to(ACC)
        else:
            place = scaled / width
    is_counted = (value >= low) & (value <= high)
    return tl.where(is_counted, tl.minimum(place, (bins - 1).to(ACC)), -1).to(tl.int32)


@strided_kernel
def histc_kernel(
    x: tl.tensor, bounds: tl.tensor, counts: tl.tensor, least: tl.tensor, most: tl.tensor,
    bins: tl.tensor, groups: tl.tensor, parts: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor, length: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    ACC: tl.constexpr, BLOCK: tl.constexpr, BINS: tl.constexpr,
) -> None:
    if bounds is None:
        low, high = number(least, ACC), number(most, ACC)
    else:
        low, high = tl.load(bounds), tl.load(bounds + 1)
    for job in range(tl.program_id(0), parts * groups, tl.num_programs(0)):
        part, bin = tile_of(job, groups, BINS)
        count = tl.zeros([BINS], counts.dtype.element_ty)
        for task in range(part, tasks, parts):
            line, column = tile_of(task, tiles, BLOCK)
            source = x + start_of(line, rows, batches, x_pitch, x_inner, x_outer)
            value = tl.load(source + column * x_step, column < length, 0).to(ACC)
            place = _bin_of(value, low, high, bins, x.dtype.element_ty)
            place = tl.where(column < length, place, -1)
            count += tl.sum((place[:, None] == bin.to(tl.int32)[None, :]).to(tl.int32), 0)
        tl.store(counts + part * bins + bin, count, bin < bins)


@strided_kernel
def histc_sum_kernel(
    counts: tl.tensor, out: tl.tensor, bins: tl.tensor, groups: tl.tensor, parts: tl.tensor,
    out_step: tl.tensor, BINS: tl.constexpr,
) -> None:
    for group in range(tl.program_id(0), groups, tl.num_programs(0)):
        _, bin = tile_of(group, groups, BINS)
        total = tl.zeros([BINS], counts.dtype.element_ty)
        for part in range(parts):
            total += tl.load(counts + part * bins + bin, bin < bins, 0)
        tl.store(out + bin * out_step, total.to(out.dtype.element_ty), bin < bins)
# fmt: on


@op(
    "histc",
    overloads=("histc", "histc.out"),
    settings=SETTINGS,
    matches="values",
    bound=Bound.REDUCE,
    falls_back_on=MANY_DIMS,
    valid=None,
)
def plan_histc(
    target: Target,
    input: TensorSpec,
    bins: int = 100,
    min: float = 0,
    max: float = 0,
    *,
    out: TensorSpec | None = None,
) -> Plan:
    need_dtype(input, FLOATS if input.device.type == "cpu" else FLOATS + INTEGERS[1:])
    if not (0 < bins < 2**24 and -inf < min <= max < inf):
        raise Decline("the bins or their range are not valid")
    result = destination(new(input, (bins,), input.dtype), out)
    if result.dtype != input.dtype:
        raise Decline("out has another dtype than the result")
    return _plan(target, input, result, min, max)


def _plan(target: Target, input: TensorSpec, result: TensorSpec, low: float, high: float) -> Plan:
    if input.dtype in FLOATS:
        acc = accumulator(input.dtype)
        least, most = [float_bits(rounded(each, input.dtype), acc) for each in (low, high)]
    else:
        acc, least, most = torch.int64, int(low), int(high)
    lines, block = lines_through(input), block_of(target, BINS * PAIR_BYTES)
    tasks, (bins,) = lines.tasks(block), result.shape
    geometry = (*tasks, *lines.shape, *lines.strides[0])
    groups = cdiv(bins, BINS)
    parts = max(1, min(tasks[0], 4 * target.device.limits.cores // groups))
    counts = new(input, (parts * bins,), torch.int32 if input.numel < 2**31 else torch.int64)
    bounds, launches = None, []
    if least == most and input.numel:
        bounds = new(input, (2,), acc)
        launches.append(spread(target, range_kernel, 1, input, bounds, *geometry, block, None))
    sizes = bins, groups, parts
    launches += [
        spread(
            *(target, histc_kernel, parts * groups, input, bounds, counts, least, most),
            *(*sizes, *geometry, acc, block, BINS),
        ),
        spread(target, histc_sum_kernel, groups, counts, result, *sizes, *result.strides, BINS),
    ]
    size = input.numel * input.dtype.itemsize
    return Plan(result, tuple(launches), "any", size, extras=(counts, bounds))


@samples(plan_histc, tune=[(128, False)], bench=[(32768,)], eager=torch.histc)
def expert_loads(choices: int, experts: int = 128, has_range: bool = True) -> tuple[Any, ...]:
    return torch.randint(experts, (choices,)).float(), experts, 0, (experts - 1) * has_range
