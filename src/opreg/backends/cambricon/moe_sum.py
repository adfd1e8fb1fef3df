"""moe_sum, with each core taking one run of consecutive tasks."""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl

from opreg.backends.cambricon.options import SETTINGS, block_within_nram, options_of
from opreg.core.division import widen
from opreg.core.forks import lanes_for
from opreg.core.op import Target, override
from opreg.core.plan import Plan, TensorSpec
from opreg.operators import moe_sum
from opreg.widecore.moe_sum import (
    CLASSES,
    plan_tasks,
    routed_tile,
    shape_class_of,
    sum_tile,
    tile_of,
)


# fmt: off
@triton.jit
def moe_sum_cambricon(
    x: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, pieces: tl.tensor, tokens: tl.tensor, hidden: tl.tensor, topk: tl.tensor,
    token_stride: tl.tensor, expert_stride: tl.tensor, x_step: tl.tensor,
    row_stride: tl.tensor, out_step: tl.tensor,
    TOP2: tl.constexpr, ADJACENT: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_SIZE: tl.constexpr, LANES: tl.constexpr,
) -> None:
    share = (tasks + tl.num_programs(0) - 1) // tl.num_programs(0)
    mine = widen(tl.program_id(0), WIDE) * share
    for task in range(mine, tl.minimum(mine + share, tasks)):
        token, start = task // pieces * ROWS, task % pieces * BLOCK_SIZE
        sum_tile(
            x + (token * token_stride + start * x_step),
            out + (token * row_stride + start * out_step),
            tl.minimum(tokens - token, ROWS), tl.minimum(hidden - start, BLOCK_SIZE), topk,
            token_stride, expert_stride, x_step, row_stride, out_step,
            TOP2, ADJACENT, WIDE, ROWS, LANES,
        )
# fmt: on


@override(moe_sum.plan, classes=CLASSES, settings=SETTINGS)
@moe_sum.planner(partial(routed_tile, "BLOCK_SIZE"))
def plan(target: Target, input: TensorSpec, result: TensorSpec) -> Plan:
    config = target.config(shape_class_of(input, result))
    each = 3 * input.dtype.itemsize + 12  # two rows in, one out, and their fp32 forms
    block = block_within_nram(target, config, each)
    rows, columns = tile = tile_of(input.shape[2], block)
    constants = {"ROWS": rows, "BLOCK_SIZE": columns, "LANES": lanes_for(columns)}
    constants |= options_of(config)
    return plan_tasks(target, input, result, moe_sum_cambricon, tile, constants, block * each)
