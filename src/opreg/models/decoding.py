"""Attention for one new token, without cuDNN.

cuDNN plans each new length, for 60 ms or more on an H100, and each token brings one. PyTorch's flag
for it is shared by all threads, so this calls the kernel that PyTorch would pick next.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention

from opreg.blocks.references import matmul_dtype
from opreg.core import torch_private
from opreg.models.stock import is_own

ALIGNMENT = 8  # in elements, of a head and of a row of the bias


def without_cudnn(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor | None:
    """What `attend` would give, up to its shape, or `None` if the call is left to it."""
    if not _is_plain(attend, q, k, v, mask, options):
        return None
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (each.to(matmul_dtype(each)) for each in (q, k, v))
    if not q.dtype is k.dtype is v.dtype:
        return None
    if mask is not None:
        q = _by_key_head(q, k)
        mask = mask if mask.dtype is torch.bool else mask.to(matmul_dtype(mask))
        if mask.dtype not in (torch.bool, q.dtype):
            return None
    if not torch_private.prefers_cudnn(q, k, v, mask):
        return None
    if mask is None and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True)):
        return torch_private.flash_attention(q, k, v, options["scaling"])
    q = _by_key_head(q, k)
    if not can_use_efficient_attention(SDPAParams(q, k, v, mask, 0.0, False, False)):
        return None
    bias = None if mask is None else _bias(mask, q.dtype).expand(*q.shape[:3], -1)
    return torch_private.efficient_attention(q, k, v, bias, options["scaling"])


def _is_plain(
    attend: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> bool:
    """Whether `attend` would only call PyTorch's attention, and nobody has chosen its kernel."""
    if (
        not is_own(attend, "transformers.integrations.sdpa_attention")
        or torch_private.is_any_attention_ruled_out()
        or torch_private.is_attention_patched()
        or torch.overrides.has_torch_function((q, k, v, mask))
        or torch_private.is_transforming()
        or options["dropout"]
        or q.shape[3] % ALIGNMENT
    ):
        return False
    for name in _other_options(attend).intersection(options):
        if options[name] is not None and options[name] is not False:
            return False
    return mask is None or mask.shape[1:] == (1, 1, k.shape[2])


@cache
def _other_options(attend: Any) -> frozenset[str]:
    """Every name by which it could read an option, such as `softcap`, that changes the result."""
    code = attend.__code__
    names = {name for name in code.co_varnames + code.co_consts if isinstance(name, str)}
    return frozenset(names - {"dropout", "scaling", "is_causal"})


def _by_key_head(q: Tensor, k: Tensor) -> Tensor:
    """The heads that share keys, as the queries of one head. So the keys need no repeating."""
    return q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    length = mask.shape[3]
    rows = (*mask.shape[:3], length + -length % ALIGNMENT)
    if mask.dtype is torch.bool:
        return mask.new_full(rows, -torch.inf, dtype=dtype)[..., :length].masked_fill_(mask, 0)
    return mask.new_empty(rows)[..., :length].copy_(mask)
