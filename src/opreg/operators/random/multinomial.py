"""multinomial: a search in running sums, or without replacement a race between the categories."""

from __future__ import annotations

from typing import Any

import torch

from opreg.blocks.random import below, random_words, waiting_time
from opreg.blocks.ranking import count_before, sort_launches
from opreg.blocks.rows.layout import FLOATS, accumulator
from opreg.blocks.strided import block_of, need_dtype, new, spread, strided_kernel, tile_of
from opreg.core.faults import asserting, require
from opreg.core.geometry import cdiv
from opreg.core.language import tl
from opreg.core.op import Target
from opreg.core.plan import Decline, Plan, TensorSpec, destination
from opreg.core.values import positive
from opreg.operators.random.likeness import drawing
from opreg.runtime.samples import FP32, random, samples

MAX_CATEGORIES = 2**24  # as in PyTorch
SUM_BITS = 54  # so few of a random number's 64 that its remainder is as good as uniform


# fmt: off
@asserting
@strided_kernel
def weigh_kernel(
    x: tl.tensor, seed: tl.tensor, weights: tl.tensor, rows: tl.tensor, length: tl.tensor,
    x_pitch: tl.tensor, x_step: tl.tensor, scale: tl.tensor,
    ACC: tl.constexpr, BLOCK: tl.constexpr, faults: tl.tensor,
) -> None:
    """With a `seed`, each category's speed in the race. Else running sums of whole numbers, which
    are exact: in floats, rounding would give a chance to a category that has none.
    """
    lane = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        peaks = tl.zeros([BLOCK], ACC)
        for start in range(0, length, BLOCK):
            p = tl.load(x + row * x_pitch + (start + lane) * x_step, lane < length - start, 0.0)
            p = p.to(ACC)
            peaks = tl.maximum(peaks, tl.where(p >= 0, p, float("inf")))
        peak = tl.max(peaks, 0, keep_dims=True)
        is_valid = (peak > 0) & (peak < float("inf"))
        require(is_valid, faults, "probabilities are negative, not finite or all zero")
        total = tl.zeros([1], tl.int64)
        for start in range(0, length, BLOCK):
            inside, place = lane < length - start, row * length + start + lane
            p = tl.load(x + row * x_pitch + (start + lane) * x_step, inside, 0.0).to(ACC)
            share = tl.where(is_valid, p / peak, 1.0)
            if seed is None:
                whole = (share * scale).to(tl.int64)
                tl.store(weights + place, total + tl.cumsum(whole, 0), inside)
                total += tl.sum(whole, 0, keep_dims=True)
            else:
                high, low = random_words(seed, place)
                tl.store(weights + place, share / waiting_time(high, low, ACC), inside)


@strided_kernel
def pick_kernel(
    sums: tl.tensor, seed: tl.tensor, out: tl.tensor, tasks: tl.tensor, tiles: tl.tensor,
    length: tl.tensor, steps: tl.tensor, picks: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, pick = tile_of(task, tiles, BLOCK)
        high, low = random_words(seed, row * picks + pick)
        point = below(high, low, tl.load(sums + row * length + length - 1))
        found = count_before(sums + row * length, length, point + 1, length < 0, steps)
        tl.store(out + row * picks + pick, found.to(tl.int64), pick < picks)
# fmt: on


@drawing("multinomial", overloads=("multinomial", "multinomial.out"), valid={"input": positive})
def plan_multinomial(
    target: Target,
    input: TensorSpec,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
    out: TensorSpec | None = None,
) -> Plan:
    need_dtype(input, FLOATS)
    if len(input.shape) not in (1, 2) or not 0 < input.shape[-1] <= MAX_CATEGORIES:
        raise Decline("the probabilities are not one or more rows of up to 2**24")
    rows, length = (1, *input.shape)[-2:]
    if num_samples < 1 or (num_samples > length and not replacement):
        raise Decline("num_samples is out of range")
    result = destination(new(input, (*input.shape[:-1], num_samples), torch.int64), out)
    if result.dtype != torch.int64 or not result.contiguous:
        raise Decline("out is not a contiguous tensor of int64")
    if rows == 0:
        return Plan(result)

    races, acc, block = (
        num_samples > 1 and not replacement,
        accumulator(input.dtype),
        block_of(target),
    )
    seed, weights = (
        new(input, (), torch.int64),
        new(input, input.shape, acc if races else torch.int64),
    )
    extras, steps = [seed, weights], length.bit_length()
    launches = [
        spread(
            *(target, weigh_kernel, rows, input, seed if races else None, weights, rows, length),
            *((0, *input.strides)[-2:]),
            *(float(1 << SUM_BITS - steps), acc, block, None),
        )
    ]
    if races:
        launches += sort_launches(target, weights, -1, True, None, result, extras)
    else:
        tiles = cdiv(num_samples, block)
        launches.append(
            spread(
                *(target, pick_kernel, rows * tiles, weights, seed, result, rows * tiles, tiles),
                *(length, steps, num_samples, block),
            )
        )
    size = input.numel * input.dtype.itemsize
    return Plan(result, tuple(launches), "any", size, extras=tuple(extras), seed=0)


@samples(plan_multinomial, tune=[(1,), (5,)], bench=[(8, 1, 128256)], eager=torch.multinomial)
def next_tokens(rows: int, picks: int = 1, vocabulary: int = 500) -> tuple[Any, ...]:
    return random(rows, vocabulary, dtype=FP32).softmax(-1), picks
