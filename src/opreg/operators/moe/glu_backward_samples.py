"""The backward of the experts' activation and routing weights."""

from functools import partial

import torch

from opreg.fused.expert_steps import glu_backward, plain_glu_backward
from opreg.operators.moe.sort_samples import maps
from opreg.runtime.samples import Case, Goal, Workloads, random

# Tokens, top-k, experts and intermediate size.
LAYERS = [(8192, 8, 128, 768), (4096, 8, 256, 2048), (3001, 4, 60, 1408), (4096, 2, 8, 14336)]


def layer(tokens: int, topk: int, experts: int, width: int) -> Case:
    return Case(
        "moe_glu_backward",
        f"top-{topk} {tokens}x{width} bf16",
        plain_glu_backward,
        lambda: (
            random(tokens * topk, width),
            random(tokens * topk, 2 * width),
            *maps(tokens, topk, experts),
            torch.rand(tokens, topk),
            "silu",
        ),
        lambda *args: sum(tensor.nbytes for tensor in args[:5]),
        Goal(1.15),
        glu_backward,
    )


def _sample(topk: int, width: int, size: int) -> Case:
    return layer(max(1, size // (4 * topk * width)), topk, 64, width)


WORKLOADS = Workloads(
    benchmarks=[layer(*each) for each in LAYERS],
    samples=[partial(_sample, *each) for each in [(10, 512), (8, 1536), (2, 6400), (4, 1531)]],
    small=[layer(4, 8, 128, 512)],
    growing=lambda n: layer(n, 2, 8, 64),
)
