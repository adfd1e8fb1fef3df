"""What is kept of a call: everything that a planner sees, and no tensor's values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal

import torch

from opreg.core.plan import TensorSpec


@dataclass(frozen=True, slots=True)
class RecordedTensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # bytes past a 16-byte boundary
    on_host: bool = False  # a CPU tensor among the device's

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def spec(self, device: torch.device) -> TensorSpec:
        """As a planner would see it, in a call on `device`."""
        place = torch.device("cpu") if self.on_host else device
        dims = zip(self.shape, self.strides, row_major(self.shape))
        dense = 0 in self.shape or all(size == 1 or ours == its for size, ours, its in dims)
        return TensorSpec(self.shape, self.strides, self.dtype, place, self.misalignment, dense)


@dataclass(frozen=True, slots=True)
class RecordedCall:
    """Calls that were alike in everything but their tensors' values."""

    op: str
    overload: str  # of aten, such as `add_.Tensor`; empty for a direct call
    args: Sequence[Any]  # as the router got them, with a `RecordedTensor` for each tensor
    kwargs: dict[str, Any] = field(default_factory=dict)
    count: int = 1
    similar: int = 0  # of `count`: calls with other sizes or numbers, folded into this one
    path: Literal["triton", "native"] = "triton"
    reason: str = ""
    shape_class: str = ""  # empty where no kernel ran
    deterministic: bool = False
    default_dtype: torch.dtype = torch.float32

    @property
    def tensors(self) -> list[RecordedTensor]:
        values = leaves([*self.args, *self.kwargs.values()])
        return [value for value in values if type(value) is RecordedTensor]

    @property
    def bytes(self) -> int:
        """Of one call's arguments."""
        return sum(tensor.bytes for tensor in self.tensors)

    def arguments(self, make: Callable[[RecordedTensor], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with what `make` gives in place of each tensor."""

        def convert(value: Any) -> Any:
            return make(value) if type(value) is RecordedTensor else value

        keywords = dict(zip(self.kwargs, map_leaves(convert, self.kwargs.values())))
        return map_leaves(convert, self.args), keywords

    def identity(self) -> str:
        """Equal for calls that differ only in their counts. As text, 1, 1.0 and True differ."""
        return repr(replace(self, count=0, similar=0))


@dataclass(frozen=True)
class Workload:
    calls: Sequence[RecordedCall] = ()
    backend: str = ""  # where it was recorded, if that is known
    device: str = ""


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is list:
            yield from leaves(value)
        else:
            yield value


def map_leaves(function: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    return [
        map_leaves(function, value) if isinstance(value, list | tuple) else function(value)
        for value in values
    ]


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def add_up(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    """One of each distinct call, with the sum of its counts."""
    distinct: dict[str, RecordedCall] = {}
    for call in calls:
        identity = call.identity()
        if (known := distinct.get(identity)) is not None:
            call = replace(
                call, count=known.count + call.count, similar=known.similar + call.similar
            )
        distinct[identity] = call
    return list(distinct.values())


def merge(workloads: Sequence[Workload]) -> Workload:
    """All of their calls. The back ends and the devices are listed, if they differ."""

    def listed(names: Iterable[str]) -> str:
        return ", ".join(sorted({part for name in names for part in name.split(", ") if part}))

    return Workload(
        add_up(call for workload in workloads for call in workload.calls),
        listed(workload.backend for workload in workloads),
        listed(workload.device for workload in workloads),
    )
