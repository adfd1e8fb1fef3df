"""The projections and heads of language models, from one token to a training batch."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.operators.matmul import dense
from opreg.runtime.edges import Edge, Mover, edges_of_rows, whole_numbers
from opreg.runtime.samples import (
    BF16,
    FP32,
    NEAR_THE_FLOOR,
    Case,
    Goal,
    Pace,
    Workloads,
    random,
    samples,
)

FORCED = Pace(0.85, forced=True)
# Hidden size, width of the keys, and intermediate size.
MODELS = {
    "Llama-8B": (4096, 1024, 14336),
    "Qwen2.5-7B": (3584, 512, 18944),
    "Llama-1B": (2048, 512, 8192),
}


def _squared(x: Tensor) -> Tensor:
    return x @ x.t()


def _dot(to: Mover) -> Tensor:
    return to(whole_numbers(300))[::3] @ to(whole_numbers(100))


@samples(
    dense.mm,
    tune=[
        *[(1, 3072), (4, 3072), (6, 1024), (12, 4096), (16, 2048)],
        *[(64, 16384), (64, 8192), (64, 1024), (128, 1024), (256, 1024), (512, 1024)],
        *[(32, 65536), (192, 1024, FP32), (200, 1531)],
    ],
    bench=[
        (14336, 4096, 4096),
        (4096, 3001, 14336),
        (4096, 16384, 4096),
        (8192, 1280, 2048),
        (28672, 2048, 8192),
        (128256, 1500, 2048),
        (4096, 512, 4096),
    ],
    small=[(2048, 1, 2048), (512, 300, 512)],
    edges=[*edges_of_rows("mm", _squared), Edge("dot", "strided", _dot)],
    eager=torch.mm,
    goal=FORCED,
)
def layer(
    width: int, rows: int = 4, depth: int = 256, dtype: torch.dtype = BF16
) -> tuple[Tensor, ...]:
    return random(rows, depth, dtype=dtype), random(width, depth, dtype=dtype).t()


@samples(
    dense.mm,
    tune=[(512, 768)],
    bench=[(3001, 14336, 4096), (8192, 2048, 8192)],
    small=[],
    eager=torch.mm,
    goal=FORCED,
)
def weight_gradient(tokens: int, height: int = 64, width: int = 64) -> tuple[Tensor, ...]:
    return random(tokens, height).t(), random(tokens, width)


@samples(dense.addmm, tune=[(160, 1024)], small=[(512, 1, 512)], eager=torch.addmm)
def biased_layer(width: int, rows: int = 4, depth: int = 256) -> tuple[Tensor, ...]:
    return random(width), random(rows, depth), random(width, depth).t()


@samples(dense.bmm, bench=[(256, 1024, 128)], small=[], eager=torch.bmm, goal=FORCED)
def scores(heads: int, tokens: int = 192, size: int = 64) -> tuple[Tensor, ...]:
    return random(heads, tokens, size), random(heads, tokens, size).mT


@samples(dense.baddbmm, tune=[], small=[(4,)], eager=torch.baddbmm)
def biased_scores(heads: int) -> tuple[Tensor, ...]:
    return random(48), random(heads, 48, 64), random(heads, 48, 64).mT


@samples(dense.mv, tune=[], small=[(512,)], eager=torch.mv)
def one_token(width: int) -> tuple[Tensor, ...]:
    return random(width, 128), random(128)


@samples(dense.addmv, tune=[], small=[(512,)], eager=torch.addmv)
def one_token_biased(width: int) -> tuple[Tensor, ...]:
    return random(width), random(width, 128), random(128)


@samples(dense.dot, tune=[], small=[(512,)], eager=torch.dot)
def vectors(length: int) -> tuple[Tensor, ...]:
    return random(length), random(length)


def _projections(model: str, rows: int) -> tuple[list[Tensor], ...]:
    hidden, keys, inner = MODELS[model]
    widths = (hidden, keys, keys, hidden, inner, inner)
    shapes = [*[(width, hidden) for width in widths], (hidden, inner)] * 2
    return [random(rows, depth) for _, depth in shapes], [random(*shape) for shape in shapes]


def _in_a_row(inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """Each waits for the one before, as in a model, but none inherits its rounding."""
    return [linear(x, weight) for x, weight in zip(inputs, weights)]


def chain(model: str, rows: int, goal: Goal) -> Case:
    return Case(
        "mm",
        f"two layers of {model} in a chain, rows {rows}",
        _in_a_row,
        partial(_projections, model, rows),
        lambda inputs, weights: sum(each.nbytes for each in (*inputs, *weights)),
        goal,
    )


CHAINS = Workloads(
    benchmarks=[
        *(chain("Llama-8B", rows, Goal(1.1)) for rows in (1, 4, 16)),
        chain("Qwen2.5-7B", 8, Goal(1.1)),
        *(chain("Llama-1B", rows, NEAR_THE_FLOOR) for rows in (1, 16)),
    ],
    samples=[],
    small=[],
    growing=layer.growing,
)
