"""moe_sum for chips with a few large cores, by tiles of tokens and hidden values."""

from __future__ import annotations

from typing import Any

from opreg.blocks.division import widen
from opreg.blocks.forks import load_unpadded
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.limits import STRIDED_ELEMENT_BYTES
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, OUT, Config, Launch, Plan, TensorSpec
from opreg.operators.moe.sum.routed import ROUTED

CLASSES = ("top2", "any_k", "strided", ROUTED)


# Rows up to this long go several to a task; one at a time they would be mostly overhead.
SHORT_ROW = 128


# fmt: off
@jit
def sum_tile(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, topk: tl.tensor,
    token_stride: tl.tensor, expert_stride: tl.tensor, x_step: tl.tensor,
    row_stride: tl.tensor, out_step: tl.tensor,
    TOP2: tl.constexpr, ADJACENT: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:
    # fmt: on
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    mask = (row < rows.to(tl.int32)) & (column < columns.to(tl.int32))
    source, result = x + row * widen(token_stride, WIDE), out + row * widen(row_stride, WIDE)
    if ADJACENT:
        source, result = source + column, result + column
    else:
        source += column * widen(x_step, WIDE)
        result += column * widen(out_step, WIDE)
    if TOP2:
        first = load_unpadded(source, mask).to(tl.float32)
        second = load_unpadded(source + expert_stride, mask).to(tl.float32)
        summed = first + second + 0.0  # from +0, like any sum
    else:
        summed = tl.zeros([ROWS, LANES], tl.float32)
        for k in range(topk):
            summed += load_unpadded(source + k * widen(expert_stride, WIDE), mask).to(tl.float32)
    tl.store(result, summed.to(out.dtype.element_ty), mask)


# fmt: off
@jit
def moe_sum_runs(
    x: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, pieces: tl.tensor, tokens: tl.tensor, hidden: tl.tensor, topk: tl.tensor,
    token_stride: tl.tensor, expert_stride: tl.tensor, x_step: tl.tensor,
    row_stride: tl.tensor, out_step: tl.tensor,
    TOP2: tl.constexpr, ADJACENT: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_SIZE: tl.constexpr, LANES: tl.constexpr,
) -> None:
    """Each core takes one run of consecutive tasks."""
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


def plan(target: Target, input: TensorSpec, result: TensorSpec) -> Plan:
    shape_class = shape_class_of(input, result)
    each = lane_bytes(input, shape_class)
    block = target.device.limits.lanes_within(target.config(shape_class)["BLOCK"], each)
    rows, columns = tile = tile_of(input.shape[2], block)
    constants = {"ROWS": rows, "BLOCK_SIZE": columns, "LANES": columns}
    return plan_tasks(target, input, result, moe_sum_runs, tile, constants, block * each)


def lane_bytes(input: TensorSpec, shape_class: str) -> int:
    """Two rows in and one out, each double-buffered, and the fp32 sum with its addend."""
    return 6 * (STRIDED_ELEMENT_BYTES if shape_class == "strided" else input.dtype.itemsize) + 12


def tile_of(hidden: int, block: int) -> tuple[int, int]:
    """The rows and columns of a tile of at most `block` elements."""
    if hidden <= SHORT_ROW < block:
        return 1 << (block // SHORT_ROW).bit_length() - 1, SHORT_ROW
    return 1, block


def shape_class_of(input: TensorSpec, result: TensorSpec) -> str:
    if input.shape[2] > 1 and (input.strides[2], result.strides[1]) != (1, 1):
        return "strided"
    return "top2" if input.shape[1] == 2 else "any_k"


def routed_tile(setting: str, target: Target, input: TensorSpec, result: TensorSpec) -> Config:
    """One row at a time. A strided element takes as much buffer as eight adjacent ones."""
    block = target.config(ROUTED)[setting]
    lanes = block // 8 if shape_class_of(input, result) == "strided" else block
    return {"BLOCK": 1 << lanes.bit_length() - 1, "ROWS": 1, "num_warps": 1}


def plan_tasks(
    target: Target,
    input: TensorSpec,
    result: TensorSpec,
    kernel: Any,
    task_shape: tuple[int, int],
    constants: dict[str, Any],
    buffer_bytes: int,
) -> Plan:
    """A task is that many tokens by that many hidden values."""
    tokens, topk, hidden = input.shape
    shape_class = shape_class_of(input, result)
    pieces = cdiv(hidden, task_shape[1])
    tasks = cdiv(tokens, task_shape[0]) * pieces
    wide = max(input.span, result.span, *input.strides, *result.strides) >= INT32_LIMIT
    launch = Launch(
        kernel,
        min(tasks, target.device.limits.cores),
        (0, OUT),
        (input.dtype, input.dtype),
        (tasks, pieces, tokens, hidden, topk, *input.strides, *result.strides),
        {"TOP2": topk == 2, "ADJACENT": shape_class != "strided", "WIDE": wide, **constants},
        wide,
        buffer_bytes,
    )
    return Plan(result, (launch,), shape_class, tokens * hidden * input.dtype.itemsize)
