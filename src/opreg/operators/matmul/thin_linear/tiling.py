"""Which tiles a product takes."""

from __future__ import annotations

import torch

from opreg.blocks import thin
from opreg.core.op import Target
from opreg.core.plan import Config

CLASSES = {"rows_1": 1, "rows_8": 8, "rows_16": 16, "rows_64": 64}  # the most of each
MOST_ROWS = max(CLASSES.values())
SETTINGS = thin.SETTINGS


def tiling(
    target: Target, height: int, width: int, depth: int, dtype: torch.dtype
) -> tuple[str, Config]:
    name = next(name for name, rows in CLASSES.items() if height <= rows)
    config = target.config(name)
    steps = max(thin.LEAST_DEPTH, config["DEPTH"] * 2 // dtype.itemsize)
    return name, {**config, "ROWS": CLASSES[name], "DEPTH": steps}
