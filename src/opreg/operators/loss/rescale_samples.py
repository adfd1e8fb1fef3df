"""Scaling the gradients that `linear_cross_entropy` has computed ahead."""

import torch

from opreg.fused.linear_loss import plain_rescale, rescale
from opreg.runtime.samples import SHORT_NAMES, Case, Goal, Workloads, random


def gradient(rows: int, width: int, source: torch.dtype = torch.bfloat16) -> Case:
    return Case(
        "rescale",
        f"{rows}x{width} {SHORT_NAMES[source]} to bf16",
        plain_rescale,
        lambda: (random(rows, width, dtype=source), torch.rand(()), torch.bfloat16),
        lambda x, *_: x.nbytes,
        Goal(1.15),
        rescale,
    )


WORKLOADS = Workloads(
    benchmarks=[gradient(128256, 2048), gradient(50257, 768, torch.float32)],
    samples=[lambda size: gradient(max(1, size // 2048), 1024)],
    small=[gradient(4, 768)],
    growing=lambda n: gradient(n, 64),
)
