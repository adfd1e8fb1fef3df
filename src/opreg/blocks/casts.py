"""An element's way from memory to the type that a kernel computes in, and back."""

from __future__ import annotations

# ruff: noqa: SIM300 - takes a constexpr for a constant
from opreg.core.language import jit, tl


@jit
def cast(value: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """Convert as PyTorch does, which takes some casts in two steps."""
    if value.dtype != TO:
        if (value.dtype == tl.float16) | (value.dtype == tl.bfloat16):
            value = value.to(tl.float32)
        if TO == tl.int1:
            value = value != 0
        elif (TO == tl.float16) | (TO == tl.bfloat16):
            if value.dtype != tl.float32:
                # By way of the bits, or the compiler would fold the two roundings into one.
                bits = value.to(tl.float32).to(tl.int32, bitcast=True) + 0
                value = bits.to(tl.float32, bitcast=True)
        elif (value.dtype == tl.float32) | (value.dtype == tl.float64):
            if TO == tl.uint8:
                value = value.to(tl.int64)
            elif (TO == tl.int8) | (TO == tl.int16):
                value = value.to(tl.int32)
    return value.to(TO)


@jit
def operand(
    loaded: tl.tensor, SOURCE: tl.constexpr, COMMON: tl.constexpr, WORKING: tl.constexpr
) -> tl.tensor:
    return cast(cast(loaded, SOURCE), COMMON).to(WORKING)


@jit
def number(bits: tl.tensor, WORKING: tl.constexpr) -> tl.tensor:
    """A value that came as an integer with its bits."""
    if WORKING == tl.float64:
        value = bits.to(tl.int64).to(WORKING, bitcast=True)
    elif WORKING == tl.float32:
        value = bits.to(tl.int32).to(WORKING, bitcast=True)
    elif (WORKING == tl.float16) | (WORKING == tl.bfloat16):
        value = bits.to(tl.int16).to(WORKING, bitcast=True)
    else:
        value = bits.to(WORKING)
    return value


@jit
def stored(value: tl.tensor, RESULT: tl.constexpr, OUT: tl.constexpr) -> tl.tensor:
    value = cast(cast(value, RESULT), OUT)
    if OUT == tl.int1:
        value = value.to(tl.uint8)
    return value
