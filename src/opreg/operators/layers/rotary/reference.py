"""The rotation and its gradients in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.normalizing import normalized, normalized_backward
from opreg.blocks.references import (
    need_floats,
    need_numbers,
    need_shape,
    need_tensor,
    widened,
)
from opreg.blocks.rotation import halves_of, pairs_of, rotated


def _check(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None
) -> None:
    if (q_weight is None) != (k_weight is None):
        raise ValueError("rotary: q_weight and k_weight must be given together")
    weights = {} if q_weight is None else {"q_weight": q_weight, "k_weight": k_weight}
    need_floats("rotary", q=q, k=k, cos=cos, sin=sin, **weights)
    need_tensor("rotary", "q", q, ("batch", "heads", "seq", "dim"))
    need_tensor("rotary", "k", k, ("batch", "heads", "seq", "dim"))
    need_tensor("rotary", "cos", cos, ("batch or 1", "seq", "rot"))
    batch, _, seq, dim = q.shape
    rot = cos.shape[2]
    need_shape("rotary", "k", k, (batch, k.shape[1], seq, dim))
    need_shape("rotary", "cos", cos, (1 if cos.shape[0] == 1 else batch, seq, rot))
    need_shape("rotary", "sin", sin, cos.shape)
    if rot % 2 or rot > dim:
        raise ValueError(f"rotary: the last dim of cos must be even and at most {dim}, not {rot}")
    for name, weight in weights.items():
        assert weight is not None
        need_shape("rotary", name, weight, (dim,))


def _empty_by_token(like: Tensor, dtype: torch.dtype) -> Tensor:
    """The layout of a projection's output, which attention keeps for its own."""
    _, heads, seq, dim = like.shape
    strides = (seq * heads * dim, dim, heads * dim, 1)
    return like.new_empty_strided(like.shape, strides, dtype=dtype)


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _empty_by_token(x, dtype).copy_(x)


def source_of(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return widened(x) if weight is None else normalized(x, weight, eps)


def rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    _check(q, k, cos, sin, q_weight, k_weight)
    need_numbers("rotary", eps=eps)

    def rotate(x: Tensor, weight: Tensor | None) -> Tensor:
        return _by_token(rotated(source_of(x, weight, eps), cos, sin, interleaved), x.dtype)

    return rotate(q, q_weight), rotate(k, k_weight)


def fake(q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _check(q, k, *rest[:4])
    return _empty_by_token(q, q.dtype), _empty_by_token(k, k.dtype)


def backward(
    grad_q: Tensor,
    grad_k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    eps: float,
    interleaved: bool,
    for_weights: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `q`, of `k` and of the stacked weights. Only a norm reads `q` and `k`."""
    rot = cos.shape[2]
    (cos_a, cos_b), (sin_a, sin_b) = halves_of(cos, interleaved), halves_of(sin, interleaved)

    grads, of_weights = [], []
    for grad, x, weight in ((grad_q, q, q_weight), (grad_k, k, k_weight)):
        a, b = pairs_of(widened(grad), rot)
        pairs = a * cos_a + b * sin_b, b * cos_b - a * sin_a
        turned = torch.stack(pairs, -1 if interleaved else -2).reshape(*grad.shape[:3], rot)
        grad_x = torch.cat((turned, grad[..., rot:]), -1)
        if x is not None and weight is not None:
            grad_x, grad_weight = normalized_backward(grad_x, x, weight, eps)
            of_weights.append(grad_weight.to(weight.dtype))
        grads.append(_by_token(grad_x, grad.dtype))
    return grads[0], grads[1], torch.stack(of_weights) if for_weights else None


def fake_backward(grad_q: Tensor, grad_k: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    weights, for_weights = rest[2:4], rest[-1]
    grads = (_empty_by_token(each, each.dtype) for each in (grad_q, grad_k))
    return *grads, torch.stack(weights) if for_weights else None


def table_gradients(
    grad: Tensor, source: Tensor, shape: torch.Size, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """What `source` adds to the gradients of `cos` and `sin`, which are seldom learnt."""
    (a, b), (grad_a, grad_b) = pairs_of(source, shape[2], interleaved), pairs_of(grad, shape[2])

    def summed(first: Tensor, second: Tensor) -> Tensor:
        halves = (first + second, torch.zeros_like(second)) if interleaved else (first, second)
        return torch.cat(halves, -1).sum(1).sum_to_size(shape)

    return summed(grad_a * a, grad_b * b), summed(-grad_a * b, grad_b * a)
