"""Sort the slots of `ids[tokens, top-k]` by expert, and count them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.counting import MAX_BUCKETS, counting_sort
from opreg.blocks.references import (
    INDICES,
    need_tensor,
)
from opreg.blocks.row_tiles import need_dense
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
from opreg.core.op import WARPS, Target, powers_of_two
from opreg.core.plan import OUT, Config, Decline, Launch, Plan, TensorSpec
from opreg.core.tasks import task_launch
from opreg.core.values import distinct
from opreg.operators.moe.maps import (
    choices,
)
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import (
    samples,
)


def _fake(ids: Tensor, buckets: int, width: int, checked: bool) -> tuple[Tensor, ...]:
    need_tensor("moe_sort", "topk_ids", ids, ("tokens", "top_k"), INDICES)
    if buckets < 1 or width < 1 or buckets * width >= 2**31:
        raise ValueError(f"moe_sort: num_experts must be from 1 to 2^31 - 1, not {buckets * width}")
    shapes = ((ids.numel(),), ids.shape, (buckets + (3 if checked else 1),))
    return tuple(ids.new_empty(shape, dtype=INT32) for shape in shapes)


def _reference(
    ids: Tensor, buckets: int, width: int, checked: bool
) -> tuple[Tensor, Tensor, Tensor]:
    kinds = _fake(ids, buckets, width, checked)[2].shape[0]
    valid = (ids >= 0) & (ids < buckets * width)
    keys = torch.where(valid, ids.long() // width, buckets)
    if checked:
        repeats = (ids.unsqueeze(2) == ids.unsqueeze(1)).tril(-1).any(2)
        keys = torch.where(valid & repeats, buckets + 2, keys)
        keys = torch.where(valid | (ids == -1), keys, buckets + 1)
    keys, order = keys.flatten().sort(stable=True)
    rows = torch.where(keys < buckets, torch.arange(len(keys), device=ids.device), -1)
    slots = torch.empty_like(rows).scatter(0, order, rows).view(ids.shape)
    edges = torch.searchsorted(keys, torch.arange(kinds + 1, device=ids.device))
    return order.to(INT32), slots.to(INT32), edges.diff().to(INT32)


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


@custom_op(
    _reference,
    _fake,
    valid={"ids": distinct(lambda a: a.buckets * a.width)},
    matches="bits",
    classes=("few_experts", "any"),
    settings={"BLOCK": powers_of_two(32, 4096), "num_warps": WARPS},
    falls_back_on="over 2^26 slots",
)
def moe_sort(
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


def sort_slots(
    ids: Tensor, buckets: int, width: int = 1, checked: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources and the slots for the key `id // width`, and the count in each bucket.

    One more count follows, of the ids outside the buckets. If `checked` there are three: ids of -1,
    other ids outside, and ids that repeat one of their token's, which are left unrouted too.
    """
    return moe_sort(ids.contiguous(), buckets, width, checked)


def _eager(ids: Tensor, experts: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    keys, order = ids.flatten().sort(stable=True)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    counts = torch.searchsorted(keys, torch.arange(experts + 2, device=ids.device)).diff()
    return order.int(), slots.view(ids.shape).int(), counts.int()


@samples(
    moe_sort,
    tune=[(6, 160), (4, 60), (8, 1000)],
    bench=[(128, 8, 256), (4096, 8, 256), (8192, 8, 128)],
    small=[(4, 8, 128)],
    cost=256,
    eager=_eager,
)
def routings(tokens: int, topk: int = 2, experts: int = 8) -> tuple[Any, ...]:
    return choices(tokens, topk, experts), experts, 1, False
