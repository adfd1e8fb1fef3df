"""Gather for chips with a few large cores: by rows where one index serves a row, or by elements.

A masked access to scattered addresses may be carried out all the same, and its result dropped.
So these kernels never form a bad address, even under a mask.
"""

from __future__ import annotations

from array import array
from itertools import chain
from math import prod
from typing import Any

from opreg.blocks.division import divide, magic, widen
from opreg.blocks.forks import lanes_for, load_unpadded
from opreg.core.faults import asserting, require
from opreg.core.geometry import WORDS, Dim, cdiv, is_dense
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, TABLE, Launch, Plan, PointerTable, Scalars
from opreg.operators.move.gather.problem import Gather

MAX_OUTER_DIMS = 3  # of the row kernels, which take their geometry as arguments
MIN_ROW = 8


@jit
def _resolve(
    picks: tl.tensor, size: tl.tensor, faults: tl.tensor, WRAP: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """The indices as safe offsets. One that is out of range is an error, and reads 0."""
    if WIDE:
        picks = picks.to(tl.int64)
    if WRAP:
        picks = tl.where(picks < 0, picks + size, picks)
    valid = (picks >= 0) & (picks < size)
    require(valid, faults, "gather: index out of bounds")
    return widen(tl.where(valid, picks, 0), WIDE)


# fmt: off
@jit
def place_of(
    task: tl.tensor,
    n0: tl.tensor, m0: tl.tensor, code0: tl.tensor,
    n1: tl.tensor, m1: tl.tensor, code1: tl.tensor,
    n2: tl.tensor, m2: tl.tensor, code2: tl.tensor,
    WIDE: tl.constexpr, UMULHI: tl.constexpr,
) -> tl.tensor:
    """Which piece of its row a task is, and the row's three coordinates."""
    row = divide(task, n0, m0, code0, WIDE, UMULHI)
    plane = divide(row, n1, m1, code1, WIDE, UMULHI)
    block = divide(plane, n2, m2, code2, WIDE, UMULHI)
    return task - row * n0, row - plane * n1, plane - block * n2, block


@asserting
@jit
def gather_rows(
    x: tl.tensor, index: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, size: tl.tensor, step: tl.tensor,
    n0: tl.tensor, m0: tl.tensor, code0: tl.tensor,
    n1: tl.tensor, m1: tl.tensor, code1: tl.tensor,
    n2: tl.tensor, m2: tl.tensor, code2: tl.tensor,
    x1: tl.tensor, index1: tl.tensor, out1: tl.tensor,
    x2: tl.tensor, index2: tl.tensor, out2: tl.tensor,
    x3: tl.tensor, index3: tl.tensor, out3: tl.tensor,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
    WRAP: tl.constexpr, WIDE: tl.constexpr, UMULHI: tl.constexpr,
    faults: tl.tensor,
) -> None:
    # fmt: on
    lane = tl.arange(0, LANES)
    for task in range(widen(tl.program_id(0), WIDE), tasks, tl.num_programs(0)):
        piece, a, b, c = place_of(task, n0, m0, code0, n1, m1, code1, n2, m2, code2, WIDE, UMULHI)
        pick = tl.load(index + a * index1 + b * index2 + c * index3)
        pick = _resolve(pick, size, faults, WRAP, WIDE)
        start = piece * BLOCK
        mask = lane < tl.minimum(width - start, BLOCK).to(tl.int32)
        value = load_unpadded(x + (a * x1 + b * x2 + c * x3 + pick * step + start) + lane, mask)
        tl.store(out + (a * out1 + b * out2 + c * out3 + start) + lane, value, mask)


@asserting
@jit
def gather_elements(
    x: tl.tensor,
    index: tl.tensor,
    dims: tl.tensor,  # for each: `magic` of its size, then strides in x, index and out
    out: tl.tensor,
    total: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    RANK: tl.constexpr,
    DENSE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    WRAP: tl.constexpr,
    WIDE: tl.constexpr,
    UMULHI: tl.constexpr,
    faults: tl.tensor,
) -> None:
    lane = tl.arange(0, LANES)
    for start in range(widen(tl.program_id(0), WIDE) * BLOCK, total, tl.num_programs(0) * BLOCK):
        count = tl.minimum(total - start, BLOCK).to(tl.int32)
        # Spare lanes repeat the last element.
        rest = widen(tl.minimum(lane, count - 1), WIDE) + start
        x_offset, index_offset, out_offset = rest * 0, rest * 0, rest * 0
        for d in tl.static_range(RANK):
            dim = dims + 6 * d
            coordinate = rest
            if d < RANK - 1:
                length = tl.load(dim)
                rest = divide(rest, length, tl.load(dim + 1), tl.load(dim + 2), WIDE, UMULHI)
                coordinate -= rest * length
            x_offset += coordinate * tl.load(dim + 3)
            index_offset += coordinate * tl.load(dim + 4)
            out_offset += coordinate * tl.load(dim + 5)
        picks = _resolve(tl.load(index + index_offset), size, faults, WRAP, WIDE)
        value = tl.load(x + (x_offset + picks * step))
        if DENSE:
            tl.store(out + start + lane, value, lane < count)
        else:
            tl.store(out + out_offset, value)


def plan(target: Target, gather: Gather, dims: list[Dim], wrap: bool) -> Plan:
    if moves_rows(dims):
        shape_class, planner, each = "expanded", plan_rows, 2 * gather.input.dtype.itemsize
    else:
        shape_class, planner, each = "sparse", plan_elements, element_bytes(dims)
    block = target.device.limits.lanes_within(target.config(shape_class)["BLOCK"], each)
    planned = planner(target, gather, dims, block, {"WRAP": wrap, "UMULHI": False})
    return planned._replace(shape_class=shape_class)


def moves_rows(dims: list[Dim]) -> bool:
    width, inner = dims[0]
    return inner == (1, 0, 1) and width >= MIN_ROW and len(dims) <= 1 + MAX_OUTER_DIMS


def row_scalars(gather: Gather, dims: list[Dim], piece: int) -> Scalars:
    """A row kernel's arguments, for rows along `dims[0]` cut into tasks of `piece` elements."""
    outer = [*dims[1:], *[(1, (0, 0, 0))] * (1 + MAX_OUTER_DIMS - len(dims))]
    sizes = [cdiv(dims[0][0], piece), *[size for size, _ in outer]]
    return (
        *(prod(sizes), dims[0][0], gather.size, gather.step),
        *chain(*map(magic, sizes[:-1])),
        *chain(*[strides for _, strides in outer]),
    )


def plan_rows(
    target: Target, gather: Gather, dims: list[Dim], block: int, constants: dict[str, Any]
) -> Plan:
    itemsize = gather.input.dtype.itemsize
    scalars = row_scalars(gather, dims, block)
    launch = Launch(
        gather_rows,
        min(scalars[0], target.device.limits.cores),
        (0, 1, OUT),
        (WORDS[itemsize], gather.index.dtype, WORDS[itemsize]),
        scalars,
        {"BLOCK": block, "LANES": lanes_for(block), "WIDE": gather.wide, **constants},
        gather.wide,
        buffer_bytes=2 * block * itemsize,
    )
    return Plan(gather.result, (launch,), "rows", gather.index.numel * itemsize)


def element_bytes(dims: list[Dim]) -> int:
    """Buffer for each lane of `gather_elements`: offsets, and each division's 64-bit steps."""
    return 96 + 24 * len(dims)


def plan_elements(
    target: Target, gather: Gather, dims: list[Dim], block: int, constants: dict[str, Any]
) -> Plan:
    total, itemsize, wide = gather.index.numel, gather.input.dtype.itemsize, gather.wide
    sizes, strides = zip(*dims)
    words = array("q" if wide else "i", chain(*[(*magic(size), *each) for size, each in dims]))
    launch = Launch(
        gather_elements,
        min(cdiv(total, block), target.device.limits.cores),
        (0, 1, TABLE, OUT),
        (WORDS[itemsize], gather.index.dtype, WORDS[words.itemsize], WORDS[itemsize]),
        (total, gather.size, gather.step),
        {
            "RANK": len(dims),
            "DENSE": is_dense(sizes, [each[2] for each in strides]),
            "BLOCK": block,
            "LANES": lanes_for(block),
            "WIDE": wide,
            **constants,
        },
        wide,
        buffer_bytes=block * element_bytes(dims),
    )
    table = PointerTable((), words.tobytes())
    return Plan(gather.result, (launch,), "elements", total * itemsize, table)
