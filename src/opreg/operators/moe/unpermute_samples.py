"""The weighted combine."""

from functools import partial

import torch
from torch import Tensor

from opreg.operators.moe.functions import unpermute_rows
from opreg.operators.moe.sort_samples import maps, step_workloads
from opreg.runtime.samples import Case, Goal, random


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


WORKLOADS = step_workloads(layer, (256, 8, 160, 5120))
