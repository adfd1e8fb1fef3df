"""Cross-entropy and its gradient in plain PyTorch."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from opreg.blocks.references import (
    INDICES,
    need_floats,
    need_one_device,
    need_shape,
    rounded,
    widened,
)
from opreg.runtime.custom_op import StaticInt

REDUCTIONS = ("mean", "sum", "none")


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


def check(logits: Tensor, target: Tensor, *options: Any) -> None:
    need_floats("cross_entropy", logits=logits)
    need_target("cross_entropy", target, logits)
    need_options("cross_entropy", *options)
    if logits.shape[-1] == 0:
        raise ValueError("cross_entropy: the logits have no classes")


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return widened(logits) if softcap is None else softcap * (widened(logits) / softcap).tanh()


def fake(
    logits: Tensor, target: Tensor, ignore_index: StaticInt, reduction: str, softcap: float | None
) -> tuple[Tensor, ...]:
    check(logits, target, ignore_index, reduction, softcap)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    shapes = (target.shape if reduction == "none" else (), (2, *target.shape), ())
    return tuple(logits.new_empty(shape, dtype=dtype) for shape in shapes)


def forward(
    logits: Tensor, target: Tensor, ignore_index: StaticInt, reduction: str, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the rows' statistics, and the count of the targets that are not ignored."""
    check(logits, target, ignore_index, reduction, softcap)
    values = capped(logits, softcap)
    peak = values.detach().amax(-1).clamp(min=torch.finfo(torch.float32).min)
    values = values - peak[..., None]
    log_total = values.exp().sum(-1).log()
    rows = (values - log_total[..., None]).reshape(-1, logits.shape[-1])
    loss = nll_loss(rows, target.flatten().long(), ignore_index=ignore_index, reduction=reduction)
    count = (target != ignore_index).sum().to(loss.dtype)
    if reduction == "none":
        loss = loss.view(target.shape).clone()  # as a view, it could not be scaled in place
    return loss, torch.stack([peak, log_total]).contiguous(), count


def fake_backward(
    logits: Tensor,
    target: Tensor,
    statistics: Tensor,
    scale: Tensor,
    ignore_index: StaticInt,
    softcap: float | None,
) -> Tensor:
    check(logits, target, ignore_index, "none", softcap)
    need_shape("cross_entropy_backward", "statistics", statistics, (2, *target.shape))
    if scale.dim():
        need_shape("cross_entropy_backward", "scale", scale, target.shape)
    return logits.new_empty(logits.shape)


def backward(
    logits: Tensor,
    target: Tensor,
    statistics: Tensor,
    scale: Tensor,
    ignore_index: StaticInt,
    softcap: float | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of the rows' losses times `scale`, which is one number or one for each row."""
    fake_backward(logits, target, statistics, scale, ignore_index, softcap)
    values, (peak, log_total) = capped(logits, softcap), statistics[..., None]
    is_target = torch.arange(logits.shape[-1], device=logits.device) == target[..., None]
    probability = (values - peak - log_total).exp()
    grad = torch.where(is_target, probability - 1, probability) * scale[..., None]
    if softcap is not None:
        grad = grad * (1 - (values / softcap).square())
    grad = torch.where((target == ignore_index)[..., None], 0, grad)
    return rounded(grad, logits.dtype) if out is None else out.copy_(grad)
