"""A stable sort of a few thousand indices, in one or two launches.

A radix sort spends its time waiting on launches at this size. Here each key works out its own
place: within a chunk by counting the keys that precede it, and among chunks by binary search.
"""

from __future__ import annotations

from math import isqrt

import triton
import triton.language as tl

from opreg.core.compiler import asserting
from opreg.core.division import widen
from opreg.core.geometry import cdiv
from opreg.operators.indexing.access import Operand, Pick
from opreg.operators.indexing.draft import SCATTERED_LANE_BYTES, Draft
from opreg.operators.indexing.tiles import resolve

ONE_CHUNK = 3072  # up to here, more comparisons cost less than a second launch
SPAN = 512  # keys that are compared with at a time
FAN = 16  # chunks that are searched at a time
RANK_DIV, RANK_WARPS, MERGE_DIV, MERGE_WARPS, CHUNK_K = 8, 4, 4, 4, 4


@triton.jit
def count_below(
    keys: tl.tensor, first: tl.tensor, count: tl.tensor, bound: tl.tensor, steps: tl.tensor
) -> tl.tensor:
    """How many of `count` sorted keys from `first` are below `bound`. `count < 2**steps`."""
    found = tl.zeros(bound.shape, count.dtype)
    leap = (steps * 0 + 1) << steps
    for _ in range(steps):
        leap >>= 1
        probe = tl.minimum(found + leap, count)
        found = tl.where(tl.load(keys + (first + probe - 1)) < bound, probe, found)
    return found


@triton.jit
def _keys_at(
    index: tl.tensor,
    position: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    wrap: tl.tensor,
    skip: tl.tensor,
    SKIPS: tl.constexpr,
) -> tl.tensor:
    """Keys, and whether each may occur. Whatever is not to be added gets `size`, and sorts last."""
    picks = tl.load(index + position * stride, position < end, 0)
    keys, valid = resolve(picks, size, wrap)
    counts = valid & (position < end)
    if SKIPS:
        counts &= picks != skip
        valid |= picks == skip
    return tl.where(counts, keys, size), valid


# fmt: off
@asserting
@triton.jit
def sort_chunks(
    index: tl.tensor, keys: tl.tensor, order: tl.tensor,
    count: tl.tensor, chunk: tl.tensor, stride: tl.tensor,
    size: tl.tensor, wrap: tl.tensor, skip: tl.tensor,
    BLOCK: tl.constexpr, SPAN: tl.constexpr, SKIPS: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    # fmt: on
    lane = tl.arange(0, BLOCK)
    for start in range(widen(tl.program_id(0), WIDE) * BLOCK, count, tl.num_programs(0) * BLOCK):
        first = widen(start, WIDE) // chunk * chunk
        end = tl.minimum(first + chunk, count)
        position = widen(start, WIDE) + lane
        own, valid = _keys_at(index, position, end, stride, size, wrap, skip, SKIPS)
        ties = (own[None, :] == own[:, None]) & (lane[None, :] < lane[:, None])
        rank = tl.sum(ties.to(tl.int32), 1)
        for span in range(first, end, SPAN):
            place = widen(span, WIDE) + tl.arange(0, SPAN)
            others, _ = _keys_at(index, place, end, stride, size, wrap, skip, SKIPS)
            others -= (place < start).to(others.dtype)  # an equal key of an earlier block precedes
            rank += tl.sum((others[None, :] < own[:, None]).to(tl.int32), 1)
        tl.store(keys + first + rank, own, position < end)
        tl.store(order + first + rank, position, position < end)
        tl.device_assert(valid, "index out of bounds")


# fmt: off
@triton.jit
def merge_chunks(
    chunk_keys: tl.tensor, chunk_order: tl.tensor, keys: tl.tensor, order: tl.tensor,
    count: tl.tensor, chunk: tl.tensor, steps: tl.tensor,
    BLOCK: tl.constexpr, FAN: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    # fmt: on
    for start in range(widen(tl.program_id(0), WIDE) * BLOCK, count, tl.num_programs(0) * BLOCK):
        home = widen(start, WIDE) // chunk * chunk
        # Spare lanes repeat the last key.
        position = tl.minimum(widen(start, WIDE) + tl.arange(0, BLOCK), count - 1)
        own, origin = tl.load(chunk_keys + position), tl.load(chunk_order + position)
        rank = position - home
        for group in range(0, count, FAN * chunk):
            first = group + tl.arange(0, FAN)[:, None] * chunk
            is_other = (first < count) & (first != home)
            bound = own[None, :] + (first < home).to(own.dtype)
            first = tl.where(is_other, first, 0)
            length = tl.minimum(count - first, chunk)
            ahead = count_below(chunk_keys, first, length, bound, steps)
            rank += tl.sum(tl.where(is_other, ahead, 0), 0)
        tl.store(keys + rank, own)
        tl.store(order + rank, origin)


def rank(
    draft: Draft, pick: Pick, count: int, stride: int, wraps: bool, skip: int | None
) -> tuple[Operand, Operand]:
    """The indices in order, and where each came from. One that equals `skip` becomes the size."""
    lanes = draft.config["BLOCK"]
    block = lanes // RANK_DIV
    unit = max(SPAN, lanes)
    chunk = cdiv(count if count <= ONE_CHUNK else CHUNK_K * isqrt(count), unit) * unit - 0
    keys, order = draft.scratch(count), draft.scratch(count)
    draft.launch(
        sort_chunks,
        cdiv(count, block),
        (pick.index, keys, order),
        (count, chunk, stride, pick.size, pick.size * wraps, skip or 0),
        {"BLOCK": block, "SPAN": SPAN, "SKIPS": skip is not None, "num_warps": RANK_WARPS},
        16 * block * SPAN,
    )
    if count <= chunk:
        return keys, order
    merged = draft.scratch(count), draft.scratch(count)
    block = lanes // MERGE_DIV
    draft.launch(
        merge_chunks,
        cdiv(count, block),
        (keys, order, *merged),
        (count, chunk, chunk.bit_length()),
        {"BLOCK": block, "FAN": FAN, "num_warps": MERGE_WARPS},
        SCATTERED_LANE_BYTES * block * FAN,
    )
    return merged
