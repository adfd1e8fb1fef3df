"""moe_sum in blocks that fit NRAM."""

from __future__ import annotations

from functools import partial

from opreg.backends.cambricon.options import SETTINGS, block_within_nram, options_of
from opreg.blocks.forks import lanes_for
from opreg.core.op import Target, override
from opreg.core.plan import Plan, TensorSpec
from opreg.operators.moe.sum import planner as moe_sum
from opreg.operators.moe.sum.cores import (
    CLASSES,
    moe_sum_runs,
    plan_tasks,
    routed_tile,
    shape_class_of,
    tile_of,
)


@override(moe_sum.plan, classes=CLASSES, settings=SETTINGS)
@moe_sum.planner(partial(routed_tile, "BLOCK_SIZE"))
def plan(target: Target, input: TensorSpec, result: TensorSpec) -> Plan:
    config = target.config(shape_class_of(input, result))
    each = 3 * input.dtype.itemsize + 12  # two rows in, one out, and their fp32 forms
    block = block_within_nram(target, config, each)
    rows, columns = tile = tile_of(input.shape[2], block)
    constants = {"ROWS": rows, "BLOCK_SIZE": columns, "LANES": lanes_for(columns)}
    constants |= options_of(config)
    return plan_tasks(target, input, result, moe_sum_runs, tile, constants, block * each)
