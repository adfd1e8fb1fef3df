"""gather by rows and by lines, which stay vector code, or else by elements, which does not."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from opreg.backends.ascend.options import OPTIONS, SIMT_OPTIONS, options_of
from opreg.blocks.division import widen
from opreg.blocks.forks import load_unpadded
from opreg.core.faults import asserting, require
from opreg.core.geometry import Dim, merge_dims
from opreg.core.op import Target, override, powers_of_two
from opreg.core.plan import OUT, Launch, Plan, TensorSpec
from opreg.operators.move.gather import cores
from opreg.operators.move.gather import planner as shared
from opreg.operators.move.gather.cores import place_of
from opreg.operators.move.gather.problem import Gather, check

# `tl.gather` refuses wider integers, but only moves the bits of a float.
LINE_WORDS = {1: torch.int8, 2: torch.float16, 4: torch.float32}
LINE_BYTES = (2048, 8192, 32768)  # a line is padded to one of these, as each is a compile
PICKS_PER_TASK = 2**16


# fmt: off
@asserting
@triton.jit
def gather_lines(
    x: tl.tensor, index: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, size: tl.tensor, step: tl.tensor,
    n0: tl.tensor, m0: tl.tensor, code0: tl.tensor,
    n1: tl.tensor, m1: tl.tensor, code1: tl.tensor,
    n2: tl.tensor, m2: tl.tensor, code2: tl.tensor,
    x1: tl.tensor, index1: tl.tensor, out1: tl.tensor,
    x2: tl.tensor, index2: tl.tensor, out2: tl.tensor,
    x3: tl.tensor, index3: tl.tensor, out3: tl.tensor,
    DEPTH: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    WRAP: tl.constexpr, WIDE: tl.constexpr, UMULHI: tl.constexpr,
    faults: tl.tensor,
) -> None:
    # fmt: on
    """Along the innermost dim: load a line into the buffer, and pick from it there."""
    depth, lane = tl.arange(0, DEPTH), tl.arange(0, BLOCK)
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        piece, a, b, c = place_of(task, n0, m0, code0, n1, m1, code1, n2, m2, code2, WIDE, UMULHI)
        line = load_unpadded(x + (a * x1 + b * x2 + c * x3) + depth, depth < size.to(tl.int32))
        end = tl.minimum(piece * PICKS + PICKS, width)
        for start in range(piece * PICKS, end, BLOCK):
            mask = lane < tl.minimum(end - start, BLOCK).to(tl.int32)
            source = index + (a * index1 + b * index2 + c * index3 + start) + lane
            # An int64 compare would be a scalar loop. fp32 holds any index in range exactly,
            # and rounds none into range.
            picks = tl.load(source, mask, 0).to(tl.float32)
            if WRAP:
                picks = tl.where(picks < 0, picks + size.to(tl.float32), picks)
            valid = (picks >= 0) & (picks < size.to(tl.float32))
            require(valid, faults, "gather: index out of bounds")
            value = tl.gather(line, tl.where(valid, picks, 0.0).to(tl.int32), 0)
            tl.store(out + (a * out1 + b * out2 + c * out3 + start) + lane, value, mask)


@override(
    shared.plan,
    classes=("rows", "lines", "elements"),
    settings={"BLOCK_SIZE": powers_of_two(64, 2**15), **OPTIONS, **SIMT_OPTIONS},
)
def plan(
    target: Target,
    input: TensorSpec,
    dim: int,
    index: TensorSpec,
    *,
    sparse_grad: bool = False,
    out: TensorSpec | None = None,
    negative_indices: bool = False,
) -> Plan:
    gather = check(input, dim, index, out)
    if index.numel == 0:
        return Plan(gather.result)
    dims = gather.merged_dims()
    lines = None if cores.moves_rows(dims) else _as_lines(gather)
    shape_class = "lines" if lines else "rows" if cores.moves_rows(dims) else "elements"
    config = target.config(shape_class)
    # Its `tl.umulhi` compiles to a signed multiply, which is wrong for half of all multipliers.
    constants = {"WRAP": negative_indices, "UMULHI": False, **options_of(target, config)}
    if lines:
        return _plan_lines(target, gather, lines, config["BLOCK_SIZE"], constants)
    planner = cores.plan_rows if shape_class == "rows" else cores.plan_elements
    return planner(target, gather, dims, config["BLOCK_SIZE"], constants)


def _as_lines(gather: Gather) -> list[Dim] | None:
    """The gathered dim and then the others, if lines along it are adjacent and fit the buffer."""
    picks, itemsize = gather.dims[gather.axis], gather.input.dtype.itemsize
    others = merge_dims(dim for d, dim in enumerate(gather.dims) if d != gather.axis)
    fits = itemsize in LINE_WORDS and gather.size * max(2, itemsize) <= LINE_BYTES[-1]
    is_adjacent = gather.step == 1 and picks[1][1:] == (1, 1) and picks[0] >= cores.MIN_ROW
    is_shallow = len(others) <= cores.MAX_OUTER_DIMS
    return [picks, *others] if fits and is_adjacent and is_shallow else None


def _plan_lines(
    target: Target, gather: Gather, dims: list[Dim], block: int, constants: dict[str, Any]
) -> Plan:
    itemsize = gather.input.dtype.itemsize
    held = max(2, itemsize)  # the compiler widens bytes to gather them
    line_bytes = next(size for size in LINE_BYTES if gather.size * held <= size)
    scalars = cores.row_scalars(gather, dims, PICKS_PER_TASK)
    shape = {"DEPTH": line_bytes // held, "PICKS": PICKS_PER_TASK, "BLOCK": block}
    launch = Launch(
        gather_lines,
        min(scalars[0], target.device.limits.cores),
        (0, 1, OUT),
        (LINE_WORDS[itemsize], gather.index.dtype, LINE_WORDS[itemsize]),
        scalars,
        {**shape, "WIDE": gather.wide, **constants},
        gather.wide,
        buffer_bytes=3 * line_bytes + 48 * block,
    )
    return Plan(gather.result, (launch,), "lines", gather.index.numel * itemsize)
