"""What the logits of a step are made of, and whether that is still as it was."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from opreg.blocks.references import matmul_dtype
from opreg.core.torch_private import version_of

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Projection:
    """The hidden states, the head's weight and bias, and the settings of the forward."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None
    ) -> None:
        self.hidden, self.weight, self.bias, self.softcap = hidden, weight, bias, softcap
        self.dtype = matmul_dtype(weight)
        # Fused optimizers and writes through `.data` leave no trace but in the values.
        self.checksums = self.checksums_now()
        self.marks = None if is_compiling() else self._marks_now()
        self.copy: tuple[Tensor, Tensor | None] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.hidden.shape[:-1], self.checksums[0].shape[0]

    def logits(self) -> Tensor:
        weight, bias = self.copy or (self.weight, self.bias)
        logits = _linear(self.hidden, weight, bias, self.dtype)
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def copy_head(self) -> None:
        """For a head that is freed after the forward."""
        bias = None if self.bias is None else self.bias.detach().clone()
        self.copy = self.weight.detach().clone(), bias

    def drop_copy_at_backward_of(self, loss: Tensor) -> None:
        """By when the head has been gathered again. Memory is then at its peak."""
        if self.copy is not None and loss.requires_grad and not is_compiling():
            me = weakref.ref(self)
            loss.register_hook(lambda _: setattr(me(), "copy", None) if me() else None)

    def is_intact(self) -> bool:
        if self.copy is not None:
            return self.marks is None or self.marks[0] == version_of(self.hidden)
        if self.marks not in (None, self._marks_now()):
            return False
        for each in self._head():  # which may have been freed or moved
            if each.device != self.hidden.device or each.untyped_storage().nbytes() < each.nbytes:
                return False
        # A capture cannot read the device. The steps that warm it up have been checked.
        return self._is_captured() or all(map(torch.equal, self.checksums, self.checksums_now()))

    def checksums_now(self) -> list[Tensor]:
        return [_checksum(each.detach()) for each in self._head()]

    def _head(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def _marks_now(self) -> list[Any]:
        """The last tells a read after a replay, which would be stale after the next one."""
        tracked = [each for each in (self.hidden, *self._head()) if not each.is_inference()]
        return [*map(version_of, tracked), self._is_captured()]

    def _is_captured(self) -> bool:
        return self.hidden.is_cuda and torch.cuda.is_current_stream_capturing()


def _checksum(x: Tensor) -> Tensor:
    """The sum of each row's bits, which is the same in any order."""
    is_even = (x.shape[-1] * x.element_size()) % 8 == 0 and x.is_contiguous()
    is_wide = is_even and (is_compiling() or x.storage_offset() * x.element_size() % 8 == 0)
    return x.view(_WORDS[8 if is_wide else x.element_size()]).sum(-1)


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        return functional.linear(hidden.to(dtype), weight.to(dtype), bias)


def gradients(
    grad: Tensor, saved: tuple[Any, ...], softcap: float | None, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Of the hidden states, weight and bias in `saved`, from that of the logits."""
    hidden, weight, bias = saved
    if softcap is not None:
        tanh = (_linear(hidden, weight, bias, grad.dtype) / softcap).tanh()
        grad = torch.ops.aten.tanh_backward(grad, tanh)
    rows = grad.flatten(0, -2)
    with torch.autocast(grad.device.type, enabled=False):
        return (
            grad @ weight.to(grad.dtype) if needed[0] else None,
            rows.T @ hidden.flatten(0, -2).to(grad.dtype) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )
