"""RMSNorm, for the kernels and the references of the ops that hold one."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.blocks.references import widened
from opreg.core.language import jit, tl
from opreg.core.tasks import as_float


@jit
def inverse_rms(squares: tl.tensor, length: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares / length.to(tl.float32) + as_float(eps))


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
