"""What a planner is given, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch

Config = Mapping[str, Any]
Pointers = tuple[int | tuple[int, ...], ...]
Scalars = tuple[Any, ...]  # integers and floats, or tuples of them

# A launch names its pointers by position among the call's tensors; these two count from the end.
OUT = -1
TABLE = -2


def extra(number: int) -> int:
    """The position of `Plan.extras[number]`."""
    return TABLE - 1 - number


# Short of 2**31, so that the masked lanes of a last block cannot wrap either.
INT32_LIMIT = 2**31 - 2**24


class TensorSpec(NamedTuple):
    """All that a planner may know of a tensor. The plan cache's key holds the same."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # bytes past a 16-byte boundary
    contiguous: bool = False  # known to be row-major without gaps: a shortcut, as strides tell too

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first that the tensor touches to the last."""
        if self.contiguous:
            return prod(self.shape)
        shape, strides = self.shape, self.strides
        return 0 if 0 in shape else sum(map(mul, shape, strides)) - sum(strides) + 1


class Launch(NamedTuple):
    """One kernel launch. Without `names`, the kernel takes `pointers`, then `scalars`, then its
    constexprs. A float is an fp32 there. `launching.launch` makes one from ordinary arguments.
    """

    kernel: Any
    programs: Any  # their number, or a grid of up to three dims
    pointers: Pointers
    dtypes: tuple[torch.dtype, ...]  # what each pointer points to
    scalars: Scalars
    constants: dict[str, Any]  # constexprs and launch options, in a fixed order for a kernel
    wide: bool  # integers are int64, not int32
    buffer_bytes: int = 0  # of on-chip memory, as the planner estimates it
    names: tuple[str, ...] = ()  # of the parameters that `pointers` and `scalars` are for
    multiples: tuple[str, ...] = ()  # those that the compiler may take for multiples of 16

    @property
    def variant(self) -> tuple[Any, ...]:
        """What selects a compiled kernel. Sizes and strides never do."""
        forms = _form(self.pointers), _form(self.scalars), self.names, self.multiples
        constants = map(_as_key, self.constants.values())
        return (self.kernel.fn, self.dtypes, self.wide, *constants, *forms)


def _as_key(constant: Any) -> Any:
    if isinstance(constant, bool | float):
        return repr(constant)  # or 1, 1.0 and True would be one key, as would 0.0 and -0.0
    if type(constant) is tuple:
        return tuple(map(_as_key, constant))
    # A jit function's hash reads `triton.language`, which an interpreted launch patches.
    return getattr(constant, "fn", constant)


def _form(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [_form(each) if type(each) is tuple else isinstance(each, float) for each in values]
    )


class PointerTable(NamedTuple):
    """Uploaded on each call: the int64 addresses of `tensors`, followed by `tail`."""

    tensors: Sequence[int]
    tail: bytes


class Plan(NamedTuple):
    """How to run every call that has the same metadata. An empty result needs no launch."""

    result: TensorSpec
    launches: tuple[Launch, ...] = ()
    shape_class: str = ""
    size: int = 0  # bytes, as the class's `native_below` and `native_above` count them
    table: PointerTable | None = None
    extras: tuple[TensorSpec | None, ...] = ()  # allocated on each call on their device, not zeroed
    returned: int = 0  # how many of them follow the result in a tuple; the rest are scratch
    elementwise: bool = False  # so an input may be the very tensor that is written
    integers: tuple[int, ...] = ()  # among an overload's results, whose schema says where
    seed: int | None = None  # the number of an int64 extra that each call fills with random bits
    updates: int = 0  # in place on lists: so many of the call's first tensors are written...
    counts_versions: bool = False  # ...and their version counters advance

    @property
    def variants(self) -> tuple[Any, ...]:
        return tuple([launch.variant for launch in self.launches])

    def located(self, tensors: Sequence[TensorSpec], written: TensorSpec | None) -> Plan:
        """With a position for each pointer that a launch gives as a `TensorSpec`."""
        if not any([launch.names for launch in self.launches]):
            return self
        positions = {id(spec): extra(number) for number, spec in enumerate(self.extras)}
        positions |= {id(spec): position for position, spec in enumerate(tensors)}
        if positions.get(id(self.result), OUT) >= 0 and self.result is not written:
            raise TypeError("the plan's result is an input; make a new one with dense_like")
        positions[id(self.result)] = OUT
        launches = []
        for launch in self.launches:
            given: tuple[Any, ...] = launch.pointers  # `launching` leaves specs among them
            for name, each in zip(launch.names, given):
                if type(each) is TensorSpec and id(each) not in positions:
                    raise TypeError(f"{name} is no argument of the call, nor in the plan")
            pointers = [positions[id(p)] if type(p) is TensorSpec else p for p in given]
            launches.append(launch._replace(pointers=tuple(pointers)))
        return self._replace(launches=tuple(launches))


class Decline(Exception):
    """Sends a call to the native kernel. The message is the reason that `record()` shows."""


class Resize(Exception):
    """Asks for the call to be planned again, as if its empty `out=` had the result's layout."""

    def __init__(self, result: TensorSpec) -> None:
        self.result = result


def destination(result: TensorSpec, out: TensorSpec | None) -> TensorSpec:
    """The tensor that the kernel writes: the caller's `out=`, or else a new one."""
    if out is None:
        return result
    if out.shape != result.shape:
        if out.numel == 0:
            raise Resize(result)
        raise Decline("out has another shape than the result")
    reach = 0
    for stride, size in sorted(zip(out.strides, out.shape)):
        if size > 1 and stride <= reach:
            raise Decline("elements of out may share memory")
        reach += (size - 1) * stride
    return out
