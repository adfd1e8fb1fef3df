"""Run a user's call on the side, into scratch memory, and compare it with native."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.describe import describe, specs_of
from opreg.core.device import CompileError, Device
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.runtime.compare import in_fp64, map_tensors, mismatch, tensors_in
from opreg.runtime.step import Runner

JUNK = 113


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]
    native: Callable[..., Any]
    inplace: bool = False

    @property
    def written(self) -> Tensor | None:
        return self.args[0] if self.inplace else self.kwargs.get("out")

    def writing_to(self, tensor: Tensor) -> Call:
        if self.inplace:
            return self._replace(args=(tensor, *self.args[1:]))
        return self._replace(kwargs=self.kwargs | {"out": tensor})


class Trial:
    """One call, ready to be run on any plan for it. The user's tensors are only read, and results
    are compared on the CPU, which is always trusted.
    """

    def __init__(self, call: Call, device: Device, result: TensorSpec, exact: bool) -> None:
        self._call, self._device, self._exact = call, device, exact
        offset = result.misalignment // result.dtype.itemsize
        memory = torch.empty(offset + result.span, dtype=result.dtype, device=result.device)
        self.scratch = memory.as_strided(result.shape, result.strides, offset)
        args = (self.scratch.copy_(call.args[0]), *call.args[1:]) if call.inplace else call.args
        self._inputs = (*args, *[value for name, value in call.kwargs.items() if name != "out"])

        kwargs = call.kwargs | {"out": self.scratch} if "out" in call.kwargs else call.kwargs
        self.natively = partial(call.native, *args, **kwargs)
        # Native goes first: it raises on bad input, which is no fault of a kernel's.
        self._expected = tensors_in(_on_host(self.natively()))
        first = self._expected[0]
        if call.inplace:
            self._start = _on_host(call.args[0])
        else:  # every element starts out wrong, or a kernel that writes nothing could pass
            self._start = (_bytes(first) ^ 1).view(first.dtype).view(first.shape)

    @property
    def is_telling(self) -> bool:
        """A kernel can get all zeros right by accident, and warm-up runs often consist of them.
        So it can where an in-place call changes nothing.
        """
        expected = _bytes(self._expected[0])
        only_fills = self._call.inplace and len(tensors_in(self._inputs)) == 1
        return (only_fills or bool(expected.any())) and not expected.equal(_bytes(self._start))

    def runner(self, plan: Plan) -> Callable[[], Any]:
        return self._bind(plan, self._device.empty)

    def passes(self, plan: Plan) -> bool:
        run = self._bind(plan, self._junk)
        self.scratch.copy_(self._start)
        try:
            ours = tensors_in(_on_host(run()))
        except (Decline, CompileError, torch.OutOfMemoryError):
            raise
        except Exception:  # a fork may load its binary only at the first launch
            return False
        if list(map(_kind, ours)) != list(map(_kind, self._expected)):
            return False
        if all(_bytes(a).equal(_bytes(b)) for a, b in zip(ours, self._expected)):
            return True
        if ours[0].is_floating_point() and ours[0].itemsize == 1:  # the CPU has no fp8 arithmetic
            return False
        source = _on_host(self._call.args[0]) if len(ours) > 1 else ours[0]
        return mismatch(ours, self._expected, self._exact, source, lambda: self._precise) is None

    def _bind(self, plan: Plan, empty: Callable[..., Tensor]) -> Callable[[], Any]:
        tensors: list[TensorSpec] = []
        addresses: list[int] = []
        specs_of((*self._inputs, self.scratch), tensors)
        describe((*self._inputs, self.scratch), addresses)
        if self._call.inplace:
            tensors[-1] = tensors[0]
        ready = Runner(plan, self._device, tensors)
        ready.empty = empty
        return lambda: ready.run(list(addresses), self.scratch)

    def _junk(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Fresh memory may still hold the right answer, from native or from another kernel."""
        junk = torch.full(shape, JUNK, device="cpu").to(dtype)
        return self._device.empty(shape, strides, dtype).copy_(junk)

    @cached_property
    def _precise(self) -> Any:
        """The call in fp64, as native may be the less accurate one."""
        args, kwargs = in_fp64(_on_host((self._call.args, self._call.kwargs)))
        try:
            return self._call.native(*args, **kwargs)
        except RuntimeError:  # the CPU lacks the op, or an argument asks for half precision
            return self._expected


def _on_host(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
