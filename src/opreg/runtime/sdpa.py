"""The whole of `scaled_dot_product_attention`, where no patch below autograd will do.

With dropout, under `force`: our kernels drop other weights than PyTorch's, so both passes have to
be ours, even if the backward comes after the scope. Under `invariant`: PyTorch picks one of its
kernels by the call's mask and shape, and may pick one that is made of matmuls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opreg.core.flags import flags
from opreg.core.tensors import PLAIN
from opreg.core.torch_private import aten_overload, hide_from_dynamo
from opreg.runtime import invariance
from opreg.runtime.invariance.guard import is_in_forward, refusal

OVERLOAD = "scaled_dot_product_attention"
OPS = frozenset({"attention", "flash_attention"})  # the scope has to have selected both
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_SIZE = 256


def fits(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    grouped: bool,
) -> bool:
    """Whether the call is valid, and one for our kernels."""
    if mask is not None and (causal or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return False
    if not all(each.dim() == 4 and each.numel() and each.dtype == q.dtype for each in (q, k, v)):
        return False
    return (
        0 <= dropout < 1
        and q.dtype in DTYPES
        and (len(q), q.shape[3], k.shape[:3]) == (len(k), k.shape[3], v.shape[:3])
        and (q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1])
        and max(q.shape[3], v.shape[3]) <= MAX_HEAD_SIZE
    )


def _broadcast(*tensors: Tensor, dims: int) -> list[Tensor]:
    """Along their first `dims`."""
    leading = {each.shape[:dims] for each in tensors}
    if len(leading) == 1:
        return [*tensors]
    shape = torch.broadcast_shapes(*leading)
    return [each.expand(*shape, *each.shape[dims:]) for each in tensors]


@hide_from_dynamo
def attend(
    ours: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if invariance.is_on and q.dim() != 4:  # PyTorch would spell it out, and sum over the padding
        if q.dim() == k.dim() == v.dim() == 3 and not enable_gqa:
            mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
            one_head = q[:, None], k[:, None], v[:, None]
            return attend(ours, *one_head, mask, dropout, causal, scale=scale)[:, 0]
        if is_in_forward():
            raise refusal(f"aten::{OVERLOAD}", "give it four dims, (batch, heads, length, size)")
    elif invariance.is_on and k.dim() == v.dim() == 4:
        q, k, v = _broadcast(q, k, v, dims=1 if enable_gqa else 2)
    is_wanted = invariance.is_on or (dropout and not flags().chooses_attention)
    if is_wanted and type(q) in PLAIN and fits(q, k, v, mask, dropout, causal, enable_gqa):
        if causal and q.shape[2] < k.shape[2]:  # ours aligns the last query and key
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        if not causal or q.shape[2] == k.shape[2]:
            seed = torch.randint(2**62, (1,), device=q.device) if dropout else None
            options = causal, None, scale, None, float(dropout)
            out = ours(q, k, v, mask, None, seed, *[None] * 4, *options)[0]
            return out.contiguous() if q.is_contiguous() else out  # as callers may `view` it
    native = aten_overload(OVERLOAD).decompose
    return native(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
