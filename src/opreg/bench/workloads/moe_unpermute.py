"""The weighted combine."""

from functools import partial

import torch
from torch import Tensor

from opreg.bench.case import Case, Goal, Workloads, random
from opreg.bench.workloads.moe_sort import LAYERS, SAMPLE_ROWS, maps
from opreg.direct.moe import unpermute_rows


def _plain(y: Tensor, slots: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    return (y[slots].float() * weights[..., None]).sum(1).to(y.dtype)


def inputs(tokens: int, topk: int, experts: int, hidden: int) -> tuple[Tensor, ...]:
    return random(tokens * topk, hidden), *maps(tokens, topk, experts), torch.rand(tokens, topk)


def layer(tokens: int, topk: int, experts: int, hidden: int) -> Case:
    return Case(
        "moe_unpermute",
        f"top-{topk} {tokens}x{hidden} bf16",
        _plain,
        partial(inputs, tokens, topk, experts, hidden),
        lambda y, slots, _, weights: y.nbytes + slots.nbytes + weights.nbytes,
        Goal(1.15),
        unpermute_rows,
    )


def _sample(topk: int, hidden: int, size: int) -> Case:
    return layer(max(1, size // (topk * hidden)), topk, 64, hidden)


WORKLOADS = Workloads(
    benchmarks=[layer(*each) for each in [*LAYERS, (256, 8, 160, 5120)]],
    samples=[partial(_sample, *each) for each in SAMPLE_ROWS],
    small=[layer(4, 8, 128, 512)],
    growing=lambda n: layer(n, 2, 8, 64),
)
