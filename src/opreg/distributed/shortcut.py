"""Dispatch and combine on one rank, for ordinary arguments that need no gradient.

A small batch is all host time, and the general path spends half of that on layers that one rank
does not need. These return None for anything else, which that path then serves or refuses.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.direct import moe_reference as reference
from opreg.direct.custom_op import FLOATS, INDICES
from opreg.direct.dispatch import is_plain, needs_grad, run
from opreg.distributed.channel import is_capturing


def dispatch(x: Any, ids: Any, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """In exact mode: the rows, their tally, and the route's slots and sources."""
    if not (
        is_plain((x, ids), None)
        and not needs_grad((x,))
        and x.dtype in FLOATS
        and ids.dtype in INDICES
        and x.ndim == 2 == ids.ndim
        and x.shape[0] == ids.shape[0]
        and x.numel()
        and ids.numel()
        and x.device == ids.device
        and not is_capturing(x)
    ):
        return None
    x, ids = x.contiguous(), ids.contiguous()
    sort: Any = reference.sort
    sources, slots, tally = run("moe_sort", sort, ids, ids, experts, 1, True)
    unused, outside, repeated = tally.tolist()[experts:]
    if outside or repeated:
        return None
    if unused:
        sources = sources[:-unused]
    return run("moe_permute", reference.permute, x, x, slots, sources), tally, slots, sources


def combine(y: Any, weights: Any, slots: Tensor, sources: Tensor) -> Tensor | None:
    if not (
        is_plain((y, weights), None)
        and not needs_grad((y, weights))
        and y.dtype in FLOATS
        and weights.dtype is torch.float32
        and y.ndim == 2
        and y.shape[0] == sources.shape[0]
        and y.numel()
        and weights.shape == slots.shape
        and y.device == weights.device == slots.device
    ):
        return None
    y, weights = y.contiguous(), weights.contiguous()
    return run("moe_unpermute", reference.unpermute, y, y, slots, sources, weights)
