"""The routers of current MoE models."""

from functools import partial

import torch
from torch import Tensor

from opreg.fused import moe_route
from opreg.runtime.samples import Case, Goal, Workloads

ROUTERS = [(8, 8, 128), (8192, 8, 128), (16384, 2, 8), (131072, 8, 256)]  # tokens, top-k, experts


def logits(tokens: int, experts: int) -> Tensor:
    """No two in a row are equal, as `topk` may break a tie either way."""
    return (torch.rand(tokens, experts).argsort(1) / 32 - 4).bfloat16()


def _plain(logits: Tensor, top_k: int, normalize: bool, dtype: None) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(top_k)
    return (weights / weights.sum(-1, keepdim=True)).to(logits.dtype), ids


def router(tokens: int, topk: int, experts: int) -> Case:
    return Case(
        "moe_route",
        f"top-{topk} of {experts}, {tokens} tokens",
        _plain,
        lambda: (logits(tokens, experts), topk, True, None),
        lambda logits, *_: logits.nbytes,
        Goal(1.15),
        lambda logits, top_k, *_: moe_route(logits, top_k),
    )


def _sample(topk: int, experts: int, size: int) -> Case:
    return router(max(1, size // (16 * experts)), topk, experts)


WORKLOADS = Workloads(
    benchmarks=[router(*each) for each in ROUTERS],
    samples=[partial(_sample, 6, 160), partial(_sample, 4, 60)],
    small=[router(4, 8, 128)],
    growing=lambda n: router(n, 2, 8),
)
