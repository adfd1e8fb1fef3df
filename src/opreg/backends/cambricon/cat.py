"""cat with one program a core. Inputs that lie end to end in the result are copied as runs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl

from opreg.backends.cambricon.options import SETTINGS, block_within_nram, options_of
from opreg.blocks.division import widen
from opreg.blocks.forks import lanes_for
from opreg.blocks.lanes import convert
from opreg.core.geometry import cdiv
from opreg.core.op import Target, override
from opreg.core.plan import Plan, TensorSpec
from opreg.operators.move.cat import planner as shared
from opreg.operators.move.cat.cores import (
    address_of,
    field,
    is_adjacent,
    lane_bytes,
    plan_groups,
    plan_tiles,
)
from opreg.operators.move.cat.problem import check

PER_CORE_LIMIT = 49_152  # elements in all, under which equal inputs go one to a core


@triton.jit
def cat_runs(
    table: tl.tensor,
    like: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    guide: tl.tensor,
    share: tl.tensor,  # elements for each core
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A record: where the input starts and ends among its group's elements, and starts in out."""
    lane = tl.arange(0, LANES)
    mine = widen(tl.program_id(0), WIDE) * share
    mine_at = table + guide + 2 * tl.program_id(0)
    for input in range(field(mine_at, 0, False), field(mine_at, 1, False)):
        record = table + count + 3 * input
        base = field(record, 0, WIDE)
        low, high = tl.maximum(base, mine), tl.minimum(field(record, 1, WIDE), mine + share)
        for start in range(low - base, high - base, BLOCK_SIZE):
            mask = lane < tl.minimum(high - base - start, BLOCK_SIZE).to(tl.int32)
            value = tl.load(address_of(table, input, like) + start + lane, mask)
            result = out + (field(record, 2, WIDE) + start) + lane
            tl.store(result, convert(value, out), mask)


@override(shared.plan, classes=("per_core", "split", "tiles"), settings=SETTINGS)
def plan(
    target: Target, tensors: Sequence[TensorSpec], dim: int = 0, *, out: TensorSpec | None = None
) -> Plan:
    cat = check(target.device, tensors, dim, out)
    if not cat.inputs:
        return Plan(cat.result)
    cores, each = target.device.limits.cores, lane_bytes(cat)
    per_core = cat.result.numel < PER_CORE_LIMIT and len(set(cat.lengths)) == 1
    are_runs = len(cat.dims) == 1 and is_adjacent(cat)
    shape_class = "tiles" if not are_runs else "per_core" if per_core else "split"
    config = target.config(shape_class)
    block = block_within_nram(target, config, each)
    if not are_runs:
        return plan_tiles(target, cat, shape_class, block, each, options_of(config))

    starts = list(accumulate(cat.lengths, initial=0))

    def lay_out(group: list[int]) -> tuple[list[Sequence[int]], int]:
        bounds = list(accumulate((cat.lengths[input] for input in group), initial=0))
        # Small equal inputs are not worth cutting: a core takes whole ones, one if there is room.
        share = cdiv(len(group), cores) * bounds[1] if per_core else cdiv(bounds[-1], cores)
        return list(zip(bounds, bounds[1:], (starts[input] for input in group))), share

    constants = {"BLOCK_SIZE": block, "LANES": lanes_for(block), **options_of(config)}
    return plan_groups(cat, shape_class, cat_runs, lay_out, constants, block * each)
