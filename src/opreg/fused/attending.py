"""Attention, with what `scaled_dot_product_attention` has no argument for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import matmul_dtype, need_numbers
from opreg.operators.attention import direct


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, for `[batch, heads, tokens, size]`.

    `key` and `value` may have fewer heads. The queries stand for a sequence's last tokens, as in
    decoding. One that sees no key gives zeros. Nothing is read on the host.

    Args:
        mask: boolean, where `True` attends, or added to the scores. It broadcasts to
            `[batch, heads, queries, keys]`.
        window: a query sees only keys fewer than this many positions away.
        scale: by default `size ** -0.5`.
        softcap: scores become `softcap * tanh(score / softcap)`, before the mask.
        sinks: for each head, a logit that joins the softmax and has no value.
        cu_seqlens: for sequences packed into a batch of 1: where each begins, then the last's end.
        cu_seqlens_k: the same for the keys, if they differ.
        key_starts: for each row of the batch, its first real key, as after left padding.
        key_lengths: for each row, where its real keys end, as in a cache.
    """
    if window is not None and not isinstance(window, int | torch.SymInt):
        raise TypeError(f"attention: window must be an integer, not {type(window).__name__}")
    need_numbers("attention", dropout_p=dropout_p)
    seed = None
    if dropout_p and isinstance(query, Tensor):
        seed = torch.randint(2**62, (1,), device=query.device)
    cu_seqlens_k = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    vectors = sinks, seed, cu_seqlens, cu_seqlens_k, key_starts, key_lengths
    return direct.attention(
        *map(_autocast, (query, key, value)),
        mask,
        *[each.contiguous() if isinstance(each, Tensor) else each for each in vectors],
        bool(causal),
        window,
        _optional_float(scale=scale),
        _optional_float(softcap=softcap),
        float(dropout_p),
    )[0]


def _autocast(heads: Any) -> Any:
    is_float = isinstance(heads, Tensor) and heads.is_floating_point()
    return heads.to(dtype) if is_float and (dtype := matmul_dtype(heads)) != heads.dtype else heads


def _optional_float(**number: Any) -> float | None:
    (value,) = number.values()
    if value is None:
        return None
    need_numbers("attention", **number)
    return float(value)
