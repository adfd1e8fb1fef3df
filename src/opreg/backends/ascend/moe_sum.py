"""moe_sum in two levels of tiles: a core's task, and what fits its buffer at once."""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl

from opreg.backends.ascend.options import OPTIONS, options_of
from opreg.blocks.division import widen
from opreg.core.op import Target, override, powers_of_two
from opreg.core.plan import Plan, TensorSpec
from opreg.operators.moe.sum import planner as moe_sum
from opreg.operators.moe.sum.cores import (
    CLASSES,
    lane_bytes,
    plan_tasks,
    routed_tile,
    shape_class_of,
    sum_tile,
    tile_of,
)


# fmt: off
@triton.jit
def moe_sum_ascend(
    x: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, pieces: tl.tensor, tokens: tl.tensor, hidden: tl.tensor, topk: tl.tensor,
    token_stride: tl.tensor, expert_stride: tl.tensor, x_step: tl.tensor,
    row_stride: tl.tensor, out_step: tl.tensor,
    TOP2: tl.constexpr, ADJACENT: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_SIZE_SUB: tl.constexpr,
) -> None:
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        token, first = task // pieces * ROWS, task % pieces * BLOCK_SIZE
        end = tl.minimum(first + BLOCK_SIZE, hidden)
        for start in range(first, end, BLOCK_SIZE_SUB):
            sum_tile(
                x + (token * token_stride + start * x_step),
                out + (token * row_stride + start * out_step),
                tl.minimum(tokens - token, ROWS), tl.minimum(end - start, BLOCK_SIZE_SUB), topk,
                token_stride, expert_stride, x_step, row_stride, out_step,
                TOP2, ADJACENT, WIDE, ROWS, BLOCK_SIZE_SUB,
            )
# fmt: on


@override(
    moe_sum.plan,
    classes=CLASSES,
    settings={
        "BLOCK_SIZE": powers_of_two(64, 2**17),
        "BLOCK_SIZE_SUB": powers_of_two(64, 2**15),
        **OPTIONS,
    },
)
@moe_sum.planner(partial(routed_tile, "BLOCK_SIZE_SUB"))
def plan(target: Target, input: TensorSpec, result: TensorSpec) -> Plan:
    shape_class = shape_class_of(input, result)
    config = target.config(shape_class)
    block, sub = config["BLOCK_SIZE"], config["BLOCK_SIZE_SUB"]
    buffer_bytes = sub * lane_bytes(input, shape_class)
    rows, columns = tile_of(input.shape[2], sub)
    constants = {"ROWS": rows, "BLOCK_SIZE": block, "BLOCK_SIZE_SUB": columns}
    constants |= options_of(target, config)
    return plan_tasks(target, input, result, moe_sum_ascend, (rows, block), constants, buffer_bytes)
