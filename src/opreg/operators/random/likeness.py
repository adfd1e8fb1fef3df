"""How ops that draw are declared, and how their results are compared with PyTorch's."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.strided import SETTINGS
from opreg.core.op import Bound, op

# Samples of one distribution lie further apart than this many `sqrt(2 / n)` once in a million.
CHANCE_GAP = 2.7


def _in_distribution(ours: list[Tensor], native: list[Tensor], *_: Any) -> list[Tensor]:
    """Native's results in place of those of ours that pass Kolmogorov and Smirnov's test."""
    return [theirs if is_alike(mine, theirs) else mine for mine, theirs in zip(ours, native)]


def is_alike(one: Tensor, other: Tensor) -> bool:
    samples = [each.cpu().flatten().double().nan_to_num().sort().values for each in (one, other)]
    first, second = [torch.searchsorted(each, torch.cat(samples), right=True) for each in samples]
    return bool(((first - second).abs() <= CHANCE_GAP * (2 * one.numel()) ** 0.5).all())


drawing = partial(
    op, settings=SETTINGS, matches="distribution", ambiguous=_in_distribution, bound=Bound.REDUCE
)
