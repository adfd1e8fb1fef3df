"""Make a user's call on the side, natively or on a kernel. The user's tensors are only read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import Generator, Tensor

from opreg.core.describe import describe, specs_of
from opreg.core.device import Device
from opreg.core.memory import is_out_of_memory
from opreg.core.op import Op
from opreg.core.plan import Plan, TensorSpec
from opreg.core.tensors import map_tensors, tensors_in
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning
from opreg.runtime.prepared import Prepared

JUNK = 113


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]
    native: Callable[..., Any]
    inplace: bool = False

    @property
    def written(self) -> Any:
        """As `Prepared.run` takes it."""
        if self.inplace:
            return tensors_in(self.args) if type(self.args[0]) is list else self.args[0]
        return self.kwargs.get("out")

    @property
    def generator(self) -> Generator | None:
        return self.kwargs.get("generator")

    def writing_to(self, tensor: Tensor) -> Call:
        if self.inplace:
            return self._replace(args=(tensor, *self.args[1:]))
        return self._replace(kwargs=self.kwargs | {"out": tensor})

    def natively(self) -> Any:
        return self.native(*self.args, **self.kwargs)

    def mismatch(self, op: Op, ours: Any, native: Any) -> str | None:
        rerun = rerunning(self.native, self.args, self.kwargs)
        return mismatch(ours, native, self.args, rerun, op.exact, op.ambiguous, op)

    def on_host(self, device: Device) -> Call:
        """With copies of its tensors on the CPU. What the CPU lacks still runs on the device."""

        def native(*args: Any, **kwargs: Any) -> Any:
            try:
                return self.native(*args, **kwargs)
            except RuntimeError as error:
                dtypes = {tensor.dtype for tensor in tensors_in([args, *kwargs.values()])}
                if is_out_of_memory(error) or dtypes.intersection(device.limits.lacks):
                    raise
            on_device = partial(map_tensors, lambda tensor: tensor.to(device.device))
            return self.native(*on_device(args), **on_device(kwargs))

        return Call(on_host(self.args), on_host(self.kwargs), native, self.inplace)


def on_host(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


def run_planned(
    plan: Plan, device: Device, call: Call, out: Tensor, empty: Callable[..., Tensor]
) -> Callable[[], Any]:
    """A function that runs the plan into `out`, which in an in-place call is its first tensor."""
    inputs = (*call.args, *[value for name, value in call.kwargs.items() if name != "out"], out)
    tensors: list[TensorSpec] = []
    addresses: list[int] = []
    specs_of(inputs, tensors)
    describe(inputs, addresses)
    if call.inplace:
        tensors[-1] = tensors[0]
    prepared = Prepared(plan, device, tensors)
    prepared.empty = empty
    return lambda: prepared.run(list(addresses), out)


class Routed(NamedTuple):
    """A call that the router was about to give to a kernel."""

    call: Call
    prepared: Prepared
    addresses: list[int]

    @property
    def device(self) -> Device:
        return self.prepared.device

    def claim(self) -> None:
        """Raises `Decline` where the real run would."""
        if (written := self.call.written) is not None:
            self.prepared.claim(self.addresses, written)

    def natively(self) -> Any:
        written = self.call.written
        return (self.call if written is None else self.call.writing_to(copy_of(written))).natively()

    def on_kernel(self) -> Any:
        addresses, out = list(self.addresses), None
        if self.call.written is not None:
            out = copy_of(self.call.written)
            if self.call.inplace:
                addresses[0] = out.data_ptr()
        prepared = copy(self.prepared)
        # Fresh memory may still hold the right answer, from an earlier call.
        prepared.empty = lambda *layout: self.device.empty(*layout).fill_(JUNK)  # type: ignore[assignment]
        return prepared.run(addresses, out)


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides and alignment, but no more of the storage than it spans."""
    (spec,) = specs_of([tensor], [])
    if not spec.numel:
        return tensor.new_empty(tensor.shape)
    offset = spec.misalignment // tensor.itemsize
    memory = tensor.new_empty(offset + spec.span)
    memory[offset:] = tensor.as_strided((spec.span,), (1,))
    return memory.as_strided(spec.shape, spec.strides, offset)
