"""RMSNorm in plain PyTorch, which the references of the norms and of `rotary` share."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.blocks.references import (
    widened,
)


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
