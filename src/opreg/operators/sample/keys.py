"""Kernel code that orders tokens by score, as integers."""

from __future__ import annotations

from opreg.core.language import jit, tl

ID_BITS = tl.constexpr(24)  # `multinomial` takes no more tokens either
ID_MASK = tl.constexpr(2**24 - 1)
BEYOND = tl.constexpr(2**56)  # any key
BLOCKS = tl.constexpr(128)  # whose records are read at a time


# fmt: off
@jit
def _mirrored(bits: tl.tensor) -> tl.tensor:
    """A float's bits count down below zero. This turns them round, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def rank_of(score: tl.tensor) -> tl.tensor:
    """The two zeros are equal, and NaN is highest, as for `argmax`."""
    rank = _mirrored(tl.where(score == 0, 0, score.to(tl.int32, bitcast=True)))
    return tl.where(score == score, rank, 0x7FFFFFFF)


@jit
def key_of(rank: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (rank.to(tl.int64) << ID_BITS) + token


@jit
def score_of(key: tl.tensor) -> tl.tensor:
    return _mirrored((key >> ID_BITS).to(tl.int32)).to(tl.float32, bitcast=True)


@jit
def leader_of(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The key of the highest score, with the id counted down, so that the first of equals wins."""
    rank = rank_of(score)
    highest = tl.max(rank, 0)
    return key_of(highest, tl.max(tl.where(rank == highest, ID_MASK - token, 0), 0))


@jit
def row_leader(leaders: tl.tensor, row: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    block, best = tl.arange(0, BLOCKS), tl.full([BLOCKS], -BEYOND, tl.int64)
    for start in range(0, blocks, BLOCKS):
        each = tl.load(leaders + row * blocks + start + block, block < blocks - start, -BEYOND)
        best = tl.maximum(best, each)
    return tl.max(best, 0)


@jit
def blocks_of(task: tl.tensor, blocks: tl.tensor, span: tl.tensor) -> tl.tensor:
    """The task's row, and where its `span` of blocks there begins and ends."""
    spans = tl.cdiv(blocks, span)
    first = task % spans * span
    return (task // spans).to(tl.int64), first, tl.minimum(first + span, blocks)
# fmt: on
