"""Many picks from each *line*, a run of the input along the indexed dim.

A random read from L2 moves a 32-byte sector for one element. So a program keeps to a few lines, and
where it can, it first *stages* them in shared memory. A line that is too long is staged in part,
and picks past that part *spill* to the cache.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import torch

from opreg.blocks import onchip
from opreg.blocks.lanes import divide, dot, unravel
from opreg.core.faults import asserting, require
from opreg.core.geometry import (
    VECTOR_BYTES,
    WORDS,
    Dim,
    cdiv,
    divider,
    dividers,
    is_aligned,
    next_power_of_two,
)
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Launch, TensorSpec

MIN_DEPTH = 64
BUSY_WARPS = 32  # on a core


# fmt: off
@jit
def resolve(picks: tl.tensor, size: tl.tensor, WRAP: tl.constexpr) -> tl.tuple:
    """The indices in the kernel's offset type, and which of them are in range."""
    picks = picks.to(tl.int64)
    if WRAP:
        picks = tl.where(picks < 0, picks + size, picks)
    return picks.to(size.dtype), picks.to(tl.uint64) < size.to(tl.uint64)


@jit
def _stage(
    cells: tl.tensor, x: tl.tensor, rows: tl.tensor, width: tl.tensor, stride: tl.tensor,
    pieces: tl.tuple, PIECE: tl.constexpr, THREADS: tl.constexpr,
) -> None:
    """Fetch each row of adjacent elements as the aligned `pieces` that cover it."""
    SIZE: tl.constexpr = x.dtype.element_ty.primitive_bitwidth // 8
    for first in range(0, rows * pieces[0], THREADS):
        piece = first + tl.arange(0, THREADS).to(rows.dtype)
        row = divide(piece, pieces)
        start = (x + row * stride).to(tl.int64)
        offset = (piece - row * pieces[0]).to(tl.int32) * PIECE - (start.to(tl.int32) & PIECE - 1)
        wanted = (row < rows) & (offset < width * SIZE)
        onchip.fetch(cells, piece.to(tl.int32) * PIECE, start + offset, wanted, PIECE)


@jit
def _look_up(
    cells: tl.tensor, x: tl.tensor, row: tl.tensor, column: tl.tensor, stride: tl.tensor,
    pieces: tl.tuple, PIECE: tl.constexpr,
) -> tl.tensor:
    SIZE: tl.constexpr = x.dtype.element_ty.primitive_bitwidth // 8
    skew = (x.to(tl.int64).to(tl.int32) + row * (stride.to(tl.int32) * SIZE)) & PIECE - 1
    byte = row * (pieces[0].to(tl.int32) * PIECE) + skew + column * SIZE
    bits = onchip.read(cells, byte >> 2)
    if SIZE < 4:
        bits >>= (byte & 3) * 8
    elif SIZE == 8:
        bits = onchip.read(cells, (byte >> 2) + 1).to(tl.int64) << 32 | bits.to(tl.uint32)
    return bits.to(x.dtype.element_ty)


