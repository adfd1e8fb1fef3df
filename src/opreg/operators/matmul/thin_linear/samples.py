"""The four launches of a dense decoder layer, around its attention."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opreg.operators.matmul.thin_linear.op import thin_linear
from opreg.operators.matmul.thin_linear.reference import Layers
from opreg.runtime.samples import NEAR_THE_FLOOR, random, samples


def _weight(width: int, depth: int) -> Tensor:
    return random(width, depth).mul_(depth**-0.5)


@samples(
    thin_linear,
    tune=[(1, 1024), (5, 1024), (12, 1024), (40, 1024)],
    bench=[(14336, 1, 4096), (14336, 16, 4096), (8192, 4, 2048)],
    small=[(64, 1, 256)],
    goal=NEAR_THE_FLOOR,
)
def gate_and_up(width: int, rows: int = 2, depth: int = 64) -> tuple[Any, ...]:
    weights = [_weight(width, depth), _weight(width, depth)]
    return (*Layers.plain(random(rows, depth), weights, norm=random(depth), activation="silu"),)
