"""Cross-entropy on logits as they are. The backward keeps them, and two numbers for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from opreg.blocks.references import (
    INDICES,
    adjacent,
    need_floats,
    need_one_device,
    need_shape,
    rounded,
    widened,
)
from opreg.runtime.direct.dispatch import run
from opreg.runtime.direct.library import define
from opreg.runtime.direct.shards import on_shards
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass

REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` in fp32, of `logits[..., classes]` and the class numbers `target[...]`.

    With `softcap`, the logits first become `softcap * tanh(logits / softcap)`.
    """
    _check(logits, target, ignore_index, reduction, softcap)
    if has_subclass((logits, target)) and has_dtensor((logits, target)):
        loss = partial(cross_entropy, softcap=softcap)
        return loss_on_shards(loss, "*_ *", (logits, target), 1, ignore_index, reduction)
    return summarise(adjacent(logits), target, ignore_index, reduction, softcap)[0]


def loss_on_shards(
    loss: Callable[..., Tensor],
    words: str,
    args: Sequence[Any],
    target_at: int,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    """Each rank takes its own tokens. A mean is over the targets of all ranks."""
    is_each = reduction == "none"

    def local(*parts: Any) -> tuple[Tensor, ...]:
        total = loss(*parts, ignore_index=ignore_index, reduction="none" if is_each else "sum")
        return (total, (parts[target_at] != ignore_index).sum())[: 1 + (reduction == "mean")]

    def fake(*wholes: Any) -> tuple[Tensor, ...]:
        target = wholes[target_at]
        return target if is_each else target.new_empty(()), target.new_empty(())

    found = on_shards("cross_entropy", local, fake, f"{words} -> {'*' if is_each else '.'}", args)
    return found[0] / found[1] if reduction == "mean" else found[0]


def overwrite_with_gradient(logits: Tensor, *args: Any) -> None:
    """`gradient`, into the logits. It is for plain tensors that no one else holds."""
    run("cross_entropy_backward", plain_gradient, logits, logits, *args, out=logits)


def need_target(op: str, target: Any, rows: Tensor) -> None:
    if not isinstance(target, Tensor) or target.dtype not in INDICES:
        found = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise TypeError(f"{op}: target must hold class numbers as int64 or int32, not {found}")
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"{op}: target must have shape {list(rows.shape[:-1])}, that of the input without its "
            f"last dim, not {list(target.shape)}"
        )
    need_one_device(op, input=rows, target=target)


def need_options(op: str, ignore_index: Any, reduction: Any, softcap: Any) -> None:
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int | torch.SymInt):
        raise TypeError(f"{op}: ignore_index must be an int, not {type(ignore_index).__name__}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if softcap is None:
        return
    if isinstance(softcap, bool) or not isinstance(softcap, int | float | torch.SymFloat):
        raise TypeError(f"{op}: softcap must be a number or None, not {type(softcap).__name__}")
    if not 0 < softcap < inf:
        raise ValueError(f"{op}: softcap must be positive and finite, or None, not {softcap}")


def _check(logits: Tensor, target: Tensor, *options: Any) -> None:
    need_floats("cross_entropy", logits=logits)
    need_target("cross_entropy", target, logits)
    need_options("cross_entropy", *options)
    if logits.shape[-1] == 0:
        raise ValueError("cross_entropy: the logits have no classes")


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return widened(logits) if softcap is None else softcap * (widened(logits) / softcap).tanh()


def _fake(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, softcap: float | None
) -> tuple[Tensor, ...]:
    _check(logits, target, ignore_index, reduction, softcap)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    shapes = (target.shape if reduction == "none" else (), (2, *target.shape), ())
    return tuple(logits.new_empty(shape, dtype=dtype) for shape in shapes)


def plain(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the rows' statistics, and the count of the targets that are not ignored."""
    _check(logits, target, ignore_index, reduction, softcap)
    values = _capped(logits, softcap)
    peak = values.detach().amax(-1).clamp(min=torch.finfo(torch.float32).min)
    values = values - peak[..., None]
    log_total = values.exp().sum(-1).log()
    rows = (values - log_total[..., None]).reshape(-1, logits.shape[-1])
    loss = nll_loss(rows, target.flatten().long(), ignore_index=ignore_index, reduction=reduction)
    count = (target != ignore_index).sum().to(loss.dtype)
    if reduction == "none":
        loss = loss.view(target.shape).clone()  # as a view, it could not be scaled in place
    return loss, torch.stack([peak, log_total]).contiguous(), count


def _gradient_fake(
    logits: Tensor,
    target: Tensor,
    statistics: Tensor,
    scale: Tensor,
    ignore_index: int,
    softcap: float | None,
) -> Tensor:
    _check(logits, target, ignore_index, "none", softcap)
    need_shape("cross_entropy_backward", "statistics", statistics, (2, *target.shape))
    if scale.dim():
        need_shape("cross_entropy_backward", "scale", scale, target.shape)
    return logits.new_empty(logits.shape)


def plain_gradient(
    logits: Tensor,
    target: Tensor,
    statistics: Tensor,
    scale: Tensor,
    ignore_index: int,
    softcap: float | None,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of the rows' losses times `scale`, which is one number or one for each row."""
    _gradient_fake(logits, target, statistics, scale, ignore_index, softcap)
    values, (peak, log_total) = _capped(logits, softcap), statistics[..., None]
    is_target = torch.arange(logits.shape[-1], device=logits.device) == target[..., None]
    probability = (values - peak - log_total).exp()
    grad = torch.where(is_target, probability - 1, probability) * scale[..., None]
    if softcap is not None:
        grad = grad * (1 - (values / softcap).square())
    grad = torch.where((target == ignore_index)[..., None], 0, grad)
    return rounded(grad, logits.dtype) if out is None else out.copy_(grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, *ctx.options = inputs
    ctx.save_for_backward(logits, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    logits, target, statistics, count = ctx.saved_tensors
    ignore_index, reduction, softcap = ctx.options
    if grad is None:
        return (None,) * 5
    scale, function = (grad / count.clamp(min=1) if reduction == "mean" else grad), gradient
    if torch.is_grad_enabled():  # for a second derivative, which also runs through the statistics
        statistics, function = plain(logits, target, *ctx.options)[1], plain_gradient
    return function(logits, target, statistics, scale, ignore_index, softcap), *(None,) * 4


summarise = define(
    "cross_entropy(Tensor logits, Tensor target, int ignore_index, str reduction, float? softcap)"
    " -> (Tensor, Tensor, Tensor)",
    plain,
    _fake,
    _save,
    _backward,
)
gradient = define(
    "cross_entropy_backward(Tensor logits, Tensor target, Tensor statistics, Tensor scale,"
    " int ignore_index, float? softcap) -> Tensor",
    plain_gradient,
    _gradient_fake,
)
