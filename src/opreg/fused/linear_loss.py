"""A linear layer with its cross-entropy, which never holds all the logits.

The forward computes the gradients *ahead*, while it has each chunk's logits, and the backward only
scales them. Where that cannot be done, the backward computes the logits again.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.core.torch_private import can_bypass_dispatcher, is_transforming
from opreg.fused.criterion import Call, Criterion, Options, by_reference, need_terms
from opreg.fused.loss import loss_on_shards
from opreg.fused.loss_chunks import (
    HEAD_SCHEMA,
    Dtypes,
    Head,
    Visit,
    at_once,
    has_wide_matmul,
    head_of,
    need_head,
    walk,
)
from opreg.operators.loss.cross_entropy.reference import need_options
from opreg.operators.loss.rescale import rescale
from opreg.runtime.custom_op import run_plainly
from opreg.runtime.direct.library import define_composite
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
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target)`, a chunk of tokens at a time."""
    need_head(OP, hidden, weight, bias, target)
    need_options(OP, ignore_index, reduction, softcap)
    need_terms(OP, hidden, weight.shape[0], class_weight, label_smoothing, z_loss)
    head = head_of(OP, hidden, weight, bias)
    options = Options(ignore_index, reduction, softcap, label_smoothing, z_loss)
    tensors = hidden, weight, target, bias, class_weight
    is_subclass = has_subclass(tensors)
    if is_subclass and has_dtensor(tensors):
        return loss_on_shards(linear_cross_entropy, "*_ __ * _ _", tensors, 2, options)
    criterion = options.criterion(target, class_weight, head.dtype)
    if is_subclass or (not torch.compiler.is_compiling() and is_transforming()):
        return criterion.loss(by_reference, linear(*head.operands()), reduction)
    # Only the plain loss keeps the logits' gradients within 1, as `FP16_SCALE` needs.
    fits = head.dtype != torch.float16 or (criterion.is_plain() and has_wide_matmul(hidden.device))
    can_scale = fits and reduction != "none" and torch.is_grad_enabled()
    ahead = [can_scale and each is not None and each.requires_grad for each in head.leaves]
    return _forward_op(*head, *criterion, reduction, ahead)[0]


def _parts(args: Sequence[Any]) -> tuple[Head, Criterion]:
    return Head(*args[:4]), Criterion(*args[4:10])


def _check(head: Head, criterion: Criterion, reduction: str) -> None:
    need_head(OP, *head[:3], criterion.target)
    need_options(OP, criterion.ignore_index, reduction, criterion.softcap)


def _visit(criterion: Criterion, scale: Tensor | None) -> Visit:
    """With the gradient of the losses times `scale`, which is one number or one for each token."""
    target = criterion.target.flatten()

    def visit(call: Call, logits: Tensor, chunk: slice) -> tuple[Tensor, Any]:
        own = criterion._replace(target=target[chunk])
        if scale is None:
            return own.loss(call, logits, "none"), None
        return own.with_gradient(call, logits, scale.flatten()[chunk] if scale.dim() else scale)

    return visit


def _dtypes_ahead(head: Head, ahead: Sequence[bool]) -> Dtypes:
    if head.dtype == torch.float16:
        return [torch.float32 if is_wanted else None for is_wanted in ahead]
    return head.gradient_dtypes(ahead)


def _forward(*args: Any, walk: Any = walk) -> tuple[Tensor, ...]:
    """The loss, the factor that the gradients still lack, and those that are wanted ahead."""
    (head, criterion), (reduction, ahead) = _parts(args), args[-2:]
    _check(head, criterion, reduction)
    count = criterion.counted().to(head.loss_dtype)
    divisor = count if criterion.class_weight is None else criterion.divisor()
    # With no target the gradients are zero, and stay so if the loss is then divided by zero.
    factor = count.clamp(max=1)
    scale = factor / (divisor + (1 - factor)) if reduction == "mean" else factor
    if head.dtype == torch.float16:
        scale, factor = torch.full_like(scale, FP16_SCALE), scale / FP16_SCALE
    visit = _visit(criterion, scale if any(ahead) else None)
    losses, grads = walk(head, visit, _dtypes_ahead(head, ahead))
    if reduction == "none":
        loss = losses.view(criterion.target.shape).clone()  # a view could not be scaled in place
    else:
        loss = losses.sum() / divisor if reduction == "mean" else losses.sum()
    return loss, factor, *head.or_empty(grads)


