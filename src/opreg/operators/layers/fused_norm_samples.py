"""A transformer's RMSNorm, alone and after the residual add."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import fused
from opreg.runtime.samples import Case, Goal, Workloads, random

EPS = 1e-6
# Tokens and hidden size. The first has a row for each head.
SHAPES = [(262144, 128), (65001, 576), (16384, 2048), (9001, 2880), (8192, 4096), (6000, 5120)]


def stock_norm(x: Tensor, weight: Tensor, eps: float, *_: Any) -> Tensor:
    """Step for step what Llama does."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def _stock_add(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return stock_norm(total, *rest), total


def _liger(x: Tensor, weight: Tensor, eps: float, offset: float, _: None) -> Any:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    return rms_norm_forward(x, weight, eps, offset, "llama", None)[0]


def _liger_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *_: Any) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    return fused_add_rms_norm_forward(x, residual, weight, eps, 0.0, "llama")[:2]


def norm(tokens: int, hidden: int, adds: bool = False) -> Case:
    ours = fused.add_rms_norm if adds else fused.rms_norm
    return Case(
        "add_rms_norm" if adds else "fused_rms_norm",
        f"{tokens}x{hidden} bf16",
        _stock_add if adds else stock_norm,
        lambda: (
            *[random(tokens, hidden) for _ in range(1 + adds)],
            random(hidden),
            EPS,
            0.0,
            None,
        ),
        lambda x, *_: (1 + adds) * x.nbytes,
        Goal(1.15),
        lambda *args: ours(*args[:-2]),
        liger=_liger_add if adds else _liger,
    )


def _sample(hidden: int, adds: bool, size: int) -> Case:
    return norm(max(2, size // (2 * hidden)), hidden, adds)


WORKLOADS = Workloads(
    benchmarks=[
        *(norm(*each) for each in SHAPES),
        *(norm(*each, adds=True) for each in [*SHAPES[2:], (5001, 7168)]),
    ],
    samples=[partial(_sample, *each) for each in ((256, False), (3072, True), (6144, True))],
    small=[norm(4, 2048), norm(4, 2048, adds=True)],
    growing=lambda n: norm(n, 512),
)
