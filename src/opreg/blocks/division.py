"""Exact division of any 32-bit value by multiply and shift, and the width of offsets.

Ascend's compiler turns a vector `//` into float32, which is wrong above 2**24.
"""

from __future__ import annotations

from opreg.core.language import jit, tl

# The three forms of a division, from cheapest to dearest.
SHIFT = tl.constexpr(0)
MULTIPLY = tl.constexpr(1)
MULTIPLY_ADD = tl.constexpr(2)


def magic(size: int) -> tuple[int, int, int]:
    """`size`, a 32-bit multiplier as a signed integer, and a shift with its form in bits 8 up."""
    shift = size.bit_length() - 1
    if size == 1 << shift:
        return size, 0, SHIFT.value << 8 | shift
    form, multiplier = MULTIPLY, (1 << 32 + shift) // size + 1
    if multiplier * size - (1 << 32 + shift) >= 1 << shift:
        # The rounding error would show below 2**32. A 33rd bit cures it; the add stands for it.
        form, multiplier = MULTIPLY_ADD, (1 << 33 + shift) // size + 1 - (1 << 32)
    return size, multiplier - (multiplier >> 31 << 32), form.value << 8 | shift


@jit
def widen(n: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """`n` in the type that offsets have. 64-bit arithmetic is slow on these chips."""
    if WIDE:
        return tl.cast(n, tl.int64)
    else:
        return tl.cast(n, tl.int32)


@jit
def divide(
    n: tl.tensor,
    size: tl.tensor,
    multiplier: tl.tensor,
    code: tl.tensor,
    WIDE: tl.constexpr,
    UMULHI: tl.constexpr,  # whether the compiler's `tl.umulhi` is unsigned, as it should be
) -> tl.tensor:
    """`n // size`, given `magic(size)`. Unless `WIDE`, `n` is taken as an unsigned 32 bits."""
    if WIDE:
        return n // size
    else:
        if UMULHI:
            bits = tl.cast(n, tl.uint32)
        else:
            low_half = (code.to(tl.int64) * 0 + 1 << 32) - 1
            bits = tl.cast(n, tl.int64) & low_half
        quotient = bits
        if code >> 8 != SHIFT:
            if UMULHI:
                quotient = tl.umulhi(bits, multiplier.to(tl.uint32))
            else:
                quotient = (bits * (multiplier.to(tl.int64) & low_half) >> 32) & low_half
            if code >> 8 == MULTIPLY_ADD:
                quotient += (bits - quotient) >> 1
        return (quotient >> (code & 255).to(bits.dtype)).to(tl.int32)
