"""`autotune=True`: tune a shape class on the first call in it, and keep the result on disk."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter

from opreg.core.device import CompileError, Device
from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Config, Decline, Plan
from opreg.runtime.step import Runner
from opreg.runtime.trial import Call, agrees
from opreg.settings.writer import save

ROUNDS, CALLS = 3, 5
NOISE = 1.03  # native must win by more than this


def folder(simulated: bool) -> Path:
    from platformdirs import user_cache_path

    # The interpreter's timings say nothing of the card that it stands in for.
    return user_cache_path("opreg") / ("simulated" if simulated else "tuned")


def tune_class(
    op: Op, target: Target, plan: Plan, call: Call, prepare: Callable[[Target], Runner]
) -> Entry:
    """The entry with the fastest candidate that gives the right result on this call."""
    call, entry = call.on_scratch(), target.entries[plan.shape_class]
    expected = call.natively().to("cpu", copy=True)
    times: list[tuple[float, Config]] = []
    for config in entry.configs_to_try():
        with suppress(Decline, CompileError):
            runner = prepare(target.with_entry(plan.shape_class, Entry(config)))
            if "out" in call.kwargs:
                call.kwargs["out"].zero_()  # or a kernel that writes nothing would pass
            if agrees(call.on(runner), expected, op.exact):
                times.append((_time(target.device, partial(call.on, runner)), config))
    if not times:
        return entry._replace(native_above=0, measured=True)
    best, config = min(times, key=lambda each: each[0])
    entry = entry._replace(config=config, measured=True)
    if _time(target.device, call.natively) * NOISE >= best:
        return entry._replace(native_below=min(entry.native_below, plan.size))
    if entry.measure_first:  # it was expected to lose at any size, and one call agrees
        return entry._replace(native_above=0)
    return entry._replace(native_below=max(entry.native_below, 2 * plan.size))


def _time(device: Device, call: Callable[[], object]) -> float:
    """Wall time, which needs no buffer to flush the cache with in a program that is running."""

    def once() -> float:
        device.synchronize()
        started = perf_counter()
        for _ in range(CALLS):
            call()
        device.synchronize()
        return perf_counter() - started

    return min(once() for _ in range(ROUNDS))


def keep(where: Path, backend: str, card: str, op: str, shape_class: str, entry: Entry) -> None:
    """Add the entry to the card's file, which other processes may be writing too."""
    from filelock import FileLock

    path = where / f"{re.sub(r'[^a-z0-9]+', '-', f'{backend} {card}'.lower())}.yaml"
    try:
        where.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            save(path, backend, card, op, {shape_class: entry})
    except OSError as error:
        warnings.warn(f"opreg could not save what it tuned: {error}", stacklevel=2)
