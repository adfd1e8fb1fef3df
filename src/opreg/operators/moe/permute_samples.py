"""Packing tokens for the experts."""

from torch import Tensor

from opreg.operators.moe.functions import permute_rows
from opreg.operators.moe.sort_samples import maps, step_workloads
from opreg.runtime.samples import Case, Goal, random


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


WORKLOADS = step_workloads(layer)
