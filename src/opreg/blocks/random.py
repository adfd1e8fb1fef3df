"""Random bits as a function of a plan's seed and an element's position.

This is Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2,
3". Unlike Philox it needs no high multiply, which some chips get wrong or do one lane at a time.
"""

from __future__ import annotations

from opreg.core.language import jit, tl

PARITY = tl.constexpr(0x1BD11BDA)


# fmt: off
@jit
def _mix(x: tl.tensor, y: tl.tensor, by: tl.tensor) -> tuple[tl.tensor, ...]:
    x += y
    return x, x ^ (y << by | (y >> 32 - by) & (1 << by) - 1)


@jit
def random_words(seed: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, ...]:
    """Two int32 for each position. `seed` points to the plan's."""
    key = tl.load(seed)
    first, second = key.to(tl.int32), (key >> 32).to(tl.int32)
    third = first ^ second ^ PARITY
    x, y = position.to(tl.int32) + first, tl.zeros(position.shape, tl.int32) + second
    if position.dtype == tl.int64:
        y += (position >> 32).to(tl.int32)
    for turn in range(1, 6):  # unrolled, it takes some compilers seconds
        odd, even = turn & 1, turn & 1 ^ 1
        x, y = _mix(x, y, 13 * odd + 17 * even)
        x, y = _mix(x, y, 15 * odd + 29 * even)
        x, y = _mix(x, y, 26 * odd + 16 * even)
        x, y = _mix(x, y, 6 * odd + 24 * even)
        first, second, third = second, third, first
        x, y = x + first, y + (second + turn)
    return x, y


@jit
def fraction(high: tl.tensor, low: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    """Uniform in (0, 1]."""
    rest = ((low & 0x7FFFFFFF).to(FLOAT) + 0.5) * 2.0**-31
    return ((high & 0x7FFFFFFF).to(FLOAT) + rest) * 2.0**-31


@jit
def waiting_time(high: tl.tensor, low: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    """Exponential with a mean of 1. It is never 0, as samplers divide by it."""
    return tl.maximum(-tl.log(fraction(high, low, FLOAT)), 2.0**-25)


@jit
def below(high: tl.tensor, low: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Uniform below an int64 that is read as unsigned, and as 2**64 if it is 0."""
    top = tl.full([], -(2**63), tl.int64)
    bits = high.to(tl.int64) << 32 | (low.to(tl.int64) & 2**32 - 1)
    if bound > 0:  # an unsigned remainder, but for one last subtraction
        bits = (bits >> 1 & (top ^ -1)) % bound * 2 + (bits & 1)
    return tl.where(bits ^ top >= bound ^ top, bits - bound, bits)
# fmt: on
