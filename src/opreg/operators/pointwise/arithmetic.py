"""Arithmetic on two or three operands."""

from __future__ import annotations

import torch

from opreg.blocks.libdevice import libdevice
from opreg.core.geometry import is_integer
from opreg.core.language import jit, tl
from opreg.core.plan import Decline
from opreg.operators.pointwise.declare import pointwise
from opreg.operators.pointwise.formula import (
    FLOATS,
    HALVES,
    NUMBERS,
    Formula,
    Input,
    Number,
    Operand,
    check_fits,
    promote,
    promote_to_float,
    rounded,
    rounds_each_step,
    same_dtype,
)
from opreg.operators.pointwise.functions import (
    inverse,
    inverse_root,
    larger,
    quotient,
    root,
    smaller,
    times,
    truncated,
)


@jit
def _add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a + alpha * b


@jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@pointwise("add", "add.Tensor add_.Tensor add.out", matches="ieee")
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Formula:
    return _sum(input, other, promote(input, other), alpha, 1)


@pointwise("sub", "sub.Tensor sub_.Tensor sub.out", matches="ieee")
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Formula:
    promote(input, among=NUMBERS)
    promote(other, among=NUMBERS)
    return _sum(input, other, promote(input, other), alpha, -1)


def _sum(input: Operand, other: Operand, dtype: torch.dtype, alpha: Number, sign: int) -> Formula:
    if not is_integer(alpha) and not (isinstance(alpha, float) and dtype in FLOATS):
        raise Decline(f"alpha is not of the kind of {dtype}")
    check_fits(abs(alpha) if dtype == torch.uint8 else alpha, dtype)
    return Formula(
        _add,
        (input, other),
        dtype,
        (alpha if sign > 0 else -alpha,),
        casts=True,
        rounds_numbers=False,
    )


@pointwise("mul", "mul.Tensor mul_.Tensor mul.out", matches="ieee")
def mul(input: Operand, other: Operand) -> Formula:
    return _scaling(_multiply, input, other, promote(input, other))


def _scaling(function: object, input: Operand, other: Operand, dtype: torch.dtype) -> Formula:
    if dtype in HALVES and isinstance(other, Input) and other.dtype != dtype:
        if other.spec.span == 1 and not rounds_each_step(other):
            raise Decline("the CPU does not round a single factor to 16 bits")
    return Formula(function, (input, other), dtype, casts=True, rounds_numbers=False)


