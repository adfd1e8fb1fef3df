"""Let a rival's autotuners try all their candidates in seconds, where they would take minutes."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from opreg.tools.bench.clock import FLUSH_BYTES

THREADS = 4
REPEATS = 3


@cache
def hasten_autotuning() -> None:
    """For the rest of the process."""
    import triton.testing

    tuner_class = triton.runtime.Autotuner
    prune = tuner_class.prune_configs

    def prune_and_compile(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        candidates = prune(tuner, keywords)
        with suppress(Exception):  # the tuner meets the error again, and knows what to do
            _compile(tuner, candidates, keywords)
        return candidates

    tuner_class.prune_configs = prune_and_compile
    triton.testing.do_bench = _best_time


def _compile(tuner: Any, candidates: list[Any], keywords: dict[str, Any]) -> None:
    """Each process in another order, so that they find each other's kernels on the disk."""
    import triton

    with (
        ThreadPoolExecutor(THREADS) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        for candidate in random.SystemRandom().sample(candidates, len(candidates)):
            given = keywords | candidate.all_kwargs()
            if candidate.pre_hook:  # it may set the tile of a descriptor
                candidate.pre_hook(tuner.nargs | given)
            tuner.fn.run(*tuner.nargs.values(), **given | {"warmup": True})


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
