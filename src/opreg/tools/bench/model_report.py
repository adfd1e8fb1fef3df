"""The tables of whole models, and whether they meet what is asked of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from opreg.core.text import table
from opreg.tools.bench.models import ACCELERATE, EAGER, ENABLE, LIGER, RIVALS

# One job of one model, fit for JSON. Each measurement is a dict, by the sides that did not fail.
Row = dict[str, Any]

NO_SLOWER = 0.98
GENERATION_SPEEDUP = 1.3
TRAINING_MEMORY = 0.6  # of eager's peak
COMPILE_SECONDS = 20
# Of a result's norm. Rounding alone flips near ties in a router, which moves a few tokens a lot.
MAX_DIFFERENCE = 0.1


def models_table(rows: list[Row]) -> str:
    failures = {
        f"- {side} failed on {row['model']}: {error}": None
        for row in rows
        for side, error in row["errors"].items()
    }
    sections = [
        "Whole models in bf16, with `enable` alone. Peak memory is eager's, then opreg's. Compile "
        "time is from a cold Triton cache, and includes the model's jobs above.",
        _enabled_table(_having(rows, ENABLE)),
        "With `accelerate` and `enable`, beside Liger-Kernel and `torch.compile` of each layer: "
        "milliseconds, and the speed-up over eager. Peak memory is in the columns' order.",
        _accelerated_table(_having(rows, ACCELERATE)),
        "\n".join(failures),
    ]
    return "\n\n".join(sections).rstrip()


def _having(rows: list[Row], side: str) -> list[Row]:
    return [row for row in rows if side in row["seconds"] or side in row["errors"]]


def _enabled_table(rows: list[Row]) -> str:
    header = ("model", "job", "eager ms", "opreg ms", "speed-up", "peak MiB", "difference")
    cells = [
        [
            row["model"],
            row["job"],
            *(_number(row["seconds"], side, ".1f", 1e3) for side in (EAGER, ENABLE)),
            _number(row["speedups"], ENABLE, ".3f"),
            _peaks(row, (EAGER, ENABLE)),
            *_our_facts(row, ENABLE),
        ]
        for row in rows
    ]
    return table((*header, "compile s", "goal"), cells)


def _accelerated_table(rows: list[Row]) -> str:
    header = ("model", "job", "eager", "opreg", "Liger", "torch.compile", "peak MiB", "difference")
    cells = [
        [
            row["model"],
            row["job"],
            _number(row["seconds"], EAGER, ".1f", 1e3),
            *(_timing(row, side) for side in (ACCELERATE, *RIVALS)),
            _peaks(row, (EAGER, ACCELERATE, *RIVALS)),
            *_our_facts(row, ACCELERATE),
        ]
        for row in rows
    ]
    return table((*header, "compile s", "goal"), cells)


def _number(values: dict[str, float], side: str, form: str, scale: float = 1) -> str:
    return format(values[side] * scale, form) if side in values else "none"


def _timing(row: Row, side: str) -> str:
    if side not in row["seconds"] | row["errors"]:
        return "not run"
    if not _is_right(row, side):
        return f"wrong by {row['differences'][side]:.1e}" if side in row["seconds"] else "failed"
    return f"{row['seconds'][side] * 1e3:.1f} ({row['speedups'][side]:.2f})"


def _peaks(row: Row, sides: Iterable[str]) -> str:
    return ", ".join(_number(row["peak_bytes"], side, ".0f", 2**-20) for side in sides)


def _our_facts(row: Row, side: str) -> list[str]:
    differences = row["differences"]
    difference = "none" if differences.get(side) == 0 else _number(differences, side, ".1e")
    return [difference, _number(row["compile_seconds"], side, ".1f"), verdict(row, side)]


def _is_right(row: Row, side: str) -> bool:
    return side in row["differences"] and row["differences"][side] <= MAX_DIFFERENCE


def verdict(row: Row, side: str) -> str:
    if side in row["errors"]:
        return "MISSED a result"
    speedup, peaks = row["goals"][side], row["peak_bytes"]
    if row["serving"]:
        speedup = NO_SLOWER if side == ENABLE else GENERATION_SPEEDUP
    kept = {f"{speedup} × eager": row["speedups"][side] >= speedup}
    unjudged = []
    if side == ENABLE:
        kept["peak memory"] = peaks[side] <= peaks[EAGER]
        kept["compile time"] = row["compile_seconds"][side] < COMPILE_SECONDS
    elif not row["serving"]:
        rivals = [rival for rival in RIVALS if _is_right(row, rival)]
        unjudged = [rival for rival in RIVALS if rival not in rivals]
        kept |= {f"ahead of {r}": row["seconds"][side] < row["seconds"][r] for r in rivals}
        if row["kind"] == "training_step":
            limit = TRAINING_MEMORY * peaks[EAGER]
            kept[f"{TRAINING_MEMORY} × eager's memory"] = peaks[side] <= limit
            kept["liger's memory"] = LIGER not in rivals or peaks[side] <= peaks[LIGER]
    kept["agreement"] = _is_right(row, side)
    misses = [goal for goal, met in kept.items() if not met]
    outcome = f"MISSED {', '.join(misses)}" if misses else "met"
    return f"{outcome}; not judged against {' or '.join(unjudged)}" if unjudged else outcome
