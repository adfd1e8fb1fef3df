"""The cases of `opreg check --invariant`."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from importlib.util import find_spec

import opreg
from opreg.tools.invariance import models, ops

Outcome = tuple[str, str]  # "passed", "skipped" or "FAILED", and a detail


def cases(
    device: str, scope: Callable[..., opreg.use]
) -> dict[tuple[str, str], Callable[[], Outcome]]:
    """By op or model, and name. The interpreter gets small sizes."""
    is_simulated = device == "cpu"
    of_ops, of_models = (
        (each.SIMULATED if is_simulated else each.ON_CARD) for each in (ops, models)
    )
    runs = lru_cache(1)(partial(models.Runs, device=device, scale=of_models))

    def outcome(difference: Callable[[], str | None], *needed: str) -> Outcome:
        if lacking := [name for name in needed if find_spec(name) is None]:
            return "skipped", f"{lacking[0]} is not installed"
        with scope(invariant=True, force=False):
            found = difference()
        return ("FAILED", found) if found else ("passed", "the same bits")

    def of_model(subject: models.Subject, way: str) -> str | None:
        return runs(subject).difference(way)

    found: dict[tuple[str, str], Callable[[], Outcome]] = {}
    for each in ops.PROPERTIES:
        for dtype in ops.DTYPES:
            name = f"{each.name}, {str(dtype).removeprefix('torch.')}"
            found[each.op, name] = partial(
                outcome, partial(ops.difference, each, dtype, device, of_ops)
            )
    for subject in models.SUBJECTS:
        needed = ["transformers", *["peft"] * subject.lora]
        for way in models.ways(of_models):
            found[str(subject), way] = partial(outcome, partial(of_model, subject, way), *needed)
    return found
