"""arange. Every form of it reaches the overload that fills `out`."""

from __future__ import annotations

from math import ceil, inf
from typing import Any

import torch

from opreg.blocks.casts import cast, number
from opreg.blocks.rows.layout import FLOATS, INTEGERS, accumulator
from opreg.blocks.strided import (
    SETTINGS,
    block_of,
    need_dtype,
    new,
    spread,
    strided_kernel,
    tile_of,
)
from opreg.core.floats import float_bits
from opreg.core.geometry import cdiv, is_integer
from opreg.core.language import tl
from opreg.core.op import Bound, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec, destination
from opreg.runtime.samples import Case, Workloads


# fmt: off
@strided_kernel
def arange_kernel(
    out: tl.tensor, anchor: tl.tensor, value: tl.tensor, gap: tl.tensor, tasks: tl.tensor,
    length: tl.tensor, out_step: tl.tensor, WORKING: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """The element at `anchor` is `value`."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        _, place = tile_of(task, tasks, BLOCK)
        result = number(value, WORKING) + (place - anchor).to(WORKING) * number(gap, WORKING)
        tl.store(out + place * out_step, cast(result, out.dtype.element_ty), place < length)
# fmt: on


@op(
    "arange",
    overloads=("arange.start_out",),
    settings=SETTINGS,
    bound=Bound.NONE,
    falls_back_on="fractions with an integer dtype",
    valid=None,
)
def plan_arange(
    target: Target, start: float, end: float, step: float = 1, *, out: TensorSpec
) -> Plan:
    need_dtype(out, FLOATS + INTEGERS[1:])
    numbers = start, end, step
    if not all([-inf < each < inf for each in numbers]):
        raise Decline("the range is not finite")
    if not (start <= end if step > 0 else step < 0 and start >= end):
        raise Decline("the step does not lead from the start to the end")
    if all(map(is_integer, numbers)):
        length = cdiv(abs(end - start), abs(step))  # type: ignore[arg-type]
    elif out.dtype in FLOATS or all([each == int(each) for each in numbers]):
        length = ceil((end - start) / step)
    else:
        raise Decline("a number is not whole, and the dtype is")
    if length >= 2**62:
        raise Decline("the result is too long")
    result = destination(new(out, (length,), out.dtype), out)
    if length == 0:
        return Plan(result)

    anchor, working = 0, accumulator(out.dtype)
    if out.dtype in FLOATS:
        if start < 0 < step or step < 0 < start:  # counted from zero, no value loses its digits
            anchor = min(round(-start / step), length - 1)
        value, gap = (
            float_bits(start + anchor * step if anchor else start, working),
            float_bits(step, working),
        )
    else:
        value, gap = [each + 0 if isinstance(each, int) else int(each) for each in (start, step)]
    block = block_of(target)
    tasks = cdiv(length, block)
    arguments = result, anchor, value, gap, tasks, length, *result.strides, working, block
    launch = spread(target, arange_kernel, tasks, *arguments)
    return Plan(result, (launch,), "any", length * out.dtype.itemsize)


def positions(length: int) -> Case:
    def function(start: int, end: int, out: torch.Tensor) -> torch.Tensor:
        return torch.arange(start, end, out=out)

    def build() -> tuple[Any, ...]:
        return 0, length, torch.zeros(length, dtype=torch.int64)

    return Case("arange", f"length {length}", function, build, lambda *_: 0, fills=True)


WORKLOADS = Workloads(
    [positions(2**24)], [lambda size: positions(size // 8)], [positions(512)], positions
)
