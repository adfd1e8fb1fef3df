"""moe_sum over only the slots that were routed here. Every vendor's planner uses this kernel."""

from __future__ import annotations

from opreg.blocks.division import widen
from opreg.blocks.references import INDICES
from opreg.blocks.row_tiles import KERNEL_FLOATS, at, cut, down, need_dense, tile, vector_of
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Config, Decline, Plan, TensorSpec
from opreg.operators.moe.maps import MAX_UNROLLED

ROUTED = "routed"


# fmt: off
@jit
def routed_sum_kernel(
    x: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    tokens: tl.tensor, topk: tl.tensor, experts: tl.tensor,
    token_stride: tl.tensor, expert_stride: tl.tensor, x_step: tl.tensor,
    row_stride: tl.tensor, out_step: tl.tensor,
    MAPPED: tl.constexpr, ADJACENT: tl.constexpr, UNROLL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token, column = tile(task, pieces, multiplier, code, ROWS, COLUMNS)
        inside = column < width.to(tl.int32) * VEC
        x_column, out_column = column, column
        if not ADJACENT:
            x_column, out_column = column * x_step, column * out_step
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, topk, UNROLL):
            for step in tl.static_range(UNROLL):
                k = widen(first + step, WIDE)
                expert = tl.load(ids + (token * topk + k), (token < tokens) & (k < topk), -1)
                live = expert >= 0
                if MAPPED:
                    live = tl.load(expert_map + expert, live & (expert < experts), -1) >= 0
                slot = at(x + k * (expert_stride * VEC), token, token_stride, x_column, VEC, WIDE)
                total += tl.load(slot, down(live) & inside, 0.0).to(tl.float32)
        result = at(out, token, row_stride, out_column, VEC, WIDE)
        tl.store(result, total.to(out.dtype.element_ty), down(token < tokens) & inside)
# fmt: on


def plan_routed(
    target: Target,
    input: TensorSpec,
    result: TensorSpec,
    topk_ids: TensorSpec | None,
    expert_map: TensorSpec | None,
    config: Config,
) -> Plan:
    """`config` has the settings of `row_tiles`."""
    if topk_ids is None or topk_ids.shape != input.shape[:2] or input.dtype not in KERNEL_FLOATS:
        raise Decline("topk_ids does not match input, or input is fp64")
    need_dense(topk_ids, 2, INDICES)
    if expert_map is not None:
        need_dense(expert_map, 1, INDICES)
    if 0 in result.shape:
        return Plan(result)
    tokens, topk, _ = input.shape
    tiles = cut(target, ROUTED, config, vector_of(input, result), input, result)
    mapping = (1, topk_ids.dtype) if expert_map is None else (2, expert_map.dtype)
    x_strides = (tiles.stride(input), tiles.stride(input, 1), input.strides[2])
    out_strides = (tiles.stride(result), result.strides[1])
    launch = tiles.launch(
        routed_sum_kernel,
        tiles.tasks(tokens),
        [(0, input.dtype), (1, topk_ids.dtype), mapping, (OUT, input.dtype)],
        (tokens, topk, expert_map.numel if expert_map else 0, *x_strides, *out_strides),
        MAPPED=expert_map is not None,
        ADJACENT=input.strides[2] == result.strides[1] == 1,
        UNROLL=1 if target.device.limits.has_few_cores else max(1, min(topk, MAX_UNROLLED)),
    )
    return Plan(result, (launch,), ROUTED, result.numel * input.dtype.itemsize)
