"""A linear layer with its cross-entropy, which never holds all the logits.

The forward computes the gradients *ahead*, while it has each chunk's logits, and the backward only
scales them. Where that cannot be done, the backward computes the logits again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.blocks.references import matmul_dtype, need_floats, need_shape
from opreg.core.torch_private import can_bypass_dispatcher, is_transforming
from opreg.fused.loss import loss_on_shards
from opreg.fused.loss_chunks import Head, at_once, gradients_like, has_wide_matmul, walk
from opreg.operators.loss.cross_entropy import reference
from opreg.operators.loss.cross_entropy.reference import need_options, need_target
from opreg.operators.loss.rescale import rescale
from opreg.runtime.custom_op import run_plainly
from opreg.runtime.direct.library import register
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass

OP = "linear_cross_entropy"
# Ahead of the loss scale, fp16 gradients of logits take the greatest scale that cannot overflow.
FP16_SCALE = 2.0**15


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target)`, a chunk of tokens at a time."""
    _check(hidden, weight, target, bias, ignore_index, reduction, softcap)
    dtype, *others = (matmul_dtype(each) for each in (hidden, weight, bias) if each is not None)
    if any(other != dtype for other in others):
        raise TypeError(
            f"{OP}: outside autocast, the dtypes must be the same, not {[dtype, *others]}"
        )
    head = Head(hidden, weight, target, bias, ignore_index, softcap, dtype)
    is_subclass = has_subclass(head[:4])
    if is_subclass and has_dtensor(head[:4]):
        loss = partial(linear_cross_entropy, softcap=softcap)
        return loss_on_shards(loss, "*_ __ *", head[:4], 2, ignore_index, reduction)
    if is_subclass or (not torch.compiler.is_compiling() and is_transforming()):
        return _plain(head, reduction)
    can_scale = reduction != "none" and (dtype != torch.float16 or has_wide_matmul(hidden.device))
    ahead = [
        can_scale and torch.is_grad_enabled() and each is not None and each.requires_grad
        for each in (hidden, weight, bias)
    ]
    return _forward_op(*head, reduction, ahead)[0]


def _check(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any
) -> None:
    need_floats(OP, hidden=hidden, weight=weight, **({} if bias is None else {"bias": bias}))
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{OP}: weight must have shape [classes, {hidden.shape[-1]}], not {list(weight.shape)}"
        )
    if bias is not None:
        need_shape(OP, "bias", bias, weight.shape[:1])
    need_target(OP, target, hidden)
    need_options(OP, *options)


def _plain(head: Head, reduction: str) -> Tensor:
    """With all the logits, for derivatives that the op lacks."""
    logits = linear(*head.operands())
    return reference.forward(logits, head.target, head.ignore_index, reduction, head.softcap)[0]


def _gradient_dtypes(head: Head, wanted: Sequence[bool], ahead: bool) -> list[torch.dtype | None]:
    dtypes = [head.dtype, head.weight.dtype, head.loss_dtype]
    if ahead and head.dtype == torch.float16:
        dtypes = [torch.float32] * 3
    return [dtype if is_wanted else None for dtype, is_wanted in zip(dtypes, wanted)]


def _or_empty(head: Head, grads: Sequence[Tensor | None]) -> list[Tensor]:
    return [head.hidden.new_empty(0) if grad is None else grad for grad in grads]


def _fake_gradients(head: Head, wanted: Sequence[bool], ahead: bool) -> list[Tensor]:
    return _or_empty(head, gradients_like(head, _gradient_dtypes(head, wanted, ahead)))


def _forward(*args: Any, walk: Any = walk) -> tuple[Tensor, ...]:
    """The loss, the factor that the gradients still lack, and those that are wanted ahead."""
    head, (reduction, ahead) = Head(*args[:-2]), args[-2:]
    _check(*head[:5], reduction, head.softcap)
    count = (head.target != head.ignore_index).sum().to(head.loss_dtype)
    # With no target the gradients are zero, and stay so if the loss is then divided by zero.
    factor = count.clamp(max=1)
    scale = factor / count.clamp(min=1) if reduction == "mean" else factor
    if head.dtype == torch.float16:
        scale, factor = torch.full_like(scale, FP16_SCALE), scale / FP16_SCALE
    loss, grads = walk(head, scale if any(ahead) else None, _gradient_dtypes(head, ahead, True))
    if reduction != "none":
        loss = loss.sum() / count if reduction == "mean" else loss.sum()
    return loss, factor, *_or_empty(head, grads)


