"""Shape classes, settings, and the tile that they give a call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opreg.core.op import FLAG, Target, powers_of_two
from opreg.operators.attention.problem import LEAST_TILE, Problem

ROW_BYTES = 256  # that configs are written for, and twice that if `wide`. Longer rows cut the tile.
USUAL_LENGTH = 128  # a program whose lengths do not vary mostly takes a multiple of this
FIXED_TILE = 64, 64  # queries and keys
FIXED_REGISTERS = 168  # the lowest cap that leaves room for the second sum
RAGGED_STEP = 32  # at most, as the addresses of a ragged mask fill many registers

# The numbers are the heads' sizes, rounded up; `wide` is for larger ones and for fp32. `masked`
# also has the causal calls that the native kernel would most likely have to plan first.
_CLASSES = (
    *[f"{kind}_{size}" for kind in ("plain", "masked") for size in (64, 128, "wide")],
    "biased",
)
_TILE = {
    "ROWS": powers_of_two(LEAST_TILE, 256),
    "KEYS": powers_of_two(LEAST_TILE, 256),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4, 5),
    "REGISTERS": (0, 96, 128, 168),  # a cap, so that more programs share a core; 0 for none
}
FORWARD: dict[str, Any] = {
    "classes": (*_CLASSES, "decode"),
    "settings": _TILE | {"TASKS_PER_CORE": (1, 2, 3, 4, 6, 8), "fixed_order": FLAG},
    "invariant": True,
    "rounds_midway": True,
}
STEP: dict[str, Any] = FORWARD | {
    "classes": ("decode",),
    "settings": FORWARD["settings"]
    | {"LEAST_SPLIT": range(1, 65), "AHEAD": range(0, 4097)},  # in tiles, and in keys
}
BACKWARD: dict[str, Any] = {
    "classes": _CLASSES,
    "settings": _TILE | {f"keys_{name}": values for name, values in _TILE.items()},
    "rounds_midway": True,
}


def class_of(problem: Problem) -> str:
    is_fresh = problem.is_replanned and problem.causal and problem.q.shape[2] % USUAL_LENGTH != 0
    kind = "masked" if problem.mask or is_fresh else "plain"
    if problem.q.dtype == torch.float32:  # longer rows of it spill, and skipping gains little
        return f"{kind}_wide" if problem.row_bytes <= ROW_BYTES else "plain_wide"
    if problem.row_bytes > ROW_BYTES:
        return f"{kind}_wide"
    if problem.is_biased:
        return "biased"
    return f"{kind}_{128 if problem.row_bytes == ROW_BYTES else 64}"


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int = 0

    def buffer_bytes(self, problem: Problem) -> int:
        """From what Huawei's compiler accepts."""
        width = problem.row_bytes // problem.q.dtype.itemsize
        for_scores = (144 if problem.seed else 48) * self.rows * self.keys
        return for_scores + 20 * (self.rows + self.keys) * width

    def fitted(self, target: Target, problem: Problem, row_bytes: int) -> Tile:
        cut = max(1, problem.row_bytes // row_bytes)
        rows, keys = max(LEAST_TILE, self.rows // cut), max(LEAST_TILE, self.keys // cut)
        tile, room = Tile(rows, keys, *self[2:]), target.device.limits.buffer_bytes
        if problem.mask and target.device.limits.has_few_cores:  # more overflows at any width
            tile = tile._replace(rows=min(rows, 32), keys=LEAST_TILE)
        while tile.buffer_bytes(problem) > room and max(tile[:2]) > LEAST_TILE:
            longer = "keys" if tile.keys >= tile.rows else "rows"
            tile = tile._replace(**{longer: getattr(tile, longer) // 2})
        return tile

    def for_launch(self, target: Target, problem: Problem, step: int) -> dict[str, Any]:
        """`step` is the side along which the kernel walks."""
        cap = {"maxnreg": self.registers} if self.registers and target.device.runs_ptx else {}
        return cap | {
            "ROWS": self.rows,
            "KEYS": self.keys,
            "FEWER": min(step, RAGGED_STEP),
            "STAGES": self.stages,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "buffer_bytes": self.buffer_bytes(problem),
        }


def configured_tile(target: Target, problem: Problem, shape_class: str, prefix: str = "") -> Tile:
    tile = Tile(*[target.config(shape_class)[prefix + name] for name in _TILE])
    return tile.fitted(target, problem, ROW_BYTES * (2 if shape_class.endswith("wide") else 1))


def has_fixed_order(target: Target, shape_class: str) -> bool:
    return bool(target.invariant or target.config(shape_class)["fixed_order"])


def forward_tile(target: Target, problem: Problem, shape_class: str, decodes: bool) -> Tile:
    """No config may change a bit of a fixed order, and decoding must then reduce a tile as prefill
    does. A core's buffer must hold a second sum.
    """
    tile = configured_tile(target, problem, shape_class)
    has_few_cores = target.device.limits.has_few_cores
    if has_fixed_order(target, shape_class):
        # On few cores a mask leaves room for the least tile only, and must not change the order.
        rows, keys = (LEAST_TILE, LEAST_TILE) if has_few_cores else FIXED_TILE
        registers = tile.registers and max(tile.registers, FIXED_REGISTERS)
        return Tile(rows, keys, 4, tile.stages, registers).fitted(target, problem, ROW_BYTES)
    if decodes and problem.row_bytes < ROW_BYTES and not has_few_cores:
        tile = tile._replace(keys=2 * tile.keys)  # it waits for memory, so bytes are what counts
    return tile._replace(rows=LEAST_TILE) if decodes and problem.group <= LEAST_TILE else tile
