"""The kernels of the plain grouped products."""

from __future__ import annotations

from opreg.blocks import forks
from opreg.blocks.sizes import for_any_size
from opreg.core.language import tl
from opreg.operators.matmul.grouped.bands import band_of, span_of
from opreg.operators.matmul.tiles import (
    multiply,
    part_of,
    read,
    source_of,
    steps_of,
    tile_of,
    write,
)


# fmt: off
@for_any_size
def grouped_mm_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, bands: tl.tensor,
    across: int, groups: int, rows: int, width: int, depth: int,
    a_pitch: int, a_step: int, b_stride: int, b_pitch: int, b_step: int, out_pitch: int,
    A_RUN: tl.constexpr, B_RUN: tl.constexpr, B_FLIPPED: tl.constexpr, OUT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
    STACK: tl.constexpr, FLATTEN: tl.constexpr, TF32: tl.constexpr,
) -> None:
    PART: tl.constexpr = COLUMNS // PARTS
    left = source_of(a, 1, rows, depth, 0, a_pitch, ROWS, DEPTH, A_RUN, False)
    right = source_of(b, groups, depth, width, b_stride, b_pitch, DEPTH, COLUMNS, B_RUN, B_FLIPPED)
    result = source_of(out, 1, rows, width, 0, out_pitch, ROWS, PART, OUT_RUN, False)
    down, steps = tl.load(bands), steps_of(depth, DEPTH)
    tasks = down * across
    for task in forks.flat_range(tl.program_id(0), tasks, tl.num_programs(0), flatten=FLATTEN):
        group, row, end, column = band_of(bands, task, down, across, COLUMNS, STACK)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range(steps):
            x = read(
                left, 0, row, k * DEPTH, end, depth, 0, a_pitch, a_step, ROWS, DEPTH, A_RUN, False
            )
            y = read(
                right, group, k * DEPTH, column, depth, width,
                b_stride, b_pitch, b_step, DEPTH, COLUMNS, B_RUN, B_FLIPPED,
            )
            total = multiply(x, y, total, TF32)
        for part in tl.static_range(PARTS):
            values, first = part_of(total, part, PARTS), column + part * PART
            write(result, values, 0, row, first, end, width, 0, out_pitch, 1, OUT_RUN)


@for_any_size
def grouped_outer_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, ends: tl.tensor,
    tasks: int, groups: int, rows: int, height: int, width: int,
    a_pitch: int, a_step: int, b_pitch: int, b_step: int, out_stride: int, out_pitch: int,
    A_RUN: tl.constexpr, B_RUN: tl.constexpr, OUT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
    STACK: tl.constexpr, FLATTEN: tl.constexpr, TF32: tl.constexpr,
) -> None:
    """For each group, the sum over its rows of the outer product of `a`'s and `b`'s."""
    PART: tl.constexpr = COLUMNS // PARTS
    left = source_of(a, 1, rows, height, 0, a_pitch, DEPTH, ROWS, A_RUN, False)
    right = source_of(b, 1, rows, width, 0, b_pitch, DEPTH, COLUMNS, B_RUN, False)
    result = source_of(
        out, groups, height, width, out_stride, out_pitch, ROWS, PART, OUT_RUN, False
    )
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    for task in forks.flat_range(tl.program_id(0), tasks, tl.num_programs(0), flatten=FLATTEN):
        band, piece = tile_of(task % (down * across), down, across, STACK)
        group, row, column = task // (down * across), band * ROWS, piece * COLUMNS
        start, end = span_of(ends, group, group < groups, rows)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range(steps_of(end - start, DEPTH)):
            top = start + k * DEPTH
            x = read(left, 0, top, row, end, height, 0, a_pitch, a_step, DEPTH, ROWS, A_RUN, False)
            y = read(
                right, 0, top, column, end, width, 0, b_pitch, b_step, DEPTH, COLUMNS, B_RUN, False
            )
            total = multiply(tl.trans(x), y, total, TF32)
        for part in tl.static_range(PARTS):
            write(
                result, part_of(total, part, PARTS), group, row, column + part * PART,
                height, width, out_stride, out_pitch, 1, OUT_RUN,
            )
# fmt: on
