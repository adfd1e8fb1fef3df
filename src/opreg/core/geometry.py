"""Shape and stride arithmetic for planners."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch

from opreg.core.plan import Decline, TensorSpec
from opreg.core.symbols import Code, step

# A dimension's size, and its stride in each tensor. Lists of these run innermost first.
Dim = tuple[int, tuple[int, ...]]
Divider = tuple[int, int, int]

VECTOR_BYTES = 16

# Kernels that only move data see integers of the same width: every dtype works, bit for bit.
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def cdiv(total: int, part: int) -> int:
    return (total + (part - 1)) // part


def gcd(first: int = 0, *others: int) -> int:
    """`math.gcd`, which a trace can follow."""
    for other in others:
        if type(first) is int and type(other) is int:
            first = math.gcd(first, other)
        elif first is not other and (type(first) is not int or first != 1):
            first = step(Code.GCD, math.gcd, first, other)
    return first


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def dense_strides(shape: Sequence[int], order: Iterable[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps. `order` lists dims innermost first; the default is row-major."""
    strides = [0] * len(shape)
    due = 1
    for dim in range(len(shape) - 1, -1, -1) if order is None else order:
        strides[dim] = due
        due *= shape[dim] or 1
    return tuple(strides)


def dense_like(tensor: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """A new row-major tensor of `shape`, with `tensor`'s dtype and device."""
    return TensorSpec(shape, dense_strides(shape), tensor.dtype, tensor.device, 0, True)


def wrap_dim(dim: int, tensor: TensorSpec) -> int:
    rank = len(tensor.shape) or 1
    if not -rank <= dim < rank:
        raise Decline("dim is out of range")
    return dim % rank


def memory_order(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """Dims, innermost first, as `TensorIterator` sorts them. A stride of 0 has no say."""

    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    order = list(range(len(shape) - 1, -1, -1))
    for moving in range(1, len(shape)):
        for other in range(moving - 1, -1, -1):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order


def merge_dims(dims: Iterable[Dim]) -> list[Dim]:
    """Drop dims of size 1, and join neighbours that every tensor walks as one."""
    merged: list[Dim] = []
    for size, strides in dims:
        if size == 1:
            continue
        if merged:
            inner_size, inner = merged[-1]
            if strides == tuple([inner_size * stride for stride in inner]):
                merged[-1] = (inner_size * size, inner)
                continue
        merged.append((size, strides))
    return merged


def is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether an element's offset equals its flat position. Dims run innermost first."""
    due = 1
    for size, stride in zip(sizes, strides):
        if stride != due:
            return False
        due *= size
    return True


def is_aligned(tensor: TensorSpec, elements: int, *counts: int) -> bool:
    """Whether the tensor's address and all `counts` are multiples of `elements`."""
    width = min(VECTOR_BYTES, elements * tensor.dtype.itemsize)
    return tensor.misalignment % width == 0 and gcd(elements, *counts) == elements


def divider(size: int, wide: bool) -> Divider:
    """`size`, with the multiplier and shift by which `lanes.divide` divides by it.

    Granlund and Montgomery's round-up method, exact for every non-negative signed value.
    """
    multiplier = step(Code.RECIPROCAL, _reciprocal, size, 64 if wide else 32)
    return size, multiplier, (size - 1).bit_length()


def _reciprocal(size: int, bits: int) -> int:
    multiplier = ((next_power_of_two(size) - size) << bits) // size + 1
    return multiplier - (multiplier >> bits - 1 << bits)  # kernels take signed scalars


def dividers(sizes: Sequence[int], wide: bool) -> tuple[Divider, ...]:
    """The `shape` argument of `lanes.unravel`, which never divides by the outermost size."""
    return (*map(divider, sizes[:-1], repeat(wide)), (sizes[-1], 0, 0))
