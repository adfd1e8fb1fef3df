"""Let the programs that each hold one tile of a row learn each other's summaries.

A program waits for its peers only so long, and then works out a missing summary itself. So it
finishes under any scheduling, with the same bits, and is fast when its peers run beside it.
"""

from __future__ import annotations

from opreg.core.language import jit, tl

ABSENT = tl.constexpr(-1)  # as two floats, two NaNs


# fmt: off
@jit
def clear_kernel(words: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> None:
    position = tl.program_id(0).to(total.dtype) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + position, ABSENT, position < total)


@jit
def publish(words: tl.tensor, a: tl.tensor, b: tl.tensor) -> None:
    """One word carries both numbers and says that they are there, so no fence is needed."""
    word = a.to(tl.int32, bitcast=True).to(tl.int64) << 32
    word |= b.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(words, tl.where(word == ABSENT, ABSENT - 1, word), sem="relaxed")


@jit
def unpack(words: tl.tensor) -> tuple[tl.tensor, ...]:
    a, b = (words >> 32).to(tl.int32), words.to(tl.int32)
    return a.to(tl.float32, bitcast=True), b.to(tl.float32, bitcast=True)


@jit
def look(
    words: tl.tensor, slot: tl.tensor, needed: tl.tensor, parts: tl.tensor, patience: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The words of the first `needed` parts, and the first that is missing, or else `parts`.

    There is a slot for every thread at least, so that all warps come to the same answer.
    """
    seen, missing = tl.zeros(words.shape, tl.int64), parts * 0
    while (missing < parts) & (patience >= 0):
        seen = tl.load(words, slot < needed, 0, volatile=True)
        missing = tl.min(tl.where(seen == ABSENT, slot, parts))
        patience -= 1
    return seen, missing
# fmt: on
