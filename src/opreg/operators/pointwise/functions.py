"""Scalar functions that several formulas use, where Triton's own differ from PyTorch's."""

from __future__ import annotations

from opreg.blocks.casts import cast
from opreg.core.kernel_names import shown_as
from opreg.core.language import jit, tl


@jit
def wide(x: tl.tensor) -> tl.tensor:
    if (x.dtype == tl.float16) | (x.dtype == tl.bfloat16):
        x = x.to(tl.float32)
    return x


@jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A product that is rounded to its operands' type, even if that has 16 bits."""
    return cast(wide(a) * wide(b), a.dtype)


@jit
def complement(x: tl.tensor) -> tl.tensor:
    """`1 - x`, rounded like `times`."""
    return cast(1 - wide(x), x.dtype)


@shown_as("div")
@jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not in fp32."""
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        result = tl.div_rn(a, b)
    else:
        result = a / b
    return result


@shown_as("reciprocal")
@jit
def inverse(x: tl.tensor) -> tl.tensor:
    x = wide(x)
    return quotient(tl.full((), 1, x.dtype), x)


@shown_as("sqrt")
@jit
def root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        result = tl.sqrt_rn(x)
    else:
        result = tl.sqrt(x)
    return result


@shown_as("rsqrt")
@jit
def inverse_root(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x)


@jit
def truncated(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@shown_as("maximum")
@jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN wins."""
    return tl.where((a >= b) | (a != a), a, b)


@shown_as("minimum")
@jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a <= b) | (a != a), a, b)
