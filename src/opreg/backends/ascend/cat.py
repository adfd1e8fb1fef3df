"""cat by tiles. The compiler keeps all three classes as vector code."""

from __future__ import annotations

from collections.abc import Sequence

from opreg.backends.ascend.options import OPTIONS, options_of
from opreg.core.limits import STRIDED_ELEMENT_BYTES
from opreg.core.op import Target, override, powers_of_two
from opreg.core.plan import Plan, TensorSpec
from opreg.operators.move.cat import planner as shared
from opreg.operators.move.cat.cores import is_adjacent, lane_bytes, plan_tiles
from opreg.operators.move.cat.problem import check


@override(
    shared.plan,
    classes=("adjacent", "converted", "strided"),
    settings={"BUFFER_BYTES": powers_of_two(2**13, 2**19), **OPTIONS},
)
def plan(
    target: Target, tensors: Sequence[TensorSpec], dim: int = 0, *, out: TensorSpec | None = None
) -> Plan:
    cat = check(target.device, tensors, dim, out)
    if not cat.inputs:
        return Plan(cat.result)
    shape_class, each = "converted" if cat.converts else "adjacent", lane_bytes(cat)
    if not is_adjacent(cat):
        shape_class, each = "strided", each + 4 * STRIDED_ELEMENT_BYTES
    config = target.config(shape_class)
    block = 1 << (config["BUFFER_BYTES"] // each).bit_length() - 1
    return plan_tiles(target, cat, shape_class, block, each, options_of(target, config))
