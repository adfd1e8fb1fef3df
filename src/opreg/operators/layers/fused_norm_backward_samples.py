"""The gradients of the fused RMSNorms, with and without one that passes by on the residual."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from opreg.fused.norm import plain_backward, rms_norm_backward
from opreg.operators.layers.fused_norm_samples import EPS, SHAPES
from opreg.runtime.samples import Case, Goal, Workloads, random


@lru_cache(maxsize=1)
def _saved_by_liger(x: Tensor) -> tuple[Any, ...]:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    return fused_add_rms_norm_forward(x, torch.zeros_like(x), x[0], EPS, 0.0, "llama")[2:]


def _liger(grad: Tensor, x: Tensor, weight: Tensor, passing: Tensor | None, *_: Any) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_backward
    from liger_kernel.ops.rms_norm import rms_norm_backward

    scales, block, warps, stages, mode = _saved_by_liger(x)
    shared = x, weight, scales, 0.0, mode, block, warps
    if passing is None:
        return rms_norm_backward(grad, *shared, True, None)
    return fused_add_rms_norm_backward(grad, passing, *shared, stages, False)[1:]


def backward(tokens: int, hidden: int, adds: bool = False) -> Case:
    def build() -> tuple[Any, ...]:
        rows = partial(random, tokens, hidden)
        return rows(), rows(), random(hidden), rows() if adds else None, EPS, 0.0, True, None

    return Case(
        "fused_rms_norm_backward",
        f"{tokens}x{hidden} bf16{', with the add' * adds}",
        plain_backward,
        build,
        lambda grad, *_: (2 + adds) * grad.nbytes,
        Goal(1.15),
        rms_norm_backward,
        liger=_liger,
    )


def _sample(hidden: int, adds: bool, size: int) -> Case:
    return backward(max(2, size // (2 * hidden)), hidden, adds)


WORKLOADS = Workloads(
    benchmarks=[
        *(backward(*each) for each in SHAPES),
        *(backward(*each, adds=True) for each in [*SHAPES[2:], (5001, 7168)]),
    ],
    samples=[partial(_sample, *each) for each in ((256, False), (3072, True), (6144, True))],
    small=[backward(4, 2048, adds=True)],
    growing=lambda n: backward(n, 512),
)
