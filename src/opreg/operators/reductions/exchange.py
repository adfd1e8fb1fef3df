"""Let the programs that each hold one tile of a row learn each other's summaries.

A program waits for its peers only so long, and then works out a missing summary itself. So it
finishes under any scheduling, with the same bits, and is fast when its peers run beside it.
"""

from __future__ import annotations

import triton
import triton.language as tl

ABSENT = tl.constexpr(-1)  # as two floats, two NaNs


# fmt: off
@triton.jit
def clear_kernel(words: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> None:
    position = tl.program_id(0).to(total.dtype) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + position, ABSENT, position < total)


@triton.jit
def exchange(
    words: tl.tensor, a: tl.tensor, b: tl.tensor, r: tl.tensor, slot: tl.tensor,
    part: tl.tensor, needed: tl.tensor, patience: tl.tensor, ROWS: tl.constexpr,
) -> tl.tuple:
    """Publish the summary of `part`, and look for those of the first `needed` parts.

    Returns them, the first part that is still missing or else `needed`, and the patience left.
    There is a slot for every thread at least, so that all warps come to the same answer.
    """
    # One word carries both numbers and says that they are there, so no fence is needed.
    word = a.to(tl.int32, bitcast=True).to(tl.int64) << 32
    word |= b.to(tl.uint32, bitcast=True).to(tl.int64)
    word = tl.where(word == ABSENT, ABSENT - 1, word)
    tl.atomic_xchg(words + part * ROWS + r, word, sem="relaxed")

    seen, missing = _look(words + slot * ROWS + r, word, slot, part, needed)
    while (missing < needed) & (patience > 0):
        seen, missing = _look(words + slot * ROWS + r, word, slot, part, needed)
        patience -= 1
    all_a = (seen >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return all_a, seen.to(tl.int32).to(tl.float32, bitcast=True), missing, patience


@triton.jit
def _look(
    pointers: tl.tensor, word: tl.tensor, slot: tl.tensor, part: tl.tensor, needed: tl.tensor
) -> tl.tuple:
    seen = tl.where(slot == part, word, tl.load(pointers, slot < needed, 0, volatile=True))
    return seen, tl.min(tl.where(seen == ABSENT, slot, needed))
# fmt: on
