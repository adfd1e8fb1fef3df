"""What a pointwise op says of one call, and PyTorch's rules for its dtypes and Python numbers."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from math import isfinite
from typing import Any, NamedTuple

import torch

from opreg.core import floats
from opreg.core.device import follows_cpu
from opreg.core.plan import Decline, TensorSpec

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}
ANY = FLOATS | BITS


class Input(NamedTuple):
    """A tensor argument, with its position among the call's tensors."""

    position: int
    dtype: torch.dtype
    spec: TensorSpec


Number = bool | int | float
Operand = Input | Number


class Formula(NamedTuple):
    """Each element of the result is `function(*operands, *parameters)`."""

    function: Any  # a `triton.jit` function
    operands: tuple[Operand, ...]  # in the order of PyTorch's iterator, which sets the layout
    dtype: torch.dtype  # operands are rounded to this, and then widened for the function
    parameters: tuple[Number, ...] = ()  # never rounded to `dtype`, and no part of the layout
    result: torch.dtype | None = None  # if not `dtype`
    casts: bool = False  # `out=` may have any dtype that the result can be cast to
    widens: bool = True  # if not, the function gets `dtype` itself
    moves: bool = False  # the function only passes operands on, so it may get their bits
    rounds_numbers: bool = True  # if not, a number among the operands is held like a parameter
    converts_first: bool = False  # PyTorch copies operands to `dtype`, which affects the layout
    clones_first: bool = False  # PyTorch takes two passes, in place on a row-major clone
    selects: bool = False  # the first operand is a mask, which picks the second or else the third
    divides: bool = False  # needs an exact integer quotient or remainder


def promote(*operands: Operand, among: Collection[torch.dtype] = ANY) -> torch.dtype:
    """`torch.result_type`: a 0-dim tensor or a number counts only if it is of a higher kind."""
    tiers: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Input):
            tier, dtype = 0 if operand.spec.shape else 1, operand.dtype
            if dtype not in ANY:
                raise Decline(f"there is no kernel for {dtype}")
        else:
            tier, dtype = 2, _dtype_of(operand)
        found = tiers[tier]
        tiers[tier] = dtype if found is None or found == dtype else _promote_types(found, dtype)
    common, *lesser = [dtype for dtype in tiers if dtype is not None]
    for dtype in lesser:
        if _kind(dtype) > _kind(common):
            common = dtype
    if common not in among:
        raise Decline(f"there is no kernel for {common}")
    return common


def promote_to_float(*operands: Operand) -> torch.dtype:
    dtype = promote(*operands)
    return dtype if dtype in FLOATS else torch.get_default_dtype()


def same_dtype(*operands: Operand, among: Collection[torch.dtype] = FLOATS) -> torch.dtype:
    """For ops that take only tensors, and do not promote them."""
    dtype = promote(*operands, among=among)
    if not all(isinstance(operand, Input) and operand.dtype == dtype for operand in operands):
        raise Decline("the operands' dtypes differ")
    return dtype


_promote_types = cache(torch.promote_types)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype in FLOATS else int(dtype != torch.bool)


def can_cast(source: torch.dtype, to: torch.dtype) -> bool:
    return to in ANY and _kind(source) <= _kind(to)


def _dtype_of(number: Number) -> torch.dtype:
    if isinstance(number, float):
        return torch.get_default_dtype()
    if isinstance(number, int):
        return torch.bool if isinstance(number, bool) else torch.int64
    raise Decline("a scalar is not a real number")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in. Narrow integers wrap when they are stored."""
    if dtype.itemsize == 8:
        return dtype
    return torch.float32 if dtype in FLOATS else torch.int32


_RANGES: dict[torch.dtype, tuple[float, float]] = {
    torch.bool: (0, 1),
    **{dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max) for dtype in INTEGERS},
    **{dtype: (torch.finfo(dtype).min, torch.finfo(dtype).max) for dtype in FLOATS},
}


def check_fits(number: Number, dtype: torch.dtype) -> None:
    """Past a dtype's range PyTorch raises, wraps or saturates, by op and by device."""
    _dtype_of(number)
    low, high = _RANGES[dtype]
    if dtype in FLOATS:
        fits = low <= number <= high or not isfinite(number)
    else:
        fits = low <= number <= high and (isinstance(number, int) or number == int(number))
    if not fits:
        raise Decline(f"a scalar does not fit {dtype}")


def rounded(number: Number, dtype: torch.dtype) -> Number:
    """The nearest value of `dtype`. PyTorch reaches the 16-bit floats through fp32."""
    check_fits(number, dtype)
    return floats.rounded(number, dtype) if dtype in FLOATS else number


def bits_of(number: Number, dtype: torch.dtype) -> int:
    """A value of `dtype` as the signed integer with the same bits, which a kernel can take."""
    if dtype in FLOATS:
        return floats.float_bits(number, dtype)
    return number + 0 if isinstance(number, int) else int(number)


def rounds_each_step(operand: Operand) -> bool:
    """Whether this is a device on which a few of PyTorch's kernels do not widen 16-bit floats."""
    return isinstance(operand, Input) and not follows_cpu(operand.spec.device)
