"""Lead `scaled_dot_product_attention` to opreg's kernels, and give their plain form."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor

from opreg.core.flags import flags
from opreg.core.plan import Decline
from opreg.core.torch_private import aten_overload
from opreg.runtime.bare.rules.table import COMPOSITES, rule
from opreg.runtime.sdpa import fits

FUSED = "_scaled_dot_product_fused_attention_overrideable"


@rule("scaled_dot_product_attention", table=COMPOSITES)
def attend(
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
    """PyTorch lets only C++ choose the op that is meant for a new device, and else takes its own
    unfused form. That one also has the errors for bad arguments.
    """
    *_, is_allowed = flags().attention
    if is_allowed and fits(q, k, v, mask, dropout, causal, enable_gqa):
        return aten_overload(FUSED)(q, k, v, mask, dropout, causal, scale=scale)[0]
    unfused = aten_overload("scaled_dot_product_attention").decompose
    return unfused(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return _widened(shared).repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _scores(
    q: Tensor, k: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float
) -> Tensor:
    if dropout:
        raise Decline("only opreg's kernels can draw the same dropout in both directions")
    scores = _widened(q) @ _for_each_head(k, q).mT * scale
    if causal:
        scores = scores.where(scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(), -inf)
    if mask is None:
        return scores
    return scores.where(mask, -inf) if mask.dtype == torch.bool else scores + mask


@rule(FUSED)
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    scores = _scores(q, k, mask, dropout, causal, q.shape[3] ** -0.5 if scale is None else scale)
    lse = scores.logsumexp(3)
    lse = lse.masked_fill(lse == -inf, 0)  # so that a row that sees no key gives zeros
    out = scores.softmax(3).where(scores != -inf, 0) @ _for_each_head(v, q)
    seed, offset = (q.new_zeros((), dtype=torch.int64) for _ in range(2))
    return out.to(q.dtype), lse, None, None, q.shape[2], k.shape[2], seed, offset, None


@rule(f"{FUSED}_backward")
def backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    wanted: list[bool],
    out: Tensor,
    lse: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    def of_group(each_head: Tensor) -> Tensor:
        return each_head.unflatten(1, (k.shape[1], -1)).sum(2).to(k.dtype)

    *_, dropout, causal, _, _ = rest
    scale, gradient = q.shape[3] ** -0.5 if scale is None else scale, _widened(gradient)
    weights = (_scores(q, k, mask, dropout, causal, scale) - lse.unsqueeze(3)).exp()
    mean = (gradient * out).sum(3, keepdim=True)
    of_scores = weights * (gradient @ _for_each_head(v, q).mT - mean)
    return (
        (of_scores @ _for_each_head(k, q) * scale).to(q.dtype),
        of_group(of_scores.mT @ _widened(q) * scale),
        of_group(weights.mT @ gradient),
        of_scores.to(mask.dtype) if mask is not None and wanted[3] else None,
    )
