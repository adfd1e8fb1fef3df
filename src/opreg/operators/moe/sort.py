"""Sort the slots of `ids[tokens, top-k]` by expert, and count them."""

from __future__ import annotations

from opreg.blocks.counting import MAX_BUCKETS, counting_sort
from opreg.blocks.row_tiles import INDICES, need_dense
from opreg.blocks.scratch import Scratch
from opreg.blocks.sorting import (
    INT32,
    MAX_KEYS,
    Keys,
    count_below,
    sort,
    sort_and_tally,
)
from opreg.core.chain import chained
from opreg.core.geometry import cdiv, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import WARPS, Target, op, powers_of_two
from opreg.core.plan import OUT, Config, Decline, Launch, Plan, TensorSpec
from opreg.core.tasks import task_launch
from opreg.core.values import distinct


@jit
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
    valid={"ids": distinct(lambda a: a.buckets * a.width)},
    matches="bits",
    classes=("few_experts", "any"),
    settings={"BLOCK": powers_of_two(32, 4096), "num_warps": WARPS},
    falls_back_on="over 2^26 slots",
)
def plan(
    target: Target, ids: TensorSpec, buckets: int, width: int = 1, checked: bool = False
) -> Plan:
    need_dense(ids, 2, INDICES)
    if buckets < 1 or width < 1:
        raise Decline("there are no buckets")
    keys = Keys(0, ids.dtype, ids.numel, buckets, width, (ids.shape[1] or 1) if checked else 0)
    like, scratch = ids._replace(dtype=INT32), Scratch(ids.device)
    slots, tally = scratch.add(dense_like(like, ids.shape)), scratch.vector(keys.kinds)
    is_plain = width == 1 and not checked and keys.length <= MAX_KEYS
    shape_class = "few_experts" if is_plain and buckets <= MAX_BUCKETS else "any"
    config = target.config(shape_class)
    # Counting needs histograms and gathers, which are beyond the forks' subset of Triton.
    if shape_class == "few_experts" and not target.device.limits.has_few_cores:
        launches = counting_sort(target, config, keys, scratch, (OUT, slots, tally))
    elif at_once := sort_and_tally(target, keys, OUT, slots, tally):
        launches = (at_once,)
    else:
        done = sort(target, keys, scratch, OUT, slots)
        launches = (*done.launches, _tallying(target, config, keys, done.keys, tally))
    result = dense_like(like, (keys.length,))
    return Plan(
        result, chained(target, launches), shape_class, 4 * keys.length, None, (*scratch,), 2
    )


def _tallying(target: Target, config: Config, of: Keys, keys: int, tally: int) -> Launch:
    tasks = cdiv(of.kinds, config["BLOCK"])
    scalars = (tasks, of.length, (of.length | 1).bit_length() - 1, of.kinds)
    return task_launch(
        target, tally_keys, tasks, (keys, tally), (INT32,) * 2, scalars, {**config}, False
    )
