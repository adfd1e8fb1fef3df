"""The hot path: describe a call, look up its step, and run that or the native kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.plan import Decline, Resize, TensorSpec
from opreg.core.torch_private import hide_from_dynamo
from opreg.runtime import report
from opreg.runtime.planner import Planner
from opreg.runtime.step import Step

LONG_LIST = 8

# `data_ptr` gives a copy-on-write tensor its own copy. Torch 2.11 has nothing else.
_address_of = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
_has_names = getattr(Tensor, "has_names", None)  # later versions have no named tensors

_ORDINARY_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


class Router:
    """Stands in for one native kernel. Its planner changes with the scope."""

    def __init__(self, planner: Planner, native: Callable[..., Tensor]) -> None:
        self.planner = planner
        self.native = native
        self._native_dtypes = set(_ORDINARY_DTYPES)

    @hide_from_dynamo
    def route(self, *args: Any, **kwargs: Any) -> Tensor:
        planner = self.planner
        addresses: list[int] = []
        try:
            if kwargs:
                key = (*_describe((*args, *kwargs.values()), addresses, planner), *kwargs)
            else:
                key = _describe(args, addresses, planner)
            step = planner.steps.get(key) or self._plan(planner, key, args, kwargs)
            if step.run is not None:
                result = step.run(addresses, kwargs.get("out"))
                if report.logs:
                    report.note(planner.op.name, planner.backend, step, args, kwargs)
                return result
        except Decline as decline:
            step = Step(None, str(decline))
        except Resize as resize:
            shape, strides = resize.result[:2]
            kwargs["out"].resize_(shape).as_strided_(shape, strides)
            return self.route(*args, **kwargs)
        if report.logs:
            report.note(planner.op.name, planner.backend, step, args, kwargs)
        return self.native(*args, **kwargs)

    def _plan(
        self, planner: Planner, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Step:
        tensors: list[TensorSpec] = []
        specs = _specs((*args, *kwargs.values()), key, tensors)
        named = dict(zip(kwargs, specs[len(args) :])) if kwargs else {}
        step = planner.plan(tensors, specs[: len(args)], named)
        dtypes = {tensor.dtype for tensor in tensors}
        if step.run is not None and not dtypes <= self._native_dtypes:
            # Support for fp8 and its like varies by op, device and version. Where PyTorch has
            # none, this raises its error.
            self.native(*args, **kwargs)
            self._native_dtypes |= dtypes
        planner.remember(key, step, len(tensors))
        return step


def _describe(values: Sequence[Any], addresses: list[int], planner: Planner) -> tuple[Any, ...]:
    """The values' part of a cache key, with a bare tuple for each `TensorSpec`: it costs less."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            if _has_names is not None and _has_names(value):
                raise Decline("a tensor has named dims")
            address = _address_of(value)
            addresses.append(address)
            key.append((value.shape, value.stride(), value.dtype, value.device, address & 15))
        elif type(value) is list:
            if len(value) > LONG_LIST and planner.op.triage and not planner.force:
                planner.op.triage(planner.target(value[0].device), value)
            key.append(_describe(value, addresses, planner))
        else:
            key.append(value)
    return tuple(key)


def _specs(values: Sequence[Any], key: Sequence[Any], tensors: list[TensorSpec]) -> list[Any]:
    """The values as a planner sees them, from their description."""
    specs = []
    for value, described in zip(values, key):
        if isinstance(value, Tensor):
            described = tuple.__new__(TensorSpec, described)
            tensors.append(described)
        elif type(value) is list:
            described = _specs(value, described, tensors)
        specs.append(described)
    return specs
