"""The routings of current MoE models. The other MoE steps' workloads are built on these."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opreg.operators.moe.functions import sort_slots
from opreg.runtime.samples import Case, Workloads

# Tokens, top-k, experts and hidden size.
LAYERS = [(4096, 8, 256, 7168), (8192, 8, 128, 2048), (3001, 4, 32, 2880), (16384, 2, 8, 4096)]
SAMPLE_ROWS = [(4, 384), (6, 1536), (8, 6144), (2, 3584), (4, 1531)]  # top-k and hidden size


def choices(tokens: int, topk: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts).topk(topk).indices


def maps(tokens: int, topk: int, experts: int) -> tuple[Tensor, Tensor]:
    """Each slot's row, and each row's slot."""
    order = choices(tokens, topk, experts).flatten().argsort(stable=True)
    return order.argsort().view(tokens, topk).int(), order.int()


def step_workloads(layer: Callable[..., Case], *more_layers: tuple[int, ...]) -> Workloads:
    """Of a step that moves rows, whose `layer` takes the four numbers of one of `LAYERS`."""

    def sample(topk: int, hidden: int, size: int) -> Case:
        return layer(max(1, size // (topk * hidden)), topk, 64, hidden)

    return Workloads(
        benchmarks=[layer(*each) for each in [*LAYERS, *more_layers]],
        samples=[partial(sample, *each) for each in SAMPLE_ROWS],
        small=[layer(4, 8, 128, 512)],
        growing=lambda n: layer(n, 2, 8, 64),
    )


def _plain(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    keys, order = ids.flatten().sort(stable=True)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    counts = torch.searchsorted(keys, torch.arange(experts + 2, device=ids.device)).diff()
    return order.int(), slots.view(ids.shape).int(), counts.int()


def routing(tokens: int, topk: int, experts: int) -> Case:
    return Case(
        "moe_sort",
        f"top-{topk} of {experts}, {tokens} tokens",
        _plain,
        lambda: (choices(tokens, topk, experts), experts),
        lambda ids, _: ids.nbytes,
        ours=sort_slots,
    )


def _sample(topk: int, experts: int, size: int) -> Case:
    return routing(max(1, size // (2048 * topk)), topk, experts)


WORKLOADS = Workloads(
    benchmarks=[routing(128, 8, 256), *[routing(*layer[:3]) for layer in LAYERS[:2]]],
    samples=[partial(_sample, 6, 160), partial(_sample, 4, 60), partial(_sample, 8, 1000)],
    small=[routing(4, 8, 128)],
    growing=lambda n: routing(n, 2, 8),
)
