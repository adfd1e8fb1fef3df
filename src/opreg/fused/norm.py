"""RMSNorm, alone and after the residual add."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import FLOATS, need_floats, need_numbers, need_shape, rounded, widened
from opreg.runtime.direct.library import define

Dtype = torch.dtype | None


def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0, dtype: Dtype = None
) -> Tensor:
    """`x / sqrt(mean(x², -1) + eps) * (offset + weight)`, rounded once to `dtype` or else x's."""
    return _rms_norm(x, weight, eps, offset, dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    dtype: Dtype = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one pass."""
    return _add_rms_norm(x, residual, weight, eps, offset, dtype)


def normalized(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """The norm in plain PyTorch, not yet rounded."""
    x = widened(x)
    return x * _scale(x, eps) * (offset + widened(weight))


def normalized_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The gradients of `normalized`, not yet rounded."""
    grad, x = widened(grad), widened(x)
    scale = _scale(x, eps)
    unit, weighted = x * scale, grad * (offset + widened(weight))
    grad_x = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale
    return grad_x, (grad * unit).sum_to_size(weight.shape)


def _scale(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _check(op: str, weight: Tensor, dtype: Dtype, **rows: Tensor) -> None:
    need_floats(op, **rows, weight=weight)
    shape = rows["x"].shape
    need_shape(op, "weight", weight, shape[-1:])
    for name, each in rows.items():
        need_shape(op, name, each, shape)
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"{op}: dtype must be a floating dtype, not {dtype}")


def _plain(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype) -> Tensor:
    _check("rms_norm", weight, dtype, x=x)
    need_numbers("rms_norm", eps=eps, offset=offset)
    return rounded(normalized(x, weight, eps, offset), dtype or x.dtype)


def _fake(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype) -> Tensor:
    _check("rms_norm", weight, dtype, x=x)
    return x.new_empty(x.shape, dtype=dtype)


def _plain_add(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype
) -> tuple[Tensor, Tensor]:
    _check("add_rms_norm", weight, dtype, x=x, residual=residual)
    total = (x + residual).contiguous()
    return _plain(total, weight, eps, offset, dtype), total


def _fake_add(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype
) -> tuple[Tensor, Tensor]:
    _check("add_rms_norm", weight, dtype, x=x, residual=residual)
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return torch.empty_like(total, dtype=dtype), total


def plain_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    passing: Tensor | None,
    eps: float,
    offset: float,
    for_weight: bool,
    also_as: Dtype,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradient of `x` with `passing` added, that of the weight, and the first `also_as`."""
    grad_x, grad_weight = normalized_backward(grad, x, weight, eps, offset)
    if passing is not None:
        grad_x = grad_x + passing
    return (
        rounded(grad_x, x.dtype),
        grad_weight.to(weight.dtype) if for_weight else None,
        None if also_as is None else rounded(grad_x, also_as),
    )


def _fake_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    for_weight, also_as = rest[-2:]
    return (
        x.new_empty(x.shape),
        weight.new_empty(weight.shape) if for_weight else None,
        None if also_as is None else x.new_empty(x.shape, dtype=also_as),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.save_for_backward(x, weight)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    backward = plain_backward if torch.is_grad_enabled() else rms_norm_backward
    grad_x, grad_weight, _ = backward(
        grad, x, weight, None, ctx.eps, ctx.offset, ctx.needs_input_grad[1], None
    )
    return grad_x, grad_weight, None, None, None


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.dtypes = x.dtype, residual.dtype
    ctx.save_for_backward(output[1], weight)
    ctx.set_materialize_grads(False)


def _add_gradient(
    ctx: Any, grad: Tensor | None, passing: Tensor | None
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return passing, passing, None, None, None, None
    total, weight = ctx.saved_tensors
    of_x, of_residual = ctx.dtypes
    # Under autocast one term is narrower than the sum. Autograd would cast in a pass of its own.
    also_as = of_x if of_x != total.dtype else of_residual if of_residual != total.dtype else None
    backward = plain_backward if torch.is_grad_enabled() else rms_norm_backward
    wide, grad_weight, narrow = backward(
        grad, total, weight, passing, ctx.eps, ctx.offset, ctx.needs_input_grad[2], also_as
    )
    grad_x, grad_residual = (narrow if each == also_as else wide for each in ctx.dtypes)
    return grad_x, grad_residual, grad_weight, None, None, None


_SETTINGS = "float eps, float offset, ScalarType? dtype"
_rms_norm = define(
    f"fused_rms_norm(Tensor x, Tensor weight, {_SETTINGS}) -> Tensor",
    _plain,
    _fake,
    _save,
    _gradient,
    "*_ _ -> *_",
)
_add_rms_norm = define(
    f"add_rms_norm(Tensor x, Tensor residual, Tensor weight, {_SETTINGS}) -> (Tensor, Tensor)",
    _plain_add,
    _fake_add,
    _save_sum,
    _add_gradient,
    "*_ *_ _ -> *_ *_",
)
rms_norm_backward = define(
    "fused_rms_norm_backward(Tensor grad, Tensor x, Tensor weight, Tensor? passing, float eps,"
    " float offset, bool for_weight, ScalarType? also_as) -> (Tensor, Tensor?, Tensor?)",
    plain_backward,
    _fake_backward,
)
