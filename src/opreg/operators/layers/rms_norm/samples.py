"""A transformer's RMSNorm, alone and after the residual add, and their gradients."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opreg.operators.layers.rms_norm.backward import fused_rms_norm_backward
from opreg.operators.layers.rms_norm.forward import add_rms_norm, fused_rms_norm
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    random,
    samples,
)

EPS = 1e-6
# Tokens and hidden size. The first has a row for each head.
SHAPES = [(262144, 128), (65001, 576), (16384, 2048), (9001, 2880), (8192, 4096), (6000, 5120)]
ADDED = [*SHAPES[2:], (5001, 7168)]


def eager_norm(x: Tensor, weight: Tensor, eps: float, *_: Any) -> Tensor:
    """Step for step what Llama does."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def _eager_add(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return eager_norm(total, *rest), total


def _liger(x: Tensor, weight: Tensor, eps: float, offset: float, _: None) -> Any:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    return rms_norm_forward(x, weight, eps, offset, "llama", None)[0]


def _liger_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *_: Any) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    return fused_add_rms_norm_forward(x, residual, weight, eps, 0.0, "llama")[:2]


@lru_cache(maxsize=1)
def _saved_by_liger(x: Tensor) -> tuple[Any, ...]:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    return fused_add_rms_norm_forward(x, torch.zeros_like(x), x[0], EPS, 0.0, "llama")[2:]


def _liger_backward(
    grad: Tensor, x: Tensor, weight: Tensor, passing: Tensor | None, *_: Any
) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_backward
    from liger_kernel.ops.rms_norm import rms_norm_backward

    scales, block, warps, stages, mode = _saved_by_liger(x)
    shared = x, weight, scales, 0.0, mode, block, warps
    if passing is None:
        return rms_norm_backward(grad, *shared, True, None)
    return fused_add_rms_norm_backward(grad, passing, *shared, stages, False)[1:]


@samples(
    fused_rms_norm,
    tune=[(256,)],
    bench=SHAPES,
    small=[(4, 2048)],
    eager=eager_norm,
    liger=_liger,
    goal=AT_BANDWIDTH,
)
def rows(tokens: int, hidden: int = 512) -> tuple[Any, ...]:
    return random(tokens, hidden), random(hidden), EPS, 0.0, None


@samples(
    add_rms_norm,
    tune=[(3072,), (6144,)],
    bench=ADDED,
    small=[(4, 2048)],
    eager=_eager_add,
    liger=_liger_add,
    goal=AT_BANDWIDTH,
)
def sums(tokens: int, hidden: int = 512) -> tuple[Any, ...]:
    return random(tokens, hidden), random(tokens, hidden), random(hidden), EPS, 0.0, None


@samples(
    fused_rms_norm_backward,
    tune=[(256,), (3072, True), (6144, True)],
    bench=[*SHAPES, *[(*each, True) for each in ADDED]],
    small=[(4, 2048, True)],
    liger=_liger_backward,
    goal=AT_BANDWIDTH,
)
def gradients(tokens: int, hidden: int = 512, added: bool = False) -> tuple[Any, ...]:
    grad, x, weight = random(tokens, hidden), random(tokens, hidden), random(hidden)
    return grad, x, weight, random(tokens, hidden) if added else None, EPS, 0.0, True, None
