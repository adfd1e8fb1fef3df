"""The gather kernels. A bad index never reaches an address, and fails an assertion."""

from __future__ import annotations

from opreg.blocks.lanes import dot, elements, locate, units, unravel
from opreg.core.faults import asserting, require
from opreg.core.language import jit, tl


@jit
def _resolve(picks: tl.tensor, size: tl.tensor, WRAP: tl.constexpr) -> tl.tuple:
    """The indices in the kernel's offset type, and which of them are in range."""
    picks = picks.to(tl.int64)
    if WRAP:
        picks = tl.where(picks < 0, picks + size, picks)
    return picks.to(size.dtype), picks.to(tl.uint64) < size.to(tl.uint64)


@asserting
@jit
def gather_flat(
    x: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    shape: tl.tuple,
    x_strides: tl.tuple,
    index_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK: tl.constexpr,
    VEC: tl.constexpr,
    DENSE_INDEX: tl.constexpr,
    DENSE_OUT: tl.constexpr,
    WRAP: tl.constexpr,
    faults: tl.tensor,
) -> None:
    """Any layout: each lane fetches one unit of the result."""
    EVICT: tl.constexpr = "evict_first" if DENSE_INDEX and VEC == 1 else ""
    start = tl.program_id(0).to(total.dtype) * BLOCK
    # A ragged mask rules out vector accesses, so full blocks get a copy of the code without it.
    for RAGGED in tl.static_range(2):
        if (start + BLOCK > total) == RAGGED:
            position = units(start, BLOCK, VEC)
            mask = (position < total) | (RAGGED == 0)
            coordinates = unravel(position, shape)
            source = locate(index, position, coordinates, index_strides, 1, DENSE_INDEX)
            picks, valid = _resolve(tl.load(source, mask, 0, eviction_policy=EVICT), size, WRAP)
            offset = dot(coordinates, x_strides) + picks * step
            value = tl.load(elements(x, offset, VEC), mask & valid)
            tl.store(locate(out, position, coordinates, out_strides, VEC, DENSE_OUT), value, mask)
            require(valid, faults, "gather: index out of bounds")


@jit
def _tile(
    corner: tl.tensor,
    cell: tl.tensor,
    stride: tl.tensor,
    extent: tl.tuple,
    WIDTH: tl.constexpr,
    ALONG: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """Pointers and mask of a tile whose rows are `WIDTH` adjacent elements, `stride` apart.

    `extent` is what is left along the gathered dim and across it. Rows lie along it if `ALONG`.
    The tile stays 1-D: one layout then serves all accesses, and `tl.gather` uses shared memory.
    """
    BYTES: tl.constexpr = min(16, ALIGN * corner.dtype.element_ty.primitive_bitwidth // 8)
    column, row = cell % WIDTH, cell // WIDTH
    mask = (column < extent[1 - ALONG] // ALIGN * ALIGN) & (row < extent[0 + ALONG])
    return tl.multiple_of(corner + (row * stride + column), BYTES), mask


@jit
def _stage(
    x: tl.tensor,
    stride: tl.tensor,
    extent: tl.tuple,
    CELLS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALONG: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Load a tile of the input. Narrow elements go two to a register, to leave room for more."""
    EVICT: tl.constexpr = "evict_first" if ALONG else ""
    if x.dtype.element_ty.primitive_bitwidth > 16:
        whole, mask = _tile(x, tl.arange(0, CELLS), stride, extent, WIDTH, ALONG, ALIGN)
        return tl.load(whole, mask, eviction_policy=EVICT)
    else:
        cell = tl.arange(0, CELLS // 2)
        front, in_front = _tile(x, cell, stride, extent, WIDTH, ALONG, ALIGN)
        back, in_back = _tile(x, cell + CELLS // 2, stride, extent, WIDTH, ALONG, ALIGN)
        low = tl.load(front, in_front, eviction_policy=EVICT).to(tl.uint16).to(tl.uint32)
        high = tl.load(back, in_back, eviction_policy=EVICT).to(tl.uint16).to(tl.uint32)
        return low | (high << 16)


@jit
def _look_up(staged: tl.tensor, cell: tl.tensor, CELLS: tl.constexpr) -> tl.tensor:
    if staged.shape[0] == CELLS:
        return tl.gather(staged, cell, 0)
    else:
        pair = tl.gather(staged, cell & (CELLS // 2 - 1), 0)
        return tl.where(cell < CELLS // 2, pair, pair >> 16)


@asserting
@jit
def gather_tiles(
    x: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,  # of picks on a line
    lines: tl.tensor,
    share: tl.tensor,  # of those picks that falls to one program
    x_strides: tl.tuple,  # along a line, and from line to line
    index_stride: tl.tensor,  # between the rows of a tile
    out_stride: tl.tensor,
    grid: tl.tuple,
    x_grid: tl.tuple,
    index_grid: tl.tuple,
    out_grid: tl.tuple,
    LINES: tl.constexpr,
    PICKS: tl.constexpr,
    DEPTH: tl.constexpr,  # `size` rounded up, to hold the lines on chip; 0 leaves them in cache
    X_ALONG: tl.constexpr,
    X_ALIGN: tl.constexpr,
    ALONG: tl.constexpr,
    ALIGN: tl.constexpr,
    WRAP: tl.constexpr,
    faults: tl.tensor,
) -> None:
    """Many picks from each *line*, a run of the input along the gathered dim.

    A random read from L2 moves a 32-byte sector for one element. So a program keeps to a few
    lines, and where they fit it reads them once, in order, and picks from shared memory.
    """
    WIDTH: tl.constexpr = PICKS if ALONG else LINES
    place = unravel(tl.program_id(0).to(size.dtype), grid)
    x += dot(place, x_grid)
    index += dot(place, index_grid)
    out += dot(place, out_grid)
    count = tl.minimum(share, count - place[0] * share)
    lines -= place[1] * LINES
    cell = tl.arange(0, PICKS * LINES)
    line = cell // PICKS if ALONG else cell % LINES

    source, mask = _tile(index, cell, index_stride, (count, lines), WIDTH, ALONG, ALIGN)
    upcoming = tl.load(source, mask, 0, eviction_policy="evict_first")
    if DEPTH > 0:
        X_WIDTH: tl.constexpr = DEPTH if X_ALONG else LINES
        x_stride = x_strides[0 + X_ALONG]
        staged = _stage(x, x_stride, (size, lines), DEPTH * LINES, X_WIDTH, X_ALONG, X_ALIGN)
    for done in range(0, count, PICKS):
        picks, valid = _resolve(upcoming, size, WRAP)
        result, mask = _tile(out, cell, out_stride, (count - done, lines), WIDTH, ALONG, ALIGN)
        out += PICKS if ALONG else PICKS * out_stride
        if DEPTH > 0:
            # Fetch the next indices first: the lookup waits at a barrier.
            index += PICKS if ALONG else PICKS * index_stride
            rest = (count - done - PICKS, lines)
            source, more = _tile(index, cell, index_stride, rest, WIDTH, ALONG, ALIGN)
            upcoming = tl.load(source, more, 0, eviction_policy="evict_first")
            depth = picks.to(tl.int32) & (DEPTH - 1)
            wanted = line * DEPTH + depth if X_ALONG else depth * LINES + line
            value = _look_up(staged, wanted, DEPTH * LINES).to(out.dtype.element_ty)
            tl.store(result, value, mask)
        else:
            value = tl.load(x + (picks * x_strides[0] + line * x_strides[1]), mask & valid)
            tl.store(result, value, mask, eviction_policy="evict_first")
        require(valid, faults, "gather: index out of bounds")
