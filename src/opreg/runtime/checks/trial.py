"""The first-use check, which autotuning shares: try plans on a user's call, in scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opreg.core.device import BARE_TYPES, CompileError, Device
from opreg.core.memory import is_out_of_memory
from opreg.core.op import Op
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.core.tensors import tensors_in
from opreg.runtime.checks.aside import JUNK, Call, on_host, run_planned
from opreg.runtime.checks.compare import stride_mismatch


def subject_of(plan: Plan) -> Hashable:
    """What one check vouches for: the plan's variants, with a result that is row-major or is not.

    A vendor's PyTorch may lay out otherwise the results of calls that share a variant.
    """
    strides = [stride for size, stride in zip(*plan.result[:2]) if size > 1]
    return plan.variants, strides == sorted(strides, reverse=True)


class Trial:
    """One call, ready to be run on any plan for it. Results are compared on the CPU, which is
    always trusted.
    """

    def __init__(self, call: Call, device: Device, result: TensorSpec, op: Op) -> None:
        self._call, self._device, self._op = call, device, op
        offset = result.misalignment // result.dtype.itemsize
        memory = torch.empty(offset + result.span, dtype=result.dtype, device=result.device)
        self.scratch = memory.as_strided(result.shape, result.strides, offset)
        if call.inplace:
            self.scratch.copy_(call.args[0])
        self._aside = call if call.written is None else call.writing_to(self.scratch)
        self.natively = self._aside.natively
        # Native goes first: it raises on bad input, which is no fault of a kernel's.
        native = tensors_in(self.natively())
        self._layouts = [
            torch.empty_strided(each.shape, each.stride(), device="meta") for each in native
        ]
        self._expected = on_host(native)
        first = self._expected[0]
        if call.inplace:
            self._start = on_host(call.args[0])
        else:  # every element starts out wrong, by more than rounding
            flipped = _bytes(first) ^ (1 if first.dtype == torch.bool else 0x55)
            self._start = flipped.view(first.dtype).view(first.shape)

    @property
    def is_conclusive(self) -> bool:
        """A kernel can get all zeros right by accident, and warm-up runs often consist of them.
        So it can where an in-place call changes nothing.
        """
        call, expected = self._call, _bytes(self._expected[0])
        only_fills = call.inplace and len(tensors_in([call.args, *call.kwargs.values()])) == 1
        return (only_fills or bool(expected.any())) and not expected.equal(_bytes(self._start))

    def runner(self, plan: Plan) -> Callable[[], Any]:
        return self._bind(plan, self._device.empty)

    def fault(self, plan: Plan) -> str | None:
        """What is wrong with the plan's kernels, if anything."""
        run = self._bind(plan, self._junk)
        self.scratch.copy_(self._start)
        try:
            found = tensors_in(run())
            ours = on_host(found)
        except Exception as error:  # a fork may build its launcher only at the first launch
            if isinstance(error, Decline | CompileError) or is_out_of_memory(error):
                raise
            if isinstance(error, IndexError):  # a vendor's kernel may let a bad index pass
                self._raise_if_invalid()
            return f"the kernel raised {type(error).__name__}: {error}"
        is_identical = list(map(_kind, ours)) == list(map(_kind, self._expected)) and all(
            _bytes(mine).equal(_bytes(theirs)) for mine, theirs in zip(ours, self._expected)
        )
        if not is_identical:  # only then are the arguments copied
            call = self._call.on_host(self._device)
            if wrong := call.mismatch(self._op, ours, self._expected):
                return wrong
        # An op of opreg's own promises no strides, and its reference has whichever come about.
        promises_strides = self._op.overloads and self._device.device.type not in BARE_TYPES
        return stride_mismatch(found, self._layouts) if promises_strides else None

    def _raise_if_invalid(self) -> None:
        """The error that the CPU has for the call, which then is no fault of the kernel's."""
        with suppress(NotImplementedError):
            self._call.native(*on_host(self._call.args), **on_host(self._call.kwargs))

    def _bind(self, plan: Plan, empty: Callable[..., Tensor]) -> Callable[[], Any]:
        return run_planned(plan, self._device, self._aside, self.scratch, empty)

    def _junk(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Fresh memory may still hold the right answer, from native or from another kernel."""
        junk = torch.full(shape, JUNK, device="cpu").to(dtype)
        return self._device.empty(shape, strides, dtype).copy_(junk)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
