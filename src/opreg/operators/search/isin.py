"""isin, by comparing each element with each test element."""

from __future__ import annotations

from typing import Any

import torch

from opreg.blocks.casts import operand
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
from opreg.core.language import tl
from opreg.core.op import Bound, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec, destination
from opreg.runtime.samples import samples

TESTS = 8  # that a tile is compared with at once


# fmt: off
@strided_kernel
def isin_kernel(
    x: tl.tensor, tests: tl.tensor, out: tl.tensor, invert: tl.tensor,
    tasks: tl.tensor, tiles: tl.tensor, length: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    t_lines: tl.tensor, t_length: tl.tensor, t_rows: tl.tensor, t_batches: tl.tensor,
    t_stride: tl.tensor, t_pitch: tl.tensor, t_inner: tl.tensor, t_outer: tl.tensor,
    COMMON: tl.constexpr, ACC: tl.constexpr, BLOCK: tl.constexpr, TESTS: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        line, column = tile_of(task, tiles, BLOCK)
        source = x + start_of(line, rows, batches, x_pitch, x_inner, x_outer)
        value = tl.load(source + column * x_step, column < length, 0)
        value = operand(value, value.dtype, COMMON, ACC)
        found = tl.zeros([BLOCK], tl.int32)
        for t_line in range(t_lines):
            others = tests + start_of(t_line, t_rows, t_batches, t_pitch, t_inner, t_outer)
            for start in range(0, t_length, TESTS):
                place = start + tl.arange(0, TESTS)
                test = tl.load(others + place * t_stride, place < t_length, 0)
                test = operand(test, test.dtype, COMMON, ACC)
                hits = (test[:, None] == value[None, :]) & (place[:, None] < t_length)
                found |= tl.max(hits.to(tl.int32), 0)
        result = out + start_of(line, rows, batches, out_pitch, out_inner, out_outer)
        tl.store(result + column * out_step, (found ^ invert).to(tl.uint8), column < length)
# fmt: on


@op(
    "isin",
    overloads=("isin.Tensor_Tensor", "isin.Tensor_Tensor_out"),
    settings=SETTINGS,
    matches="bits",
    bound=Bound.REDUCE,
    falls_back_on=MANY_DIMS,
    valid=None,
)
def plan_isin(
    target: Target,
    elements: TensorSpec,
    test_elements: TensorSpec,
    *,
    assume_unique: bool = False,
    invert: bool = False,
    out: TensorSpec | None = None,
) -> Plan:
    for tensor in elements, test_elements:
        need_dtype(tensor, FLOATS + INTEGERS[1:])
    result = destination(new(elements, elements.shape, torch.bool), out)
    if result.dtype != torch.bool:
        raise Decline("out is not bool")
    if result.numel == 0:
        return Plan(result)
    common = torch.promote_types(elements.dtype, test_elements.dtype)
    lines, tests = lines_through(elements, result), lines_through(test_elements)
    block = block_of(target, TESTS * PAIR_BYTES)
    tasks = lines.tasks(block)
    launch = spread(
        *(target, isin_kernel, tasks[0], elements, test_elements, result, int(invert)),
        *(*tasks, *lines.shape, *lines.strides[0], *lines.strides[1]),
        *(tests.count, *tests.shape, *tests.strides[0], common, accumulator(common), block, TESTS),
    )
    return Plan(result, (launch,), "any", elements.numel * elements.dtype.itemsize)


@samples(plan_isin, bench=[(2**22,)], eager=torch.isin)
def stop_tokens(tokens: int, stops: int = 3) -> tuple[Any, ...]:
    return torch.randint(20, (tokens,)), torch.randint(20, (stops,))
