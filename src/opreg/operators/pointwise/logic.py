"""Comparisons, and logical and bitwise ops."""

from __future__ import annotations

import torch

from opreg.core.language import jit, tl
from opreg.core.op import Op
from opreg.operators.pointwise.declare import pointwise
from opreg.operators.pointwise.formula import BITS, Formula, Input, Operand, promote


def _predicate(name: str, overloads: str, function: object) -> Op:
    def describe(*operands: Operand) -> Formula:
        return Formula(function, operands, promote(*operands), result=torch.bool, casts=True)

    return pointwise(name, overloads, matches="bits")(describe)


def _comparison(name: str, function: object) -> Op:
    forms = [f"{name}.{kind} {name}_.{kind} {name}.{kind}_out" for kind in ("Tensor", "Scalar")]
    return _predicate(name, " ".join(forms), function)


def _logical(name: str, function: object) -> Op:
    return _predicate(name, f"{name} {name}.out", function)  # in place, PyTorch calls `out=`


def _bitwise(name: str, function: object) -> Op:
    def describe(input: Operand, other: Operand) -> Formula:
        return Formula(function, (input, other), promote(input, other, among=BITS), casts=True)

    return pointwise(name, f"{name}.Tensor {name}_.Tensor {name}.Tensor_out", matches="bits")(
        describe
    )


@jit
def _equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a == b


@jit
def _unequal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a != b


@jit
def _less(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a < b


@jit
def _at_most(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a <= b


@jit
def _greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a > b


@jit
def _at_least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a >= b


eq = _comparison("eq", _equal)
ne = _comparison("ne", _unequal)
lt = _comparison("lt", _less)
le = _comparison("le", _at_most)
gt = _comparison("gt", _greater)
ge = _comparison("ge", _at_least)


@jit
def _both(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) & (b != 0)


@jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) | (b != 0)


@jit
def _just_one(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) ^ (b != 0)


@jit
def _is_zero(x: tl.tensor) -> tl.tensor:
    return x == 0


logical_and = _logical("logical_and", _both)
logical_or = _logical("logical_or", _either)
logical_xor = _logical("logical_xor", _just_one)
logical_not = _logical("logical_not", _is_zero)


@jit
def _and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@jit
def _or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@jit
def _xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a ^ b


@jit
def _invert(x: tl.tensor) -> tl.tensor:
    return ~x


bitwise_and = _bitwise("bitwise_and", _and)
bitwise_or = _bitwise("bitwise_or", _or)
bitwise_xor = _bitwise("bitwise_xor", _xor)


@pointwise("bitwise_not", matches="bits")
def bitwise_not(input: Input) -> Formula:
    dtype = promote(input, among=BITS)
    return Formula(_is_zero if dtype == torch.bool else _invert, (input,), dtype)
