"""Run a user's call on the side, into scratch memory, and compare it with native."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.describe import describe, specs_of
from opreg.core.device import CompileError, Device
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.runtime.step import Runner


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]
    native: Callable[..., Any]
    inplace: bool = False


class Trial:
    """One call, ready to be run on any plan for it. The user's tensors are only read."""

    def __init__(self, call: Call, device: Device, result: TensorSpec, exact: bool) -> None:
        self._device, self._exact = device, exact
        offset = result.misalignment // result.dtype.itemsize
        memory = torch.empty(offset + result.span, dtype=result.dtype, device=result.device)
        self.scratch = memory.as_strided(result.shape, result.strides, offset)
        args = (self.scratch.copy_(call.args[0]), *call.args[1:]) if call.inplace else call.args
        inputs = (*args, *[value for name, value in call.kwargs.items() if name != "out"])
        self._values, self._inplace = (*inputs, self.scratch), call.inplace

        kwargs = call.kwargs | {"out": self.scratch} if "out" in call.kwargs else call.kwargs
        self.natively = partial(call.native, *args, **kwargs)
        # Native goes first: it raises on bad input, which is no fault of a kernel's.
        self._expected = [each.detach().to("cpu", copy=True) for each in results(self.natively())]
        first = self._expected[0]
        # Every element starts out wrong, or a kernel that writes nothing could pass.
        wrong = (_bytes(first) ^ 1).view(first.dtype).view(first.shape)
        self._start = call.args[0] if call.inplace else wrong
        terms = [v for v in inputs if not exact and isinstance(v, Tensor) and v.is_floating_point()]
        self._largest_term = max(map(_largest, terms), default=0.0)

    @property
    def is_telling(self) -> bool:
        """A kernel can get all zeros right by accident, and warm-up runs often consist of them."""
        return bool(_bytes(self._expected[0]).any())

    def runner(self, plan: Plan) -> Callable[[], Any]:
        tensors: list[TensorSpec] = []
        addresses: list[int] = []
        specs_of(self._values, tensors)
        describe(self._values, addresses)
        if self._inplace:
            tensors[-1] = tensors[0]
        ready = Runner(plan, self._device, tensors)
        return lambda: ready.run(list(addresses), self.scratch)

    def passes(self, plan: Plan) -> bool:
        run = self.runner(plan)
        self.scratch.copy_(self._start)
        try:
            ours = [each.cpu() for each in results(run())]
        except (Decline, CompileError, torch.OutOfMemoryError):
            raise
        except Exception:  # a fork may load its binary only at the first launch
            return False
        return all_agree(ours, self._expected, self._exact, self._largest_term)


def results(returned: Any) -> list[Tensor]:
    """The tensors that an op returned, alone or in a tuple."""
    several = isinstance(returned, tuple | list)
    return [each for each in returned if each is not None] if several else [returned]


def all_agree(ours: Any, native: Any, exact: bool, largest_term: float = 0.0) -> bool:
    ours, native = results(ours), results(native)
    pairs = zip(ours, native)
    return len(ours) == len(native) and all(agrees(*pair, exact, largest_term) for pair in pairs)


def agrees(ours: Tensor, native: Tensor, exact: bool, largest_term: float = 0.0) -> bool:
    """Bit for bit if `exact`, or else within rounding. On the CPU, which is always trusted."""
    if (ours.shape, ours.dtype) != (native.shape, native.dtype):
        return False
    ours, native = ours.detach().cpu(), native.detach().cpu()
    if ours.numel() == 0 or torch.equal(_bytes(ours), _bytes(native)):
        return True
    if not ours.is_floating_point() or ours.itemsize == 1:
        return False
    if exact:  # a cast may give a NaN any payload
        same = (ours == native) & (ours.signbit() == native.signbit())
        return bool((same | (ours.isnan() & native.isnan())).all())
    # Another order of summing errs in proportion to the largest term, not to each result.
    rtol, atol = 2 * torch.finfo(ours.dtype).eps, 4e-6 * max(largest_term, _largest(native))
    return bool(torch.isclose(ours, native, rtol, atol, equal_nan=True).all())


def _largest(tensor: Tensor) -> float:
    return tensor.detach().cpu().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