def _forward_fake(*args: Any) -> tuple[Tensor, ...]:
    head, (reduction, ahead) = Head(*args[:-2]), args[-2:]
    _check(*head[:5], reduction, head.softcap)
    factor = head.hidden.new_empty((), dtype=head.loss_dtype)
    loss = factor.new_empty(head.target.shape if reduction == "none" else ())
    return loss, factor, *_fake_gradients(head, ahead, True)


def _recompute(*args: Any, walk: Any = walk) -> tuple[Tensor, ...]:
    head, (scale, wanted) = Head(*args[:-2]), args[-2:]
    return tuple(_or_empty(head, walk(head, scale, _gradient_dtypes(head, wanted, False))[1]))


def _recompute_fake(*args: Any) -> tuple[Tensor, ...]:
    return tuple(_fake_gradients(Head(*args[:-2]), args[-1], False))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options, ctx.reduction, ahead = inputs[4:7], inputs[7], inputs[8]
    # Not among the saved tensors: the backward gives them away, so that autograd need not copy.
    ctx.ahead = output[1:] if list(ahead) == _wanted(ctx, inputs[3]) else None
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _wanted(ctx: Any, bias: Tensor | None) -> list[bool]:
    return [*ctx.needs_input_grad[:2], bias is not None and ctx.needs_input_grad[3]]


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    head = Head(*ctx.saved_tensors, *ctx.options)
    ahead, ctx.ahead, wanted = ctx.ahead, None, _wanted(ctx, head.bias)
    if grad is None:
        return (None,) * 9
    if torch.is_grad_enabled():
        found = _differentiable_gradients(head, ctx.reduction, grad, wanted)
    elif ahead is not None:
        lacking, *grads = ahead
        factor = torch.where(lacking > 0, lacking * grad, 0)
        pairs = compress(zip(grads, head.leaves), wanted)
        found = (_scaled(each, factor, leaf.dtype) for each, leaf in pairs)
    else:
        scale = grad / (head.target != head.ignore_index).sum() if ctx.reduction == "mean" else grad
        found = compress(_recompute_op(*head, scale, wanted), wanted)
    of_hidden, of_weight, of_bias = (next(found) if is_wanted else None for is_wanted in wanted)
    return of_hidden, of_weight, None, of_bias, *(None,) * 5


def _differentiable_gradients(
    head: Head, reduction: str, grad: Tensor, wanted: Sequence[bool]
) -> Iterator[Tensor]:
    # Views, or a tied weight would also get what reaches it through the hidden states.
    views: list[Any] = [None if leaf is None else leaf.view_as(leaf) for leaf in head.leaves]
    loss = _plain(head._replace(hidden=views[0], weight=views[1], bias=views[2]), reduction)
    return iter(torch.autograd.grad(loss, list(compress(views, wanted)), grad, create_graph=True))


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In place where it can be: the weight's gradient is as large as a chunk of logits."""
    if grad.dtype == dtype and can_bypass_dispatcher((grad, factor)):
        return run_plainly(rescale, grad, factor, dtype, out=grad)
    return rescale(grad, factor, dtype)


# These two are made of other ops, and so have no planners.
_HEAD = (
    "Tensor hidden, Tensor weight, Tensor target, Tensor? bias, int ignore_index, float? softcap,"
    " ScalarType dtype"
)
_GRADIENTS = "Tensor, Tensor, Tensor"
_forward_op = register(
    f"{OP}({_HEAD}, str reduction, bool[3] ahead) -> (Tensor, Tensor, {_GRADIENTS})",
    _forward,
    _forward_fake,
    _save,
    _backward,
    plain=partial(_forward, walk=at_once),
)
_recompute_op = register(
    f"{OP}_backward({_HEAD}, Tensor scale, bool[3] wanted) -> ({_GRADIENTS})",
    _recompute,
    _recompute_fake,
    plain=partial(_recompute, walk=at_once),
)
