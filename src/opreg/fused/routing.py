"""A router's choice of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import FLOATS, need_one_device, widened
from opreg.runtime.direct.library import define


def moe_route(
    logits: Tensor, top_k: int, *, normalize: bool = True, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The `top_k` greatest of `logits[..., experts].softmax(-1)`, and their int64 ids.

    The weights are in `dtype` or the logits', and with `normalize` add up to one. Of equal logits,
    the lowest id goes first.
    """
    return _route(logits, top_k, normalize, dtype)


def _fake(
    logits: Tensor, top_k: int, normalize: bool, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    if not isinstance(logits, Tensor) or logits.dtype not in FLOATS:
        found = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise TypeError(f"moe_route: logits must be a floating-point tensor, not {found}")
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"moe_route: dtype must be a floating-point dtype, not {dtype}")
    if isinstance(top_k, bool) or not isinstance(top_k, int):
        raise TypeError(f"moe_route: top_k must be an int, not {type(top_k).__name__}")
    if logits.dim() == 0:
        raise ValueError("moe_route: logits must have shape [..., experts], not []")
    *tokens, experts = logits.shape
    if not 1 <= top_k <= experts:
        raise ValueError(f"moe_route: top_k must be from 1 to the {experts} experts, not {top_k}")
    weights = logits.new_empty(*tokens, top_k, dtype=dtype or logits.dtype)
    return weights, logits.new_empty(weights.shape, dtype=torch.int64)


def _reference(
    logits: Tensor, top_k: int, normalize: bool, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    _fake(logits, top_k, normalize, dtype)
    ids = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k].contiguous()
    if normalize:
        weights = widened(logits).gather(-1, ids).softmax(-1)
    else:
        weights = widened(logits).softmax(-1).gather(-1, ids)
    return weights.to(dtype or logits.dtype), ids


def _backward_fake(grad: Tensor, logits: Tensor, ids: Tensor, normalize: bool) -> Tensor:
    need_one_device("moe_route", grad=grad, logits=logits, ids=ids)
    if grad.shape != ids.shape or ids.shape[:-1] != logits.shape[:-1]:
        raise ValueError("moe_route: the gradient and the ids do not match the logits")
    return logits.new_empty(logits.shape)


def plain_backward(grad: Tensor, logits: Tensor, ids: Tensor, normalize: bool) -> Tensor:
    _backward_fake(grad, logits, ids, normalize)
    x = widened(logits).contiguous()
    if normalize:
        x = torch.full_like(x, -torch.inf).scatter(-1, ids, x.gather(-1, ids))
    shares, upstream = x.softmax(-1), torch.zeros_like(x).scatter(-1, ids, grad.to(x.dtype))
    return (shares * (upstream - (shares * upstream).sum(-1, keepdim=True))).to(logits.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.normalize = inputs[2]


def _gradient(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    backward = plain_backward if torch.is_grad_enabled() else route_backward
    logits, ids = ctx.saved_tensors
    return backward(grad.contiguous(), logits, ids, ctx.normalize), None, None, None


_route = define(
    "moe_route(Tensor logits, int top_k, bool normalize, ScalarType? dtype) -> (Tensor, Tensor)",
    _reference,
    _fake,
    _save,
    _gradient,
    "*_ -> *_ *_",
)
route_backward = define(
    "moe_route_backward(Tensor grad, Tensor logits, Tensor ids, bool normalize) -> Tensor",
    plain_backward,
    _backward_fake,
)
