"""The experts' first projection, which gathers its tokens and ends in the gated activation."""

from __future__ import annotations

from opreg.blocks import forks
from opreg.blocks.division import divide
from opreg.blocks.ordered import as_stored
from opreg.blocks.sizes import for_any_size, whole_runs
from opreg.core.language import tl
from opreg.operators.matmul.grouped.bands import band_of
from opreg.operators.matmul.tiles import multiply, part_of, read_rows, source_of, steps_of, write


# fmt: off
@for_any_size
def grouped_glu_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, projected: tl.tensor,
    bands: tl.tensor, sources: tl.tensor,
    across: int, groups: int, rows: int, width: int, depth: int,
    top_k: int, multiplier: int, code: int, a_pitch: int, b_stride: int, b_pitch: int,
    A_RUN: tl.constexpr, B_RUN: tl.constexpr, OUT_RUN: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
    STACK: tl.constexpr, FLATTEN: tl.constexpr, TF32: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    """`projected` is twice `width` wide, with the gate's columns first. So is a tile, as one wide
    product is quicker than two narrow ones.
    """
    DTYPE: tl.constexpr = a.dtype.element_ty
    HALF: tl.constexpr = COLUMNS // 2
    PART: tl.constexpr = HALF // PARTS
    if B_RUN < 0:
        matrices = _in_halves(b, groups, width, depth, b_stride, b_pitch, HALF, DEPTH)
    result = source_of(out, 1, rows, width, 0, width, ROWS, PART, OUT_RUN, False)
    if projected is not None:
        second = projected + whole_runs(width, OUT_RUN)
        gates = source_of(projected, 1, rows, width, 0, 2 * width, ROWS, PART, OUT_RUN, False)
        ups = source_of(second, 1, rows, width, 0, 2 * width, ROWS, PART, OUT_RUN, False)
    down, steps = tl.load(bands), steps_of(depth, DEPTH)
    tasks = down * across
    for task in forks.flat_range(tl.program_id(0), tasks, tl.num_programs(0), flatten=FLATTEN):
        group, row, end, column = band_of(bands, task, down, across, HALF, STACK)
        slot = tl.load(sources + row + tl.arange(0, ROWS), row + tl.arange(0, ROWS) < end, -1)
        live = (slot >= 0) & (slot < rows)
        # In runs: a flattened loop forgets what is aligned, unless it multiplies by the run itself.
        runs = divide(slot, top_k, multiplier, code, False, False) * (a_pitch // A_RUN)
        if B_RUN >= 0:
            lanes = tl.arange(0, COLUMNS)
            own = column + (lanes & (HALF - 1))
            matrix = b + group * whole_runs(b_stride, B_RUN)
            weights = matrix + tl.where(lanes < HALF, own, own + width) * whole_runs(b_pitch, B_RUN)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range(steps):
            x = read_rows(a + runs * A_RUN, live, k * DEPTH, depth, 1, DEPTH, A_RUN)
            if B_RUN < 0:
                y = matrices.load([group, 0, column.to(tl.int32), tl.cast(k * DEPTH, tl.int32)])
                y = tl.reshape(y, [COLUMNS, DEPTH])
            else:
                y = read_rows(weights, own < width, k * DEPTH, depth, 1, DEPTH, B_RUN)
            total = multiply(x, tl.trans(y), total, TF32)
        for part in tl.static_range(PARTS):
            gate, up = part_of(total, part, 2 * PARTS), part_of(total, PARTS + part, 2 * PARTS)
            gate, up = as_stored(gate, DTYPE, FIXED), as_stored(up, DTYPE, FIXED)
            first = column + part * PART
            if projected is not None:
                write(gates, gate, 0, row, first, end, width, 0, 2 * width, 1, OUT_RUN)
                write(ups, up, 0, row, first, end, width, 0, 2 * width, 1, OUT_RUN)
            write(result, ACTIVATION(gate) * up, 0, row, first, end, width, 0, width, 1, OUT_RUN)


@forks.with_descriptors
def _in_halves(
    b: tl.tensor, groups: int, width: int, depth: int, stride: int, pitch: int,
    HALF: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:
    return tl.make_tensor_descriptor(
        b, [groups, 2, width, depth], [stride, width * pitch, pitch, 1], [1, 2, HALF, DEPTH]
    )
# fmt: on
