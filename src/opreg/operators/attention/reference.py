"""`fused.attention` in plain PyTorch, and the checks on its arguments. It holds all the scores."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.blocks.references import (
    FLOATS,
    INDICES,
    need_one_device,
    need_shape,
    need_tensor,
    widened,
)
from opreg.operators.attention.tiles import DROPOUT_BITS, MULTIPLIERS

_OP = "attention"


class Arguments(NamedTuple):
    """Those of the op `attention`, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    seed: Tensor | None = None
    cu_queries: Tensor | None = None
    cu_keys: Tensor | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0

    @property
    def factor(self) -> Any:
        return max(self.q.shape[3], 1) ** -0.5 if self.scale is None else self.scale


TENSORS = Arguments._fields.index("causal")


def check(a: Arguments) -> None:
    q, k, v = a[:3]
    for name, heads in zip(("query", "key", "value"), a):
        need_tensor(_OP, name, heads, ("batch", "heads", "tokens", "size"), FLOATS)
    if k.dtype != q.dtype or v.dtype != q.dtype:
        dtypes = f"{q.dtype}, {k.dtype} and {v.dtype}"
        raise TypeError(f"{_OP}: query, key and value must have one dtype, not {dtypes}")
    need_shape(_OP, "key", k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    need_shape(_OP, "value", v, (*k.shape[:3], v.shape[3]))
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"{_OP}: {k.shape[1]} key heads do not divide {q.shape[1]} query heads")
    if a.mask is not None:
        _check_mask(a.mask, (*q.shape[:3], k.shape[2]))
    if a.sinks is not None:
        need_tensor(_OP, "sinks", a.sinks, ("heads",), FLOATS)
        need_shape(_OP, "sinks", a.sinks, q.shape[1:2])
    for name, bounds in ("key_starts", a.key_starts), ("key_lengths", a.key_lengths):
        if bounds is not None:
            need_tensor(_OP, name, bounds, ("batch",), INDICES)
            need_shape(_OP, name, bounds, q.shape[:1])
    if a.cu_queries is not None or a.cu_keys is not None:
        _check_packing(a)
    if a.window is not None and a.window < 1:
        raise ValueError(f"{_OP}: window must be at least 1, not {a.window}")
    if a.softcap is not None and not 0 < a.softcap < inf:
        raise ValueError(f"{_OP}: softcap must be positive and finite, not {a.softcap}")
    if not 0 <= a.dropout < 1:
        raise ValueError(f"{_OP}: dropout_p must be from 0 to under 1, not {a.dropout}")
    if (a.seed is None) != (a.dropout == 0):
        raise ValueError(f"{_OP}: a seed is needed with dropout, and only then")
    tensors: Any = a[:TENSORS]
    need_one_device(_OP, **dict(zip(a._fields, tensors)))


def _check_mask(mask: Any, scores: tuple[int, ...]) -> None:
    if not isinstance(mask, Tensor) or mask.dtype not in (*FLOATS, torch.bool):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{_OP}: mask must be a boolean or floating tensor, not {found}")
    dims = zip(reversed(mask.shape), reversed(scores))
    if mask.dim() > 4 or any(size != 1 and size != due for size, due in dims):
        raise ValueError(
            f"{_OP}: a mask of shape {list(mask.shape)} does not broadcast to {list(scores)}, "
            "which is [batch, heads, queries, keys]"
        )


def _check_packing(a: Arguments) -> None:
    starts: Any = {"cu_seqlens": a.cu_queries, "cu_seqlens_k": a.cu_keys}
    for name, each in starts.items():
        need_tensor(_OP, name, each, ("sequences + 1",), INDICES)
        need_shape(_OP, name, each, (max(1, starts["cu_seqlens"].shape[0]),))
    if a.q.shape[0] != 1:
        raise ValueError(f"{_OP}: packed sequences lie in a batch of 1, not {a.q.shape[0]}")
    if any(each is not None for each in (a.mask, a.key_starts, a.key_lengths)):
        raise ValueError(f"{_OP}: cu_seqlens cannot go with mask, key_starts or key_lengths")


def token_major(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """As the kernels lay their results out."""
    return heads.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


def _is_seen(a: Arguments) -> Tensor:
    """By the band alone: [batch or 1, 1, queries, keys]."""
    queries, keys, device = a.q.shape[2], a.k.shape[2], a.q.device
    token, key = torch.arange(queries, device=device), torch.arange(keys, device=device)
    origin: Any = 0 if a.key_starts is None else a.key_starts[:, None, None, None]
    end: Any = keys if a.key_lengths is None else a.key_lengths.clamp(0, keys)[:, None, None, None]
    query_end: Any = queries
    if a.cu_queries is not None and a.cu_keys is not None:
        segment = (token[:, None] >= a.cu_queries).sum(1, keepdim=True)
        last = len(a.cu_queries) - 1
        earlier, later = (segment - 1).clamp(min=0), segment.clamp(max=last)
        origin, end = a.cu_keys[earlier], a.cu_keys[later].clamp(max=keys)
        query_end = a.cu_queries[later].clamp(max=queries)
    behind = token[:, None] + (end - query_end) - key
    is_seen = (key >= origin) & (key < end) & ((behind >= 0) | (not a.causal))
    if a.window is not None:
        is_seen = is_seen & (behind.abs() < a.window)
    return is_seen if is_seen.dim() == 4 else is_seen[None, None]


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> 13 & 0x7FFFF)) * MULTIPLIERS[1]
    return bits ^ (bits >> 16 & 0xFFFF)


