"""`alpha * a @ b + beta * bias` for batches of matrices in any layout, tile by tile.

`b` is rounded to the dtype of `a`.
"""

from __future__ import annotations

from typing import NamedTuple

from opreg.blocks import forks
from opreg.blocks.sizes import for_any_size, whole_runs
from opreg.core.geometry import cdiv
from opreg.core.language import tl
from opreg.core.op import Target
from opreg.core.plan import Config, Launch
from opreg.operators.matmul.operands import Stored, Tiling
from opreg.operators.matmul.tiles import (
    multiply,
    part_of,
    read,
    scaled,
    source_of,
    steps_of,
    tile_of,
    with_bias,
    write,
)


class Product(NamedTuple):
    batches: int
    height: int
    width: int
    depth: int
    a: Stored
    b: Stored
    bias: Stored | None
    out: Stored
    alpha: float
    beta: float
    top: int = 0  # the rows above it are left alone


# fmt: off
@for_any_size
def matmul_kernel(
    a: tl.tensor, b: tl.tensor, bias: tl.tensor, out: tl.tensor, alpha: float, beta: float,
    tasks: int, batches: int, top: int, height: int, width: int, depth: int,
    a_stride: int, a_pitch: int, a_step: int, b_stride: int, b_pitch: int, b_step: int,
    bias_stride: int, bias_pitch: int, bias_step: int,
    out_stride: int, out_pitch: int, out_step: int,
    A_RUN: tl.constexpr, A_FLIPPED: tl.constexpr, B_RUN: tl.constexpr, B_FLIPPED: tl.constexpr,
    BIAS_RUN: tl.constexpr, OUT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
    STACK: tl.constexpr, FLATTEN: tl.constexpr, TF32: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    PART: tl.constexpr = COLUMNS // PARTS
    left = source_of(a, batches, height, depth, a_stride, a_pitch, ROWS, DEPTH, A_RUN, A_FLIPPED)
    right = source_of(
        b, batches, depth, width, b_stride, b_pitch, DEPTH, COLUMNS, B_RUN, B_FLIPPED
    )
    result = source_of(
        out, batches, height, width, out_stride, out_pitch, ROWS, PART, OUT_RUN, False
    )
    top = whole_runs(top, 16)
    down, across = tl.cdiv(height - top, ROWS), tl.cdiv(width, COLUMNS)
    steps = steps_of(depth, DEPTH)
    for task in forks.flat_range(tl.program_id(0), tasks, tl.num_programs(0), flatten=FLATTEN):
        band, piece = tile_of(task % (down * across), down, across, STACK)
        batch, row, column = task // (down * across), top + band * ROWS, piece * COLUMNS
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range(steps):
            x = read(
                left, batch, row, k * DEPTH, height, depth,
                a_stride, a_pitch, a_step, ROWS, DEPTH, A_RUN, A_FLIPPED,
            )
            y = read(
                right, batch, k * DEPTH, column, depth, width,
                b_stride, b_pitch, b_step, DEPTH, COLUMNS, B_RUN, B_FLIPPED,
            )
            total = multiply(x, y.to(x.dtype), total, TF32)
        for part in tl.static_range(PARTS):
            first = column + part * PART
            values = scaled(part_of(total, part, PARTS), alpha, out.dtype.element_ty, FIXED)
            if bias is not None:
                if bias_pitch is None:
                    own = first + tl.arange(0, PART)
                    term = tl.load(bias + (batch * bias_stride + own * bias_step), own < width)
                    term = tl.broadcast_to(term[None, :], [ROWS, PART])
                else:
                    term = read(
                        bias, batch, row, first, height, width,
                        bias_stride, bias_pitch, bias_step, ROWS, PART, BIAS_RUN, False,
                    )
                values = with_bias(values, term, beta)
            write(
                result, values, batch, row, first, height, width,
                out_stride, out_pitch, out_step, OUT_RUN,
            )
# fmt: on


def tiled_launch(target: Target, config: Config, product: Product) -> Launch:
    a, b, bias, out = product.a, product.b, product.bias, product.out
    tiling = Tiling.of(target, config, a, b, bias or out, out)
    out = out.described(tiling.describes("all"))
    arguments = (
        product._asdict()
        | a.described(tiling.describes("inputs")).named("a")
        | b.described(tiling.describes("inputs")).named("b")
        | out.named("out")
        | {"FIXED": target.invariant and (bias is not None or product.alpha != 1)}
        | (bias.named("bias") if bias else dict.fromkeys(out.named("bias")))
    )
    if bias is not None and bias.pitch == 0:
        arguments |= {"bias_pitch": None, "BIAS_RUN": None}
    if tiling.describes("all") and (out.run >= 0 or arguments["bias_pitch"] is not None):
        tiling = tiling.with_a_stage_less()
    tiles = cdiv(product.height - product.top, tiling.rows) * cdiv(product.width, tiling.columns)
    return tiling.launch(matmul_kernel, product.batches * tiles, arguments)
