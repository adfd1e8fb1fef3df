"""A stable sort of lines of any length and dtype, as launches that any plan can embed.

An element's place is the number that go before it. The first launch counts those in short runs, by
comparing all pairs. Each later one merges runs, by a binary search in each of the others.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from opreg.blocks.rows.keys import key_of
from opreg.blocks.rows.layout import accumulator
from opreg.blocks.strided import (
    lines_along,
    new,
    spread,
    start_of,
    strided_kernel,
    tile_of,
)
from opreg.core.geometry import WORDS
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, Decline, Launch, TensorSpec

RUN = 512  # the longest that is ranked pair by pair; a tile must divide it
WAYS = 8  # runs that a launch merges into one
PAIR_BYTES = 64  # of a core's buffer, for two keys that are compared
RIVALS = 32  # that a tile is compared with at once


# fmt: off
@jit
def count_before(
    ordered: tl.tensor, length: tl.tensor, key: tl.tensor, yields: tl.tensor, steps: tl.tensor
) -> tl.tensor:
    """How many of `length < 2**steps` sorted keys are under `key`, or with `yields` equal it."""
    found = tl.zeros(key.shape, tl.int32)
    for done in range(steps):
        probe = found + tl.cast(1 << steps - 1 - done, tl.int32)
        other = tl.load(ordered + probe - 1, probe <= length, 0)
        is_before = (other < key) | ((other == key) & yields)
        found = tl.where(is_before & (probe <= length), probe, found)
    return found


@jit
def _key(value: tl.tensor, DESCENDING: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    value = value.to(ACC)
    return key_of(tl.where(value == 0, 0, value), DESCENDING, False)  # the two zeros tie


@strided_kernel
def sort_kernel(
    x: tl.tensor, run_keys: tl.tensor, run_order: tl.tensor, keys: tl.tensor, order: tl.tensor,
    values: tl.tensor, indices: tl.tensor,
    run: tl.tensor, span: tl.tensor, steps: tl.tensor, kept: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor, length: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    DESCENDING: tl.constexpr, ACC: tl.constexpr, BLOCK: tl.constexpr, RIVALS: tl.constexpr,
) -> None:
    """Sort each `span` elements, which are in sorted runs if there are `run_keys`."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        line, mine = tile_of(task, tiles, BLOCK)
        inside, base, tile = mine < length, line * length, task % tiles * BLOCK
        source = x + start_of(line, rows, batches, x_pitch, x_inner, x_outer)
        first = tile // span * span
        end = first + tl.minimum(span, length - first)
        if run_keys is None:
            key = _key(tl.load(source + mine * x_step, inside, 0), DESCENDING, ACC)
            origin, place = mine, first + mine * 0
            for start in range(first, end, RIVALS):
                rival = start + tl.arange(0, RIVALS)
                its_key = _key(tl.load(source + rival * x_step, rival < end, 0), DESCENDING, ACC)
                is_earlier = (its_key[:, None] == key[None, :]) & (rival[:, None] < mine[None, :])
                wins = ((its_key[:, None] < key[None, :]) | is_earlier) & (rival[:, None] < end)
                place += tl.sum(wins.to(tl.int32), 0)
        else:
            key = tl.load(run_keys + base + mine, inside, 0)
            origin = tl.load(run_order + base + mine, inside, 0)
            own = tile // run * run
            place = first + mine - own
            for start in range(first, end, run):
                if start != own:
                    size = tl.minimum(run, end - start)
                    place += count_before(run_keys + base + start, size, key, start < own, steps)
        if keys is None:
            at = start_of(line, rows, batches, out_pitch, out_inner, out_outer) + place * out_step
            tl.store(indices + at, origin.to(tl.int64), inside & (place < kept))
            if values is not None:
                tl.store(values + at, tl.load(source + origin * x_step, inside), inside)
        else:
            tl.store(keys + base + place, key, inside)
            tl.store(order + base + place, origin.to(tl.int32), inside)
# fmt: on


def sort_launches(
    target: Target,
    input: TensorSpec,
    dim: int,
    descending: bool,
    values: TensorSpec | None,
    indices: TensorSpec,
    extras: list[TensorSpec],
) -> list[Launch]:
    """Without `values`, `indices` may be shorter than the lines. Scratch is added to `extras`."""
    lines, acc = lines_along(dim, input, indices), accumulator(input.dtype)
    if lines.length >= INT32_LIMIT:
        raise Decline("a line has about 2**31 elements or more")
    lanes = min(target.config("any")["BLOCK"], RUN)
    block = target.device.limits.lanes_within(lanes, RIVALS * PAIR_BYTES)
    tasks, kept = lines.tasks(block), indices.shape[dim] if indices.shape else 1
    geometry = (kept, *tasks, *lines.shape, *lines.strides[0], *lines.strides[1])
    constants = descending, acc, block, RIVALS
    nothing: Sequence[TensorSpec | None] = (None, None)
    launches: list[Launch] = []
    read, spare, run, span = nothing, nothing, 1, RUN
    while not launches or run < lines.length:
        if span < lines.length and spare is nothing:
            dtypes = WORDS[acc.itemsize], torch.int32
            extras += [new(input, (input.numel,), dtype) for dtype in dtypes]
            spare = extras[-2:]
        written = spare if span < lines.length else nothing
        arguments = input, *read, *written, values, indices, run, span, run.bit_length()
        launches.append(spread(target, sort_kernel, tasks[0], *arguments, *geometry, *constants))
        read, spare, run, span = written, read, span, span * WAYS
    return launches
