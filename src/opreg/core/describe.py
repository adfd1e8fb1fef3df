"""A call's metadata: as a cache key, and as a planner's arguments."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from opreg.core.plan import TensorSpec

# `data_ptr` gives a copy-on-write tensor its own copy. Torch 2.11 has nothing else.
_address_of = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)


def describe(values: Iterable[Any], addresses: list[int]) -> Hashable:
    """A key that is equal for two calls only if `specs_of` is. Appends each tensor's address."""
    key: list[Any] = []
    for value in values:
        if type(value) is list:
            key.append(describe(value, addresses))
        elif type(value) is float:
            key.append(value.hex())  # as numbers, -0.0 would equal 0.0, and NaN nothing
        elif type(value) is int or not isinstance(value, Tensor):
            key += (type(value), value)
        else:
            addresses.append(address := _address_of(value))
            key += (value.shape, value.stride(), value.dtype, value.device, address & 15)
    return tuple(key)


def specs_of(values: Iterable[Any], found: list[TensorSpec]) -> list[Any]:
    """The values with a `TensorSpec` for each tensor, which is also appended to `found`."""
    specs = []
    for value in values:
        if type(value) is list:
            value = specs_of(value, found)
        elif type(value) is not int and isinstance(value, Tensor):
            misalignment, contiguous = _address_of(value) & 15, value.is_contiguous()
            fields = (
                tuple(value.shape),
                value.stride(),
                value.dtype,
                value.device,
                misalignment,
                contiguous,
            )
            value = tuple.__new__(TensorSpec, fields)  # half the cost of its constructor
            found.append(value)
        specs.append(value)
    return specs


def specs_in(values: Iterable[Any]) -> list[TensorSpec]:
    """In the order that launches count tensors."""
    found = []
    for value in values:
        if type(value) is TensorSpec:
            found.append(value)
        elif type(value) is list:
            found += specs_in(value)
    return found
