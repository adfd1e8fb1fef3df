"""Kernel code that normalises and rotates whole heads, in the arithmetic of the separate ops."""

from __future__ import annotations

from opreg.blocks.normalizing import inverse_rms
from opreg.blocks.ordered import tile_sum
from opreg.core.language import jit, tl


# fmt: off
@jit
def _read(pointers: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    return tl.load(pointers, is_real, 0.0).to(tl.float32)


@jit
def _normed(
    x: tl.tensor, scale: tl.tensor, weight: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    if offset is None:
        return x * scale * weight
    else:
        return (x * scale * (weight + offset)).to(DTYPE).to(tl.float32)


@jit
def turned(
    heads: tl.tensor, is_real: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    table_row: tl.tensor, size: tl.tensor, eps: tl.tensor, offset: tl.tensor, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, FIXED: tl.constexpr,
    LOOPS: tl.constexpr,
) -> tl.tensor:
    """A tile of the `heads`. Each column reads its `own` feature, and the `other` of its pair."""
    DTYPE: tl.constexpr = heads.dtype.element_ty
    heads, is_real, column = heads[:, None], is_real[:, None], tl.arange(0, WIDTH)[None, :]
    is_first, is_paired, is_feature = column < HALF, column < 2 * HALF, column < SIZE
    if not LOOPS:  # so tables and weights are read for each head, and all tiles have one layout
        is_paired, is_feature = is_real & is_paired, is_real & is_feature
    own, other, angle = column, column + tl.where(is_first, HALF, -HALF), column
    if INTERLEAVED:
        angle = tl.where(is_first, column, other)
        own = tl.where(column < 2 * HALF, 2 * angle + tl.where(is_first, 0, 1), column)
        other = own ^ 1
    x, y = _read(heads + own, is_real & is_feature), _read(heads + other, is_real & is_paired)
    if cos is not None:
        cosine = _read(cos + table_row + angle, is_paired)
        sine = _read(sin + table_row + angle, is_paired)
    if weight is not None:
        x_weight, y_weight = _read(weight + own, is_feature), _read(weight + other, is_paired)
        if offset is None:
            squares = tile_sum(tl.where(is_first, x * x + y * y, 0.0), 1, FIXED)
            if 2 * HALF < SIZE:
                rest = _read(heads + 2 * HALF + column, is_real & (column < SIZE - 2 * HALF))
                squares += tile_sum(rest * rest, 1, FIXED)
        else:
            whole = _read(heads + column, is_real & is_feature)
            squares = tile_sum(whole * whole, 1, FIXED)
        scale = inverse_rms(squares, size, eps)
        x = _normed(x, scale, x_weight, offset, DTYPE)
        y = _normed(y, scale, y_weight, offset, DTYPE)
    if cos is not None:
        x = tl.where(column < 2 * HALF, x * cosine + y * sine * tl.where(is_first, -1.0, 1.0), x)
    return tl.where(is_feature, x, 0.0).to(DTYPE)
# fmt: on