def _forward_fake(*args: Any) -> tuple[Tensor, ...]:
    (head, criterion), (reduction, ahead) = _parts(args), args[-2:]
    _check(head, criterion, reduction)
    factor = head.hidden.new_empty((), dtype=head.loss_dtype)
    loss = factor.new_empty(criterion.target.shape if reduction == "none" else ())
    return loss, factor, *head.or_empty(head.gradients_like(_dtypes_ahead(head, ahead)))


def _recompute(*args: Any, walk: Any = walk) -> tuple[Tensor, ...]:
    (head, criterion), (scale, wanted) = _parts(args), args[-2:]
    return head.or_empty(walk(head, _visit(criterion, scale), head.gradient_dtypes(wanted))[1])


def _recompute_fake(*args: Any) -> tuple[Tensor, ...]:
    head = _parts(args)[0]
    return head.or_empty(head.gradients_like(head.gradient_dtypes(args[-1])))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[4:7])
    ctx.dtype, ctx.options, (ctx.reduction, ahead) = inputs[3], inputs[7:10], inputs[10:]
    # Not among the saved tensors: the backward gives them away, so that autograd need not copy.
    ctx.ahead = output[1:] if list(ahead) == _wanted(ctx, inputs[2]) else None
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _wanted(ctx: Any, bias: Tensor | None) -> list[bool]:
    return [*ctx.needs_input_grad[:2], bias is not None and ctx.needs_input_grad[2]]


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    head, criterion = _parts((*saved[:3], ctx.dtype, *saved[3:], *ctx.options))
    ahead, ctx.ahead, wanted = ctx.ahead, None, _wanted(ctx, head.bias)
    if grad is None:
        return (None,) * 12
    if torch.is_grad_enabled():
        loss = partial(criterion.loss, by_reference, reduction=ctx.reduction)
        found = head.differentiable_gradients(loss, grad, wanted)
    elif ahead is not None:
        lacking, *grads = ahead
        factor = torch.where(lacking > 0, lacking * grad, 0)
        pairs = compress(zip(grads, head.leaves), wanted)
        found = (_scaled(each, factor, leaf.dtype) for each, leaf in pairs)
    else:
        scale = grad / criterion.divisor() if ctx.reduction == "mean" else grad
        found = compress(_recompute_op(*head, *criterion, scale, wanted), wanted)
    return *(next(found) if is_wanted else None for is_wanted in wanted), *(None,) * 9


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In place where it can be: the weight's gradient is as large as a chunk of logits."""
    if grad.dtype == dtype and can_bypass_dispatcher((grad, factor)):
        return run_plainly(rescale, grad, factor, dtype, out=grad)
    return rescale(grad, factor, dtype)


_SHARED = (
    f"{HEAD_SCHEMA}, Tensor target, Tensor? class_weight, Tensor? z_factor, int ignore_index,"
    " float? softcap, float label_smoothing"
)
_GRADIENTS = "Tensor, Tensor, Tensor"
_forward_op = define_composite(
    f"{OP}({_SHARED}, str reduction, bool[3] ahead) -> (Tensor, Tensor, {_GRADIENTS})",
    _forward,
    _forward_fake,
    _save,
    _backward,
    plain=partial(_forward, walk=at_once),
)
_recompute_op = define_composite(
    f"{OP}_backward({_SHARED}, Tensor scale, bool[3] wanted) -> ({_GRADIENTS})",
    _recompute,
    _recompute_fake,
    plain=partial(_recompute, walk=at_once),
)