@asserting
@jit
def gather_tiles(
    x: tl.tensor, index: tl.tensor, out: tl.tensor,
    size: tl.tensor, held: tl.tensor,  # elements of a line: all, and those that are staged
    count: tl.tensor, share: tl.tensor,  # picks on a line: all, and those of one program
    lines: tl.tensor, pieces: tl.tuple, x_step: tl.tensor, x_line: tl.tensor,
    index_stride: tl.tensor, out_stride: tl.tensor,  # those that are not 1
    grid: tl.tuple, x_grid: tl.tuple, index_grid: tl.tuple, out_grid: tl.tuple,
    LINES: tl.constexpr, PICKS: tl.constexpr, THREADS: tl.constexpr,
    X_ALONG: tl.constexpr, ALONG: tl.constexpr,  # whether lines lie along memory: in x, in the rest
    CELLS: tl.constexpr, PIECE: tl.constexpr, SPILLS: tl.constexpr,
    EVICT: tl.constexpr, WRAP: tl.constexpr,
    faults: tl.tensor,
) -> None:
    place = unravel(tl.program_id(0).to(size.dtype), grid)
    x += dot(place, x_grid)
    index += dot(place, index_grid)
    out += dot(place, out_grid)
    count = tl.minimum(share, count - place[0] * share)
    lines = tl.minimum(lines - place[1] * LINES, LINES)
    # The tile stays 1-D, so that one layout serves all accesses.
    lane = tl.arange(0, PICKS * LINES)
    line, pick = (lane // PICKS, lane % PICKS) if ALONG else (lane % LINES, lane // LINES)
    row, column = (line, pick) if ALONG else (pick, line)
    source, result = row * index_stride + column, row * out_stride + column
    if CELLS > 0:
        cells, x_stride = onchip.allocate(CELLS), x_line if X_ALONG else x_step
        rows, width = (lines, held) if X_ALONG else (held, lines)
        _stage(cells, x, rows, width, x_stride, pieces, PIECE, THREADS)
    upcoming = tl.load(index + source, (line < lines) & (pick < count), 0, eviction_policy=EVICT)
    if CELLS > 0:
        onchip.await_fetches()

    is_sound = lane >= 0
    for done in range(0, count if CELLS > 0 else PICKS, PICKS):
        picks, valid = resolve(upcoming, size, WRAP)
        is_sound &= valid
        live = (line < lines) & (pick < count - done)
        if CELLS > 0:
            index += PICKS if ALONG else PICKS * index_stride
            more = (line < lines) & (pick < count - done - PICKS)
            upcoming = tl.load(index + source, more, 0, eviction_policy=EVICT)
        if SPILLS:
            spills = live & valid & (picks >= held)
            value = tl.load(x + (picks * x_step + line * x_line), spills)
        if CELLS > 0:
            depth = tl.minimum(picks.to(tl.uint32), (held - 1).to(tl.uint32)).to(tl.int32)
            down, across = (line, depth) if X_ALONG else (depth, line)
            staged = _look_up(cells, x, down, across, x_stride, pieces, PIECE)
            value = tl.where(spills, value, staged) if SPILLS else staged
        tl.store(out + result, value, live, eviction_policy="" if CELLS > 0 else "evict_first")
        out += PICKS if ALONG else PICKS * out_stride
    require(is_sound, faults, "gather: index out of bounds")
# fmt: on


class Lines(NamedTuple):
    """Of a call's first tensor, for picks by its second. Dims have strides in both, and in the
    result. Either lines lie along memory, or they lie side by side.
    """

    input: TensorSpec
    index_type: torch.dtype
    size: int
    step: int  # along a line
    picks: Dim
    across: Dim  # from one line to the next
    batch: list[Dim]
    wraps: bool
    wide: bool

    @property
    def staged_bytes(self) -> int:
        """Of one line. It is rounded up, so that a new length is seldom a new kernel."""
        return max(MIN_DEPTH, next_power_of_two(self.size)) * self.input.dtype.itemsize


class Staging(NamedTuple):
    cells: int = 0
    piece: int = 0  # bytes
    pieces: int = 1  # of a row in memory
    held: int = 0  # elements of a line
    spills: bool = True


def pays_to_stage(target: Target, of: Lines, height: int) -> bool:
    """The bounds were measured on an H100."""
    height = min(height, next_power_of_two(of.across[0]))
    held = _staging(of, height, target.device.onchip_bytes).held
    if of.step == 1:
        return 3 * held >= of.size
    # Across memory, each staged row costs about as much as a pick from the cache.
    batches = prod([size for size, _ in of.batch])
    programs = max(cdiv(of.across[0], height) * batches, target.device.limits.cores)
    picks = of.picks[0] * of.across[0] * batches // programs
    return 8 * held >= 5 * of.size and 2 * picks >= 3 * held


def pick_launch(
    target: Target, of: Lines, height: int, block: int, warps: int, stages: bool
) -> Launch:
    """A program takes up to `height` lines, and `block` picks from them at a time."""
    count, (_, index_step, out_step) = of.picks
    lines, (x_line, index_line, out_line) = of.across
    height = min(height, next_power_of_two(lines), block // 16)
    picks = share = block // height
    sizes = [cdiv(lines, height), *[size for size, _ in of.batch]]
    if stages:
        # Several programs stage the same lines only where the card would otherwise idle.
        parts = max(1, target.device.limits.cores * (BUSY_WARPS // warps) // prod(sizes))
        share = cdiv(count, picks * parts) * picks
    sizes.insert(0, cdiv(count, share))
    x_grid, index_grid, out_grid = zip(
        # A step that is never taken might not fit the offset type.
        (0, share * index_step, share * out_step) if share < count else (0, 0, 0),
        [height * stride if height < lines else 0 for stride in of.across[1]],
        *[strides for _, strides in of.batch],
    )
    staging = _staging(of, height, target.device.onchip_bytes) if stages else Staging()
    along, word = index_step == 1 and out_step == 1, WORDS[of.input.dtype.itemsize]
    return Launch(
        gather_tiles,
        prod(sizes),
        (0, 1, OUT),
        (word, of.index_type, word),
        (
            *(of.size, staging.held, count, share, lines, divider(staging.pieces, of.wide)),
            *(of.step, x_line, *((index_line, out_line) if along else (index_step, out_step))),
            *(dividers(sizes, of.wide), x_grid, index_grid, out_grid),
        ),
        {
            "LINES": height,
            "PICKS": picks,
            "THREADS": 32 * warps,
            "X_ALONG": of.step == 1,
            "ALONG": along,
            "CELLS": staging.cells,
            "PIECE": staging.piece,
            "SPILLS": staging.spills,
            "EVICT": "evict_first" if index_line else "",
            "WRAP": of.wraps,
            "num_warps": warps,
            "num_stages": 1,
            "shared_bytes": onchip.bytes_for(staging.cells),
        },
        of.wide,
    )


def _staging(of: Lines, height: int, room: int) -> Staging:
    itemsize = of.input.dtype.itemsize
    if of.step == 1:
        piece, wanted = VECTOR_BYTES, height * (of.staged_bytes + VECTOR_BYTES)
        held = min(of.size, (room // height - piece) // itemsize)
        pieces = cdiv(held * itemsize, piece) + 1
    else:
        piece = max(4, min(VECTOR_BYTES, height * itemsize))
        strides = [strides[0] for _, strides in of.batch]
        if is_aligned(of.input, piece // itemsize, height, of.step, *strides):
            pieces = height * itemsize // piece
        else:
            piece = max(4, itemsize)
            pieces = cdiv((height - 1) * itemsize + piece, piece)
        wanted = of.staged_bytes // itemsize * pieces * piece
        held = min(of.size, room // (pieces * piece))
    return Staging(min(wanted, room) // 4, piece, pieces, held, wanted > room)
