"""Dispatch and combine on one rank, for ordinary arguments.

A small batch is all host time, and the general path spends half of that on layers that one rank
does not need. These return None for anything else, which that path then serves or refuses.
"""

from __future__ import annotations

from functools import lru_cache
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import FLOATS, INDICES
from opreg.distributed.channel import is_capturing
from opreg.operators.moe.permute import moe_permute
from opreg.operators.moe.sort import moe_sort
from opreg.operators.moe.unpermute import moe_unpermute, unpermute_backward, unpermute_rows
from opreg.runtime.custom_op import run_plainly
from opreg.runtime.direct.dispatch import is_plain, needs_grad


def dispatch(x: Any, ids: Any, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """In exact mode: the rows, their tally, and the route's slots and sources."""
    if not (
        is_plain((x, ids), None)
        and x.dtype in FLOATS
        and ids.dtype in INDICES
        and x.ndim == 2 == ids.ndim
        and x.shape[0] == ids.shape[0]
        and x.numel()
        and ids.numel()
        and (device := x.device) == ids.device
        and not is_capturing(x)
    ):
        return None
    x, ids = x.contiguous(), ids.contiguous()
    sources, slots, tally = run_plainly(moe_sort, ids, experts, 1, True)
    permute = _Permute.apply if needs_grad((x,)) else _permute
    if x.is_cuda:
        # The tally travels while the rows are launched, which saves 8 µs on an H100.
        copy, dead, copied = _mailbox(get_ident(), device, experts)
        copy.copy_(tally, non_blocking=True)
        copied.record(torch.accelerator.current_stream(device.index))
        rows = permute(x, slots, sources)
        copied.synchronize()
    else:
        rows, dead = permute(x, slots, sources), tally[experts:]
    unused, outside, repeated = dead.tolist()
    if outside or repeated:
        return None
    if unused:
        rows, sources = rows[:-unused], sources[:-unused]
    return rows, tally, slots, sources


def combine(y: Any, weights: Any, slots: Tensor, sources: Tensor) -> Tensor | None:
    if not (
        is_plain((y, weights), None)
        and y.dtype in FLOATS
        and weights.dtype is torch.float32
        and y.ndim == 2
        and y.shape[0] == sources.shape[0]
        and y.numel()
        and weights.shape == slots.shape
        and y.device == weights.device == slots.device
    ):
        return None
    unpermute = _Unpermute.apply if needs_grad((y, weights)) else _unpermute
    return unpermute(y.contiguous(), slots, sources, weights.contiguous())


@lru_cache(maxsize=64)
def _mailbox(thread: int, device: torch.device, experts: int) -> tuple[Tensor, Any, torch.Event]:
    """Pinned memory for a tally, an array of its counts of dead slots, and an event."""
    with torch.inference_mode(False):
        copy = torch.empty(experts + 3, dtype=torch.int32, device="cpu", pin_memory=True)
    return copy, copy.numpy()[experts:], torch.Event(device)


def _permute(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    return run_plainly(moe_permute, x, slots, sources)


def _unpermute(y: Tensor, slots: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    return run_plainly(moe_unpermute, y, slots, sources, weights)


# The custom ops have these gradients too, at 80 µs a call.
class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
        ctx.save_for_backward(slots, sources)
        return _permute(x, slots, sources)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return unpermute_rows(grads[0], *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(y, slots, sources, weights)
        return _unpermute(y, slots, sources, weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, Tensor]:
        grad_y, grad_weights = unpermute_backward(grads[0], *ctx.saved_tensors)
        return grad_y, None, None, grad_weights
