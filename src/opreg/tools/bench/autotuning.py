"""Let a rival's autotuners try all their candidates in seconds, where they would take minutes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from opreg.tools.bench.clock import FLUSH_BYTES

THREADS = 4
REPEATS = 3


@cache
def hasten_autotuning() -> None:
    """For the rest of the process."""
    from opreg.core import compiler  # which loads Triton

    compiler.hasten_autotuners(THREADS, _best_time)


def _best_time(
    call: Callable[[], object], *_: Any, quantiles: Sequence[float] | None = None, **__: Any
) -> float | list[float]:
    """In ms, with a cold L2. The best of a few, as other processes may be using the card."""
    runtime = torch.get_device_module()
    flush = torch.empty(
        FLUSH_BYTES, dtype=torch.int8, device=torch.accelerator.current_accelerator()
    )
    call()
    events = [[runtime.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, end in events:
        for _flush in range(3):  # they hide the host's time to launch
            flush.zero_()
        start.record()
        call()
        end.record()
    runtime.synchronize()
    best = min(start.elapsed_time(end) for start, end in events)
    return [best] * len(quantiles) if quantiles else best
