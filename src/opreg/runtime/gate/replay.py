"""Hand a runner over to the gate, which then allocates and launches without Python."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import torch

from opreg.core.device import Device
from opreg.core.plan import OUT, extra
from opreg.runtime import gate
from opreg.runtime.step import Runner

NO_TENSOR = -1


@lru_cache(maxsize=1024)  # under `record()`, the gate asks at every call
def replay_of(runner: Runner, tensors: int, inplace: bool) -> Any:
    """`tensors` counts the call's own. The gate numbers those that it allocates after them."""
    written = NO_TENSOR if not runner.spans else 0 if inplace else tensors - 1
    allocations = [] if runner.spans else [runner.layout]
    places = {OUT: written if runner.spans else tensors}
    for number, layout in enumerate(runner.extras):
        places[extra(number)] = tensors + len(allocations) if layout else NO_TENSOR
        allocations += [layout] if layout else []
    launches = [
        (launcher.packed, programs, [places.get(p, p) for p in _flat(pointers)], _flat(scalars))
        for launcher, programs, pointers, scalars in runner.launches
    ]
    results = [places[position] for position in (OUT, *map(extra, range(runner.returned)))]
    *spans, written_bytes = runner.spans or [0]
    inputs = [(n, span, runner.twins[n]) for n, span in enumerate(spans) if span]
    return gate.module.Replay(
        *(_sample(runner.device), runner.device.stream_getter, allocations, launches, results),
        *(written, written_bytes, inputs, runner.layout if runner.resizes else None),
    )


def _flat(values: tuple[Any, ...]) -> list[int]:
    flat: list[int] = []
    for value in values:
        if isinstance(value, tuple):
            flat += _flat(value)
        else:
            flat.append(value)
    return flat


@cache
def _sample(device: Device) -> torch.Tensor:
    return torch.empty(0, device=device.device)
