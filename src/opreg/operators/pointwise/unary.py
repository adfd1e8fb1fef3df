"""Math on one operand."""

from __future__ import annotations

from collections.abc import Collection

import torch

from opreg.blocks.activations import logistic
from opreg.blocks.libdevice import libdevice, precise_exp
from opreg.core.language import jit, tl
from opreg.core.op import Op
from opreg.operators.pointwise.declare import pointwise
from opreg.operators.pointwise.formula import (
    FLOATS,
    NUMBERS,
    Formula,
    Input,
    promote,
    promote_to_float,
)
from opreg.operators.pointwise.functions import inverse, inverse_root, root, truncated


def _to_float(name: str, function: object) -> Op:
    """An op that gives the default dtype for integers."""

    def describe(input: Input) -> Formula:
        return Formula(function, (input,), promote_to_float(input), casts=True)

    return pointwise(name)(describe)


def _keeping_dtype(
    name: str, function: object, dtypes: Collection[torch.dtype], overloads: str = ""
) -> Op:
    def describe(input: Input) -> Formula:
        return Formula(function, (input,), promote(input, among=dtypes))

    falls_back_on = "integers" * (dtypes == FLOATS)
    return pointwise(name, overloads, matches="ieee", falls_back_on=falls_back_on)(describe)


@jit
def _negate(x: tl.tensor) -> tl.tensor:
    return x * -1  # `-x` is `0 - x`, which loses the sign of a zero


@jit
def _abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@jit
def _sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@jit
def _floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x)


@jit
def _ceil(x: tl.tensor) -> tl.tensor:
    return tl.ceil(x)


@jit
def _round(x: tl.tensor) -> tl.tensor:
    """Ties go to the even number."""
    size = tl.abs(x)
    below = tl.floor(size)
    is_odd = tl.floor(below * 0.5) * 2 != below
    whole = tl.where((size - below > 0.5) | ((size - below == 0.5) & is_odd), below + 1, below)
    return tl.where(x > 0, whole, tl.where(x < 0, whole * -1, x))


neg = _keeping_dtype("neg", _negate, NUMBERS)
abs_ = _keeping_dtype("abs", _abs, NUMBERS, "abs abs.out")  # in place, PyTorch calls `out=`
sign = _keeping_dtype("sign", _sign, NUMBERS)
floor = _keeping_dtype("floor", _floor, FLOATS)
ceil = _keeping_dtype("ceil", _ceil, FLOATS)
trunc = _keeping_dtype("trunc", truncated, FLOATS)
round_ = _keeping_dtype("round", _round, FLOATS)


@jit
def _exp2(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x)


@jit
def _log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@jit
def _log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x)


@jit
def _sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x)


@jit
def _cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x)


@jit
def _erf(x: tl.tensor) -> tl.tensor:
    return tl.erf(x)


@jit
def _expm1(x: tl.tensor) -> tl.tensor:
    return libdevice.expm1(x)


@jit
def _log10(x: tl.tensor) -> tl.tensor:
    return libdevice.log10(x)


@jit
def _log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x)


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


reciprocal = _to_float("reciprocal", inverse)
sqrt = _to_float("sqrt", root)
rsqrt = _to_float("rsqrt", inverse_root)
sigmoid = _to_float("sigmoid", logistic)
exp = _to_float("exp", precise_exp)
exp2 = _to_float("exp2", _exp2)
log = _to_float("log", _log)
log2 = _to_float("log2", _log2)
sin = _to_float("sin", _sin)
cos = _to_float("cos", _cos)
erf = _to_float("erf", _erf)
expm1 = _to_float("expm1", _expm1)
log10 = _to_float("log10", _log10)
log1p = _to_float("log1p", _log1p)
tanh = _to_float("tanh", _tanh)
