"""Packing tokens for the experts."""

from functools import partial

from torch import Tensor

from opreg.bench.case import Case, Goal, Workloads, random
from opreg.bench.workloads.moe_sort import LAYERS, SAMPLE_ROWS, maps
from opreg.direct.moe import permute_rows


def _plain(x: Tensor, slots: Tensor, order: Tensor) -> Tensor:
    return x.index_select(0, order // slots.shape[1])


def layer(tokens: int, topk: int, experts: int, hidden: int) -> Case:
    return Case(
        "moe_permute",
        f"top-{topk} {tokens}x{hidden} bf16",
        _plain,
        lambda: (random(tokens, hidden), *maps(tokens, topk, experts)),
        lambda x, slots, _: x.nbytes + slots.nbytes,
        Goal(1.15),
        permute_rows,
    )


def _sample(topk: int, hidden: int, size: int) -> Case:
    return layer(max(1, size // (topk * hidden)), topk, 64, hidden)


WORKLOADS = Workloads(
    benchmarks=[layer(*each) for each in LAYERS],
    samples=[partial(_sample, *each) for each in SAMPLE_ROWS],
    small=[layer(4, 8, 128, 512)],
    growing=lambda n: layer(n, 2, 8, 64),
)
