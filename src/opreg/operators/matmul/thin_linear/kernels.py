"""Each step rounds where the separate op for it does."""

from __future__ import annotations

from opreg.blocks.normalizing import inverse_rms
from opreg.blocks.ordered import as_stored, tile_sum
from opreg.blocks.prefetch import prefetch
from opreg.blocks.sizes import for_any_size, whole_runs
from opreg.blocks.thin import RUN, fetch_and_wait, gated, in_halves, normed, products
from opreg.core.chain import signal, wait
from opreg.core.language import jit, tl
from opreg.operators.matmul.tiles import scaled


# fmt: off
@for_any_size
def thin_linear_kernel(
    x: tl.tensor, norm: tl.tensor, kept: tl.tensor, residual: tl.tensor, out: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    width0: int, width1: int, width2: int, bias0: tl.tensor, bias1: tl.tensor, bias2: tl.tensor,
    down0: tl.tensor, down1: tl.tensor, down2: tl.tensor,
    rank0: int, rank1: int, rank2: int, low_bands: int, low_from: int,
    eps: int, offset: float, height: int, depth: int, x_pitch: int, out_pitch: int,
    ahead: int, lead: int,
    DTYPE: tl.constexpr, ACTIVATION: tl.constexpr, LENGTH: tl.constexpr, LOW_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
    WARPS: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    """The first `low_bands` programs multiply by LoRA's `down`s, for the columns from `low_from`.

    Those sums are as long as the weights', and too few to fill the chip in a launch of their own.
    """
    band = tl.program_id(0)
    if down0 is not None:
        if band < low_bands:
            _multiply(
                band, x, norm, kept, None, out + low_from, down0, down1, down2, rank0, rank1, rank2,
                None, None, None, eps, offset, height, depth, x_pitch, out_pitch, ahead, lead,
                DTYPE, None, LENGTH, ROWS, LOW_COLUMNS, DEPTH, SPLIT, WARPS, FIXED,
            )
            return
        band -= tl.cast(low_bands, tl.int32)
    _multiply(
        band, x, norm, kept, residual, out, weight0, weight1, weight2, width0, width1, width2,
        bias0, bias1, bias2, eps, offset, height, depth, x_pitch, out_pitch, ahead, lead,
        DTYPE, ACTIVATION, LENGTH, ROWS, COLUMNS, DEPTH, SPLIT, WARPS, FIXED,
    )


@jit
def _multiply(
    band: tl.tensor,
    x: tl.tensor, norm: tl.tensor, kept: tl.tensor, residual: tl.tensor, out: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    width0: int, width1: int, width2: int, bias0: tl.tensor, bias1: tl.tensor, bias2: tl.tensor,
    eps: int, offset: float, height: int, depth: int, x_pitch: int, out_pitch: int,
    ahead: int, lead: int,
    DTYPE: tl.constexpr, ACTIVATION: tl.constexpr, LENGTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
    WARPS: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    """With a `norm` there is one row, whose scale each program works out for itself."""
    row, depth = tl.arange(0, ROWS), whole_runs(depth, RUN)
    if ACTIVATION is not None:
        column, is_up = in_halves(band, COLUMNS)
        which, width = is_up.to(tl.int32), width0
        place = band * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        written = place < width
    else:
        which, left, band = _weight_of(band, width0, width1, width2, COLUMNS)
        column, width = band * COLUMNS + tl.arange(0, COLUMNS), _pick(which, width0, width1, width2)
        place, written = left + column, column < width
    column = tl.minimum(column, width - 1)
    weights = _pick(which, weight0, weight1, weight2) + column * depth
    if ahead is not None and norm is not None:
        prefetch(norm, tl.program_id(0), depth, depth)
    fetch_and_wait(weights, ahead, WARPS)

    # What the ending needs is asked for now, so that nothing waits for it then.
    place, written = row[None, :] * out_pitch + place[:, None], written[:, None] & (row < height)
    if residual is not None:
        before = tl.load(residual + place, written)
    if bias0 is not None:
        bias = tl.load(_pick(which, bias0, bias1, bias2) + column)
    size = None
    if norm is not None:
        writes = tl.program_id(0) == 0
        size = _normalize(x, norm, None, kept, writes, eps, offset, depth, DTYPE, LENGTH, FIXED)

    x += row * whole_runs(x_pitch, RUN)
    result = products(
        x, row < height, weights, None, depth, lead, DTYPE, DEPTH, SPLIT, norm, size, offset
    )
    if bias0 is not None:
        result = as_stored(result, DTYPE, FIXED) + as_stored(bias, DTYPE, True)[:, None]
    result = as_stored(result, DTYPE, True)
    if ACTIVATION is not None:
        result = as_stored(gated(result, ACTIVATION), DTYPE, True)
    if residual is not None:
        result += before.to(tl.float32)
    tl.store(out + place, result.to(out.dtype.element_ty), written)


@for_any_size
def thin_lora_kernel(
    joined: tl.tensor, residual: tl.tensor, out: tl.tensor,
    up0: tl.tensor, up1: tl.tensor, up2: tl.tensor, width0: int, width1: int, width2: int,
    from0: int, from1: int, from2: int, rank: int, scale: float,
    height: int, joined_pitch: int, out_pitch: int,
    ACTIVATION: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FIXED: tl.constexpr, EARLY: tl.constexpr,
) -> None:
    """Adds LoRA's terms to the products in `joined`, and takes the steps that follow them.

    What a weight's `down` made of the rows begins at column `from`, which is negative for none.
    """
    which, left, band = _weight_of(tl.program_id(0), width0, width1, width2, COLUMNS)
    up, first = _pick(which, up0, up1, up2), _pick(which, from0, from1, from2)
    width = _pick(which, width0, width1, width2)
    if EARLY:
        if first >= 0:
            prefetch(up, band, COLUMNS * rank, width * rank)
        if ACTIVATION is not None:
            prefetch(up1, band, COLUMNS * rank, width * rank)
        wait()
        signal()

    row, column = tl.arange(0, ROWS)[None, :], band * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    place, wanted, live = row * out_pitch + left + column, column < width, row < height
    joined += row * joined_pitch
    if residual is not None:
        before = tl.load(residual + place, wanted & live)
    result = _adapted(joined, live, left, column, wanted, up, first, rank, scale, RANK, FIXED)
    if ACTIVATION is not None:
        other = _adapted(joined, live, width, column, wanted, up1, from1, rank, scale, RANK, FIXED)
        result = as_stored(ACTIVATION(result) * other, joined.dtype.element_ty, True)
    if residual is not None:
        result += before.to(tl.float32)
    tl.store(out + place, result.to(out.dtype.element_ty), wanted & live)


@jit
def _adapted(
    rows: tl.tensor, live: tl.tensor, left: int, column: tl.tensor, wanted: tl.tensor,
    up: tl.tensor, first: int, rank: int, scale: float, RANK: tl.constexpr, FIXED: tl.constexpr,
) -> tl.tensor:
    DTYPE: tl.constexpr = rows.dtype.element_ty
    lanes = tl.arange(0, RANK)
    is_used = (lanes < rank) & (first >= 0)
    base = tl.load(rows + left + column, wanted & live)
    low = tl.load(rows + first + lanes[:, None], is_used[:, None] & live, 0.0)
    factor = tl.load(up + column * rank + lanes[None, :], wanted & is_used[None, :], 0.0)
    term = scaled(tl.dot(factor.to(DTYPE), low), scale, DTYPE, FIXED)
    return as_stored(base.to(tl.float32) + term, DTYPE, True)


@jit
def _weight_of(
    band: tl.tensor, width0: int, width1: int, width2: int, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A band's weight, where that weight's columns begin in the result, and its place in them."""
    which, left = band * 0, width0 * 0
    if width1 is not None:
        bands = tl.cdiv(width0, COLUMNS).to(tl.int32)
        if band >= bands:
            which, left, band = which + 1, width0, band - bands
    if width2 is not None:
        bands = tl.cdiv(width1, COLUMNS).to(tl.int32)
        if (which == 1) & (band >= bands):
            which, left, band = which + 1, left + width1, band - bands
    return which, left, band


@jit
def _pick(which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    if second is not None:
        first = tl.where(which == 0, first, second)
    if third is not None:
        first = tl.where(which == 2, third, first)
    return first


@for_any_size
def thin_norm_kernel(
    x: tl.tensor, norm: tl.tensor, residual: tl.tensor, out: tl.tensor, eps: int, offset: float,
    depth: int, x_pitch: int, DTYPE: tl.constexpr, LENGTH: tl.constexpr, FIXED: tl.constexpr,
    EARLY: tl.constexpr, LAST: tl.constexpr,
) -> None:
    """A norm that is a launch of its own: of several rows, or of a result."""
    row, depth = tl.program_id(0), whole_runs(depth, RUN)
    if EARLY:
        if not LAST:  # the next kernel is then this plan's, which waits in its turn
            signal()
        prefetch(norm, row, depth, depth)
        wait()
        if LAST:
            signal()
    if residual is not None:
        residual += row * depth
    x, out = x + row * whole_runs(x_pitch, RUN), out + row * depth
    _normalize(x, norm, residual, out, row >= 0, eps, offset, depth, DTYPE, LENGTH, FIXED)


@jit
def _normalize(
    x: tl.tensor, norm: tl.tensor, residual: tl.tensor, out: tl.tensor, writes: tl.tensor,
    eps: int, offset: float, depth: int,
    DTYPE: tl.constexpr, LENGTH: tl.constexpr, FIXED: tl.constexpr,
) -> tl.tensor:
    """Returns the row's scale."""
    lanes = tl.arange(0, LENGTH)[None, :]
    values = tl.load(x + lanes, lanes < depth, 0.0).to(tl.float32)
    weight = tl.load(norm + lanes, (lanes < depth) & writes)
    if residual is not None:
        before = tl.load(residual + lanes, lanes < depth)
    size = inverse_rms(tl.sum(tile_sum(values * values, 1, FIXED)), depth, eps)
    if writes:
        result = normed(values, size, weight, offset)
        if residual is not None:
            result = as_stored(result, DTYPE, True) + before.to(tl.float32)
        tl.store(out + lanes, result.to(out.dtype.element_ty), lanes < depth)
    return size
# fmt: on