def _dropout_factors(a: Arguments, weights: Tensor) -> Tensor | float:
    """What `tiles.is_kept` chooses. int64 holds each word, and only its low half counts."""
    if a.seed is None:
        return 1.0
    batches, heads, queries, keys = weights.shape
    head, token, key = (
        torch.arange(n, device=weights.device) for n in (batches * heads, queries, keys)
    )
    for_row = _mixed(_mixed(head ^ a.seed).view(batches, heads, 1, 1) + token[:, None])
    bits = _mixed(for_row + _mixed(key ^ (a.seed >> 32))) & (2**DROPOUT_BITS - 1)
    return (bits >= round(a.dropout * 2**DROPOUT_BITS)).to(weights.dtype) / (1 - a.dropout)


class _Softmax(NamedTuple):
    k: Tensor  # widened, and repeated for each query head
    v: Tensor
    weights: Tensor
    sink_weights: Tensor
    log_sum: Tensor  # less each row's largest mask entry
    slope: Tensor | float  # of the cap


def _softmax(a: Arguments) -> _Softmax:
    is_seen, group = _is_seen(a), a.q.shape[1] // a.k.shape[1]
    is_used = is_seen.any(2)[..., None]  # a cache may hold anything elsewhere
    k, v = (widened(x).where(is_used, 0).repeat_interleave(group, 1) for x in (a.k, a.v))
    scores, slope = widened(a.q) @ k.mT * a.factor, 1.0
    if a.softcap is not None:
        tanh = (scores / a.softcap).tanh()
        scores, slope = tanh * a.softcap, 1 - tanh * tanh  # type: ignore[assignment]
    nothing = scores.new_full((*scores.shape[:3], 1), -inf)
    sinks = (
        nothing if a.sinks is None else a.sinks.to(scores.dtype)[:, None, None].expand_as(nothing)
    )
    if a.mask is not None and a.mask.dtype == torch.bool:
        is_seen = is_seen & a.mask
    elif a.mask is not None:
        bias = a.mask.to(scores.dtype).where(is_seen, -inf)
        top = _peak(bias)
        scores, sinks = scores + bias - top, (sinks - top).clamp(max=1e30)
    logits = torch.cat([scores.where(is_seen, -inf), sinks], 3)
    powers = (logits - (peak := _peak(logits))).exp()
    total = powers.sum(3, keepdim=True)
    total = total.where(total != 0, 1)
    shares, log_sum = powers / total, (peak + total.log())[..., 0]
    return _Softmax(k, v, shares[..., :-1], shares[..., -1], log_sum, slope)


def _peak(logits: Tensor) -> Tensor:
    """Each row's largest, or zero for a row of nothing."""
    peak = torch.nn.functional.pad(logits.detach(), (0, 1), value=-inf).amax(3, keepdim=True)
    return peak.where(peak != -inf, 0)


def _without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def forward(a: Arguments) -> tuple[Tensor, Tensor]:
    check(a)
    with _without_autocast(a.q):
        softmax = _softmax(a)
        out = (softmax.weights * _dropout_factors(a, softmax.weights)) @ softmax.v
    return token_major(out, a.q.dtype), softmax.log_sum.contiguous()


def backward(
    a: Arguments, grad: Tensor, result: Tensor, wants_mask: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The mask's gradient has the scores' shape, and the sinks' has a share for each query."""
    with _without_autocast(a.q):
        k, v, weights, sink_weights, _, slope = _softmax(a)
        factors, grad = _dropout_factors(a, weights), widened(grad)
        grad_weights = grad @ v.mT * factors
        delta = (grad * result).sum(3)
        grad_scores = weights * (grad_weights - delta[..., None])
        grad_products = grad_scores * slope * a.factor
        repeated = grad_products.mT @ widened(a.q), (weights * factors).mT @ grad
        grad_q = grad_products @ k
    grad_k, grad_v = (each.unflatten(1, (a.k.shape[1], -1)).sum(2) for each in repeated)
    return (
        token_major(grad_q, a.q.dtype),
        token_major(grad_k, a.q.dtype),
        token_major(grad_v, a.q.dtype),
        grad_scores.to(a.mask.dtype).contiguous() if wants_mask and a.mask is not None else None,
        None if a.sinks is None else (-sink_weights * delta).contiguous(),
    )
