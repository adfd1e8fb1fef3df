"""The norms in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.normalizing import normalized, normalized_backward
from opreg.blocks.references import (
    FLOATS,
    need_floats,
    need_numbers,
    need_shape,
    rounded,
)

Dtype = torch.dtype | None


def _check(op: str, weight: Tensor, dtype: Dtype, **rows: Tensor) -> None:
    need_floats(op, **rows, weight=weight)
    shape = rows["x"].shape
    need_shape(op, "weight", weight, shape[-1:])
    for name, each in rows.items():
        need_shape(op, name, each, shape)
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"{op}: dtype must be a floating dtype, not {dtype}")


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype) -> Tensor:
    _check("rms_norm", weight, dtype, x=x)
    need_numbers("rms_norm", eps=eps, offset=offset)
    return rounded(normalized(x, weight, eps, offset), dtype or x.dtype)


def fake(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype) -> Tensor:
    _check("rms_norm", weight, dtype, x=x)
    return x.new_empty(x.shape, dtype=dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype
) -> tuple[Tensor, Tensor]:
    _check("add_rms_norm", weight, dtype, x=x, residual=residual)
    total = (x + residual).contiguous()
    return rms_norm(total, weight, eps, offset, dtype), total


def fake_add(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, dtype: Dtype
) -> tuple[Tensor, Tensor]:
    _check("add_rms_norm", weight, dtype, x=x, residual=residual)
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return torch.empty_like(total, dtype=dtype), total


def backward(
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


def fake_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    for_weight, also_as = rest[-2:]
    return (
        x.new_empty(x.shape),
        weight.new_empty(weight.shape) if for_weight else None,
        None if also_as is None else x.new_empty(x.shape, dtype=also_as),
    )
