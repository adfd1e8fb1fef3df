"""The pointwise primitives that PyTorch's decompositions end in, and that models seldom call."""

from __future__ import annotations

import torch

from opreg.blocks.libdevice import libdevice
from opreg.core.language import jit, tl
from opreg.core.op import Op
from opreg.operators.pointwise.declare import pointwise
from opreg.operators.pointwise.formula import (
    INTEGERS,
    Formula,
    Input,
    Operand,
    promote,
    promote_to_float,
)
from opreg.operators.pointwise.functions import larger, quotient, smaller


def _to_float(name: str, function: object, overloads: str = "") -> Op:
    def describe(*operands: Operand) -> Formula:
        return Formula(function, operands, promote_to_float(*operands), casts=True)

    return pointwise(name, overloads)(describe)


@jit
def _tan(x: tl.tensor) -> tl.tensor:
    return libdevice.tan(x)


@jit
def _asin(x: tl.tensor) -> tl.tensor:
    return libdevice.asin(x)


@jit
def _acos(x: tl.tensor) -> tl.tensor:
    return libdevice.acos(x)


@jit
def _atan(x: tl.tensor) -> tl.tensor:
    return libdevice.atan(x)


@jit
def _sinh(x: tl.tensor) -> tl.tensor:
    return libdevice.sinh(x)


@jit
def _cosh(x: tl.tensor) -> tl.tensor:
    return libdevice.cosh(x)


@jit
def _asinh(x: tl.tensor) -> tl.tensor:
    return libdevice.asinh(x)


@jit
def _acosh(x: tl.tensor) -> tl.tensor:
    return libdevice.acosh(x)


@jit
def _atanh(x: tl.tensor) -> tl.tensor:
    return libdevice.atanh(x)


@jit
def _erfinv(x: tl.tensor) -> tl.tensor:
    return libdevice.erfinv(x)


@jit
def _atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """From the angle in the first octant, as not every vendor's library has a working `atan2`."""
    rise, run, pi = tl.abs(a), tl.abs(b), tl.full((), 3.141592653589793, a.dtype)
    slope = quotient(smaller(rise, run), larger(rise, run))
    angle = libdevice.atan(tl.where(rise == run, (run != 0).to(a.dtype), slope))
    angle = tl.where(rise > run, pi * 0.5 - angle, angle)
    return _copysign(tl.where(_signbit(b), pi - angle, angle), a)


@jit
def _hypot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return libdevice.hypot(a, b)


@jit
def _copysign(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return libdevice.copysign(a, b)


tan = _to_float("tan", _tan)
asin = _to_float("asin", _asin)
acos = _to_float("acos", _acos)
atan = _to_float("atan", _atan)
sinh = _to_float("sinh", _sinh)
cosh = _to_float("cosh", _cosh)
asinh = _to_float("asinh", _asinh)
acosh = _to_float("acosh", _acosh)
atanh = _to_float("atanh", _atanh)
erfinv = _to_float("erfinv", _erfinv)
atan2 = _to_float("atan2", _atan2)
hypot = _to_float("hypot", _hypot)
copysign = _to_float("copysign", _copysign, "copysign.Tensor copysign_.Tensor copysign.out")


@jit
def _signbit(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        x = x.to(tl.int64, bitcast=True)
    elif x.dtype == tl.float32:
        x = x.to(tl.int32, bitcast=True)
    return x < 0


@pointwise("signbit", "signbit signbit.out", matches="bits")
def signbit(input: Input) -> Formula:
    return Formula(_signbit, (input,), promote(input), result=torch.bool)


@jit
def _shift_left(a: tl.tensor, b: tl.tensor, bits: tl.tensor) -> tl.tensor:
    is_within = (b >= 0) & (b < bits)
    return tl.where(is_within, a << tl.where(is_within, b, 0), 0)


@jit
def _shift_right(a: tl.tensor, b: tl.tensor, bits: tl.tensor) -> tl.tensor:
    is_within = (b >= 0) & (b < bits)
    return tl.where(is_within, a >> tl.where(is_within, b, 0), tl.where(a < 0, -1, 0))


def _shift(name: str, function: object) -> Op:
    def describe(input: Operand, other: Operand) -> Formula:
        dtype = promote(input, other, among=INTEGERS)
        return Formula(function, (input, other), dtype, (8 * dtype.itemsize,), casts=True)

    overloads = f"{name}.Tensor {name}_.Tensor {name}.Tensor_out"
    return pointwise(name, overloads, matches="bits")(describe)


bitwise_left_shift = _shift("bitwise_left_shift", _shift_left)
bitwise_right_shift = _shift("bitwise_right_shift", _shift_right)