@jit
def _trunc_floats(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return truncated(quotient(a, b))


@jit
def _floor_floats(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """From the exact remainder, since `a / b` may round up to a whole number."""
    rest = libdevice.fmod(a, b)
    near = quotient(a - rest, b)
    near = tl.where((rest != 0) & ((b < 0) != (rest < 0)), near - 1, near)
    whole = tl.floor(near)
    whole = tl.where(near - whole > 0.5, whole + 1, whole)
    plain = quotient(a, b)
    return tl.where(b == 0, plain, tl.where(near == 0, plain * 0, whole))


@jit
def _trunc_integers(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # PyTorch raises only on the CPU, and only the interpreter keeps this check.
    tl.device_assert(b != 0, "a divisor is zero")
    return a // b


@jit
def _floor_integers(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    whole = _trunc_integers(a, b)
    return tl.where((whole * b != a) & ((a < 0) != (b < 0)), whole - 1, whole)


_ROUNDED = "16-bit floats with a rounding mode; floats over a number with `trunc`"


@pointwise(
    "div",
    "div.Tensor div_.Tensor div.out div.Tensor_mode div_.Tensor_mode div.out_mode",
    falls_back_on=_ROUNDED,
)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Formula:
    if rounding_mode is not None:
        return _rounded_quotient(input, other, rounding_mode)
    return _scaling(quotient, input, other, promote_to_float(input, other))


@pointwise(
    "floor_divide",
    "floor_divide floor_divide_.Tensor floor_divide.out",
    falls_back_on="16-bit floats; chips with few cores",
)
def floor_divide(input: Operand, other: Operand) -> Formula:
    return _rounded_quotient(input, other, "floor")


def _rounded_quotient(input: Operand, other: Operand, mode: str) -> Formula:
    dtype = promote(input, other, among=NUMBERS)
    if mode not in ("floor", "trunc"):
        raise Decline("the rounding mode is unknown")
    if dtype not in FLOATS:
        function = _floor_integers if mode == "floor" else _trunc_integers
    elif dtype in HALVES or (mode == "trunc" and not isinstance(other, Input)):
        raise Decline("PyTorch's devices round this quotient in different ways")
    else:
        function = _floor_floats if mode == "floor" else _trunc_floats
    return Formula(function, (input, other), dtype, casts=True, divides=True)


@jit
def _fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if (a.dtype == tl.float32) | (a.dtype == tl.float64):
        rest = libdevice.fmod(a, b)  # `%` is not exact
    else:
        rest = a - _trunc_integers(a, b) * b
    return rest


@jit
def _remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = _fmod(a, b)
    return tl.where((rest != 0) & ((b < 0) != (rest < 0)), rest + b, rest)


@pointwise("fmod", "fmod.Tensor fmod_.Tensor fmod.Tensor_out", falls_back_on="chips with few cores")
def fmod(input: Operand, other: Operand) -> Formula:
    dtype = promote(input, other, among=NUMBERS)
    return Formula(_fmod, (input, other), dtype, casts=True, divides=True)


@pointwise(
    "remainder",
    "remainder.Tensor remainder_.Tensor remainder.Tensor_out",
    falls_back_on="chips with few cores",
)
def remainder(input: Operand, other: Operand) -> Formula:
    dtype = promote(input, other, among=NUMBERS)
    return Formula(_remainder, (input, other), dtype, casts=True, divides=True)


@pointwise("maximum", "maximum maximum.out")
def maximum(input: Operand, other: Operand) -> Formula:
    return Formula(larger, (input, other), promote(input, other), casts=True)


@pointwise("minimum", "minimum minimum.out")
def minimum(input: Operand, other: Operand) -> Formula:
    return Formula(smaller, (input, other), promote(input, other), casts=True)


@jit
def _add_product(a: tl.tensor, b: tl.tensor, c: tl.tensor, value: tl.tensor) -> tl.tensor:
    return a + value * (b * c)


@jit
def _add_quotient(a: tl.tensor, b: tl.tensor, c: tl.tensor, value: tl.tensor) -> tl.tensor:
    return a + value * quotient(b, c)


@pointwise("addcmul")
def addcmul(input: Input, first: Input, second: Input, *, value: Number = 1) -> Formula:
    dtype = promote(input, first, second, among=NUMBERS)
    check_fits(value, dtype)
    return Formula(_add_product, (input, first, second), dtype, (value,), casts=True)


@pointwise("addcdiv")
def addcdiv(input: Input, first: Input, second: Input, *, value: Number = 1) -> Formula:
    promote(first, second, among=FLOATS)
    dtype = promote(input, first, second)
    return Formula(_add_quotient, (input, first, second), dtype, (value,), casts=True)


@jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From the nearer end, so that both are met exactly."""
    gap = end - start
    return tl.where(tl.abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@pointwise(
    "lerp",
    "lerp.Scalar lerp_.Scalar lerp.Scalar_out lerp.Tensor lerp_.Tensor lerp.Tensor_out",
    falls_back_on="mixed dtypes",
)
def lerp(input: Input, end: Input, weight: Operand) -> Formula:
    if isinstance(weight, Input):
        return Formula(_lerp, (input, end, weight), same_dtype(input, end, weight))
    return Formula(_lerp, (input, end), same_dtype(input, end), (weight,))


@jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    base, exponent = tl.broadcast(base, exponent)
    return libdevice.pow(base, exponent)


@jit
def _square(x: tl.tensor) -> tl.tensor:
    return times(x, x)


@jit
def _cube(x: tl.tensor) -> tl.tensor:
    return times(times(x, x), x)


@jit
def _inverse_square(x: tl.tensor) -> tl.tensor:
    return inverse(times(x, x))


_PRODUCTS: dict[float, object] = {2: _square, 3: _cube, -2: _inverse_square}
_ROOTS = {0.5: root, -0.5: inverse_root, -1: inverse}


@pointwise(
    "pow",
    "pow.Tensor_Scalar pow_.Scalar pow.Tensor_Scalar_out"
    " pow.Tensor_Tensor pow_.Tensor pow.Tensor_Tensor_out",
    falls_back_on="integer results, but for squares and cubes",
)
def pow_(input: Operand, exponent: Operand) -> Formula:
    if isinstance(exponent, Input):
        return Formula(
            _power, (input, exponent), promote(input, exponent, among=FLOATS), casts=True
        )
    dtype = promote(input, exponent, among=NUMBERS if exponent in (2, 3) else FLOATS)
    if exponent in _PRODUCTS:
        widens = not (dtype in HALVES and rounds_each_step(input))
        return Formula(_PRODUCTS[exponent], (input,), dtype, widens=widens, converts_first=True)
    if exponent in _ROOTS:
        return Formula(_ROOTS[exponent], (input,), dtype, converts_first=True)
    return Formula(_power, (input,), dtype, (rounded(exponent, dtype),), converts_first=True)


@jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return smaller(larger(x, low), high)


@pointwise("clamp", "clamp clamp_ clamp.out clamp.Tensor clamp_.Tensor clamp.Tensor_out")
def clamp(input: Input, low: Operand | None = None, high: Operand | None = None) -> Formula:
    if low is not None:
        return _limit(larger, input, low) if high is None else _limit(_clamp, input, low, high)
    if high is None:
        raise Decline("there is no bound")
    return _limit(smaller, input, high)


def _with_bounds(name: str) -> str:
    return f"{name} {name}_ {name}.out {name}.Tensor {name}_.Tensor {name}.Tensor_out"


@pointwise("clamp_min", _with_bounds("clamp_min"))
def clamp_min(input: Input, low: Operand) -> Formula:
    return _limit(larger, input, low)


@pointwise("clamp_max", _with_bounds("clamp_max"))
def clamp_max(input: Input, high: Operand) -> Formula:
    return _limit(smaller, input, high)


def _limit(function: object, input: Input, *bounds: Operand) -> Formula:
    dtype = promote(input, *bounds, among=NUMBERS)
    numbers = tuple([rounded(each, dtype) for each in bounds if not isinstance(each, Input)])
    if not numbers:
        return Formula(function, (input, *bounds), dtype, casts=True)
    if len(numbers) < len(bounds):
        raise Decline("one bound is a tensor and one a number")
    if any([each != each for each in numbers]):
        raise Decline("PyTorch's devices treat a bound of NaN in different ways")
    return Formula(function, (input,), dtype, numbers, converts_first=True)
