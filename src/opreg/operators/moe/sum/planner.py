"""Add up each token's expert outputs: (tokens, top-k, hidden) -> (tokens, hidden)."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from opreg.blocks.lanes import dot, elements, units, unravel
from opreg.core.geometry import VECTOR_BYTES, cdiv, dense_like, dividers, is_aligned
from opreg.core.language import jit, tl
from opreg.core.op import FLAG, WARPS, Target, op, powers_of_two
from opreg.core.plan import INT32_LIMIT, OUT, Config, Decline, Launch, Plan, TensorSpec, destination
from opreg.core.values import below, distinct
from opreg.operators.moe.sum import cores as moe_sum_cores
from opreg.operators.moe.sum.function import moe_sum
from opreg.operators.moe.sum.routed import ROUTED, plan_routed

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_UNROLLED = 8


@jit
def moe_sum_kernel(
    x: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    topk: tl.tensor,
    expert_stride: tl.tensor,
    shape: tl.tuple,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    TOPK: tl.constexpr,  # 0: loop `topk` times
    BLOCK: tl.constexpr,
    VEC: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    SUM: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    position = units(tl.program_id(0).to(total.dtype) * BLOCK, BLOCK, VEC)
    mask = position < total
    coordinates = unravel(position, shape)
    row = elements(x, dot(coordinates, x_strides), VEC)
    step = expert_stride * VEC
    if TOPK == 2:
        first = tl.load(row, mask, eviction_policy=EVICT)
        second = tl.load(row + step, mask, eviction_policy=EVICT)
        # From +0, like any sum: two negative zeros must not give a negative zero.
        summed = first.to(SUM) + second.to(SUM) + 0.0
    else:
        summed = tl.zeros(row.shape, SUM)
        for k in tl.static_range(TOPK):
            summed += tl.load(row + k * step, mask, eviction_policy=EVICT).to(SUM)
        if TOPK == 0:
            for k in tl.range(topk, loop_unroll_factor=4):
                summed += tl.load(row + k * step, mask, eviction_policy=EVICT).to(SUM)
    result = elements(out, dot(coordinates, out_strides), VEC)
    tl.store(result, summed.to(out.dtype.element_ty), mask)


def check(input: TensorSpec, out: TensorSpec | None) -> TensorSpec:
    """The tensor to write. The fallback of a call that is declined here names the bad argument."""
    if len(input.shape) != 3 or input.dtype not in DTYPES:
        raise Decline("input is not a 3-D floating-point tensor")
    shape = (input.shape[0], input.shape[2])
    if out is not None and (out.shape != shape or out.dtype != input.dtype):
        raise Decline("output does not match input")
    return destination(dense_like(input, shape), out)


def planner(
    routed_tile: Callable[[Target, TensorSpec, TensorSpec], Config],
) -> Callable[[Callable[[Target, TensorSpec, TensorSpec], Plan]], Callable[..., Plan]]:
    """Make a back end's whole planner from one for sums over all slots, into a checked result.

    Routed sums have one kernel everywhere, and `routed_tile` gives its settings.
    """

    def complete(plan_all: Callable[[Target, TensorSpec, TensorSpec], Plan]) -> Callable[..., Plan]:
        def plan(
            target: Target,
            input: TensorSpec,
            topk_ids: TensorSpec | None = None,
            expert_map: TensorSpec | None = None,
            *,
            out: TensorSpec | None = None,
        ) -> Plan:
            result = check(input, out)
            if topk_ids or expert_map:
                tile = routed_tile(target, input, result)
                return plan_routed(target, input, result, topk_ids, expert_map, tile)
            return Plan(result) if 0 in result.shape else plan_all(target, input, result)

        plan.__module__ = plan_all.__module__  # by which the registry tells whose op it is
        return plan

    return complete


def _routed_tile(target: Target, input: TensorSpec, result: TensorSpec) -> Config:
    if target.device.limits.has_few_cores:
        return moe_sum_cores.routed_tile("BLOCK", target, input, result)
    config = target.config(ROUTED)
    return {"BLOCK": 8 * config["BLOCK"], "ROWS": 256, "num_warps": config["num_warps"]}


def _moe_sum(input: Tensor, *, out: Tensor | None = None, **routing: Tensor) -> Tensor:
    return moe_sum(input, out, **routing)


def _experts(a: SimpleNamespace) -> int:
    return a.input.shape[1] if a.expert_map is None else len(a.expert_map)


@op(
    "moe_sum",
    classes=("top2", "top4", "top8", "any_k", "strided", ROUTED),
    falls_back_on="an output that overlaps the input; fp64 with topk_ids",
    settings={"BLOCK": powers_of_two(16, 2**16), "num_warps": WARPS, "evict_first": FLAG},
    function=_moe_sum,
    invariant=True,
    valid={"topk_ids": distinct(_experts), "expert_map": below(lambda a: len(a.expert_map))},
)
@planner(_routed_tile)
def plan(target: Target, input: TensorSpec, result: TensorSpec) -> Plan:
    if target.device.limits.has_few_cores:
        return moe_sum_cores.plan(target, input, result)
    tokens, topk, hidden = input.shape
    token_stride, expert_stride, hidden_stride = input.strides
    row_stride, column_stride = result.strides

    vec = VECTOR_BYTES // input.dtype.itemsize
    if (
        hidden_stride == column_stride == 1
        and is_aligned(input, vec, hidden, token_stride, expert_stride)
        and is_aligned(result, vec, row_stride)
    ):
        shape_class = (
            "top2" if topk <= 2 else "top4" if topk <= 4 else "top8" if topk <= 8 else "any_k"
        )
    else:
        shape_class, vec = "strided", 1
    dims = [
        (hidden // vec, hidden_stride, column_stride),
        (tokens, token_stride // vec, row_stride // vec),
    ]
    if token_stride == 1 < hidden_stride:
        dims.reverse()  # reads outnumber writes, so lanes follow the input
    sizes, x_strides, out_strides = zip(*dims)

    config = target.config(shape_class)
    total = tokens * hidden // vec
    wide = max(input.span, result.span, *input.strides, *result.strides) >= INT32_LIMIT
    launch = Launch(
        moe_sum_kernel,
        cdiv(total, config["BLOCK"]),
        (0, OUT),
        (input.dtype, input.dtype),
        (total, topk, expert_stride // vec, dividers(sizes, wide), x_strides, out_strides),
        {
            "TOPK": topk if topk <= MAX_UNROLLED else 0,
            "BLOCK": config["BLOCK"],
            "VEC": vec,
            "EVICT": "evict_first" if config["evict_first"] else "",
            "num_warps": config["num_warps"],
        },
        wide,
    )
    return Plan(result, (launch,), shape_class, tokens * hidden * input.dtype.itemsize)
