"""Sort the slots of `ids[tokens, top-k]` by expert, and count them."""

from __future__ import annotations

import triton
import triton.language as tl

from opreg.core.geometry import cdiv, dense_like
from opreg.core.op import WARPS, Target, op, powers_of_two
from opreg.core.plan import OUT, Decline, Plan, TensorSpec
from opreg.core.tasks import task_launch
from opreg.operators.row_tiles import INDICES, need_dense
from opreg.operators.sorting import INT32, Keys, Scratch, count_below, sort


@triton.jit
def tally_keys(
    keys: tl.tensor,
    tally: tl.tensor,
    tasks: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    kinds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        key = task * BLOCK + tl.arange(0, BLOCK)
        upper = count_below(keys, 0, count, key + 1, shift)
        tl.store(tally + key, upper - count_below(keys, 0, count, key, shift), key < kinds)


@op(
    "moe_sort",
    classes=("any",),
    settings={"BLOCK": powers_of_two(32, 4096), "num_warps": WARPS},
    falls_back_on="over 2^26 slots",
)
def plan(
    target: Target, ids: TensorSpec, buckets: int, width: int = 1, checked: bool = False
) -> Plan:
    need_dense(ids, 2, INDICES)
    if buckets < 1 or width < 1:
        raise Decline("there are no buckets")
    count, kinds = ids.numel, buckets + (3 if checked else 1)
    like = ids._replace(dtype=INT32)
    scratch = Scratch(ids.device)
    slots, tally = scratch.add(dense_like(like, ids.shape)), scratch.vector(kinds)
    keys = Keys(0, ids.dtype, count, buckets, width, ids.shape[1] if checked else 0)
    done = sort(target, keys, scratch, OUT, slots)

    config = target.config("any")
    tasks = cdiv(kinds, config["BLOCK"])
    scalars = (tasks, count, (count | 1).bit_length() - 1, kinds)
    counting = task_launch(
        target, tally_keys, tasks, (done.keys, tally), (INT32, INT32), scalars, {**config}, False
    )
    launches = (*done.launches, counting)
    return Plan(dense_like(like, (count,)), launches, "any", 4 * count, None, (*scratch,), 2)
