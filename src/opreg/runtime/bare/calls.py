"""Make the call that a Python kernel was given again: as it was, or with its tensors elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opreg.core.tensors import map_tensors, tensors_in
from opreg.core.torch_private import aten_overload, schema_of
from opreg.runtime import gate

Arguments = tuple[Sequence[Any], dict[str, Any]]


def call(overload: str, args: Sequence[Any], kwargs: dict[str, Any], kernel: Any = None) -> Any:
    def as_given(parameter: Any, value: Any) -> Any:
        is_wrapped = isinstance(value, int | float) and "Tensor" in str(parameter.type)
        return gate.as_number(value) if is_wrapped else value

    args, kwargs = _changed(overload, as_given, args, kwargs)
    return (kernel or aten_overload(overload))(*args, **kwargs)


def on_meta(overload: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The results' layouts, or `None` where they depend on values. Raises for bad arguments."""

    def hollow(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if tensors_in([args, *kwargs.values()]):
        with suppress(NotImplementedError):
            return call(overload, map_tensors(hollow, args), map_tensors(hollow, kwargs))
    return None


def on_one_device(overload: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    """With what PyTorch lets stay on the CPU, indices and 0-dim inputs, copied to the device."""
    device = next(each.device for each in tensors_in([args, *kwargs.values()]) if not each.is_cpu)

    def moved(parameter: Any, value: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            may_stay = parameter.name == "indices" or not (tensor.dim() or parameter.alias_info)
            if tensor.device != device and not (tensor.is_cpu and may_stay):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but aten::{overload} "
                    f"has `{parameter.name}` on {tensor.device} and another on {device}"
                )
            return tensor.to(device)

        return map_tensors(move, value)

    return _changed(overload, moved, args, kwargs)


def _changed(
    overload: str, change: Callable[[Any, Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
    parameters = schema_of(overload).arguments
    named = {
        each.name: change(each, kwargs[each.name]) for each in parameters if each.name in kwargs
    }
    return list(map(change, parameters, args)), named
