"""The two launches of a decoder's MLP."""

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
    tune=[(1, 1024), (1, 2304), (12, 1024), (40, 1024)],
    bench=[(14336, 1, 4096), (14336, 16, 4096), (8192, 4, 2048)],
    small=[(64, 1, 256)],
    goal=NEAR_THE_FLOOR,
)
def gate_and_up(width: int, rows: int = 2, depth: int = 64) -> tuple[Any, ...]:
    weights = [_weight(width, depth), _weight(width, depth)]
    return (*Layers.plain(random(rows, depth), weights, norm=random(depth), activation="silu"),)


@samples(
    thin_linear,
    tune=[(1, 4096), (1, 32768), (5, 2048), (12, 4096), (12, 16384), (40, 16384)],
    bench=[(4096, 1, 14336), (4096, 16, 14336)],
    small=[],
    goal=NEAR_THE_FLOOR,
)
def down_and_residual(width: int, rows: int = 2, depth: int = 64) -> tuple[Any, ...]:
    x, residual = random(rows, depth), random(rows, width)
    return (*Layers.plain(x, [_weight(width, depth)], residual=residual),)
