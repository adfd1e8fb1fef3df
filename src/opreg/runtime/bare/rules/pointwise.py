"""Fills, and pointwise ops on the dtypes that the formulas leave out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.core.plan import Decline
from opreg.runtime.bare.rules.table import rule


@rule("zero_")
def zero_(tensor: Tensor) -> Tensor:
    return tensor.fill_(0)


@rule("fill_.Tensor")
def fill_(tensor: Tensor, value: Tensor) -> Tensor:
    if value.dim():
        raise RuntimeError(f"fill_ only supports a 0-dimension value tensor, not {value.dim()}-D")
    return tensor.copy_(value)


@rule("fill_.Scalar")
def fill_by_copy_(tensor: Tensor, value: Any) -> Tensor:
    """For dtypes without a kernel, and numbers that PyTorch wraps around or rejects."""
    return tensor.copy_(torch.full((), value, dtype=tensor.dtype, device="cpu").to(tensor.device))


@rule("floor", "ceil", "trunc", "round")
def whole(input: Tensor) -> Tensor:
    if input.is_floating_point() or input.is_complex():
        raise Decline
    return input.clone()


@rule("isnan")
def isnan(input: Tensor) -> Tensor:
    return input != input


@rule("fmax")
def fmax(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input >= other) | (other != other), input, other)


@rule("fmin")
def fmin(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input <= other) | (other != other), input, other)


@rule("equal")
def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and not (input != other).sum().item()


@rule("pow.Scalar")
def power_of_number(base: Any, exponent: Tensor) -> Tensor:
    return exponent.new_full((), base, dtype=torch.result_type(base, exponent)) ** exponent


@rule("pow.Tensor_Scalar", "pow.Tensor_Tensor")
def integer_power(base: Tensor, exponent: Any) -> Tensor:
    """By squaring. A negative power is 0, but for a base of 1 or -1."""
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype.is_complex:
        raise Decline
    if not isinstance(exponent, Tensor):
        if exponent < 0:
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        exponent = base.new_full((), exponent, dtype=torch.int64)
    base, exponent = torch.broadcast_tensors(base.to(dtype), exponent.long())
    result = ((exponent >= 0) | (base.abs() == 1)).to(dtype)
    for bit in range(int(exponent.abs().amax()).bit_length()):
        result = torch.where(exponent.abs() & 1 << bit != 0, result * base, result)
        base = base * base
    return result


@rule("__lshift__.Scalar", "__lshift__.Tensor")
def shift_left(input: Tensor, other: Any) -> Tensor:
    return input.bitwise_left_shift(other)


@rule("__rshift__.Scalar", "__rshift__.Tensor")
def shift_right(input: Tensor, other: Any) -> Tensor:
    return input.bitwise_right_shift(other)


@rule("hardshrink_backward", "softshrink_backward")
def shrink_backward(gradient: Tensor, input: Tensor, threshold: float) -> Tensor:
    return gradient.masked_fill(input.abs() <= threshold, 0)
