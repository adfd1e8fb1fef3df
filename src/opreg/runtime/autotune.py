"""`autotune=True`: tune a shape class on the first call in it, and keep the result on disk."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from opreg.core.device import CompileError, Device
from opreg.core.op import Entry
from opreg.core.plan import Config, Decline
from opreg.formats.config.document import ConfigError
from opreg.formats.config.files import ConfigFile
from opreg.formats.config.writer import save, versions
from opreg.runtime.checks.trial import Trial
from opreg.runtime.checks.updates import UpdateTrial
from opreg.runtime.planned import Planned

ROUNDS, CALLS = 3, 5
TELLING_BYTES = 2**20
NOISE = 1.03  # native must win by more than this


def folder(simulated: bool) -> Path:
    from platformdirs import user_cache_path

    # The interpreter's timings say nothing of the card that it stands in for.
    return user_cache_path("opreg") / ("simulated" if simulated else "tuned")


def workload_folder(simulated: bool) -> Path:
    """Of what `opreg tune --workload` found, which every scope reads. It holds for one release's
    kernels, and would otherwise hide the next one's configs.
    """
    from opreg import __version__

    return folder(simulated).with_name(f"{'simulated-' * simulated}configs-{__version__}")


def card_file(where: Path, backend: str, card: str) -> Path:
    """Each torch and Triton has its own, so that environments which share a cache keep theirs."""
    built_on = "_".join(f"{name}-{version}" for name, version in versions().items())
    return where / f"{card_name(backend, card)}_{built_on.replace('+', '-')}.yaml"


def card_name(backend: str, card: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", f"{backend} {card}".lower()))


def is_current(file: ConfigFile) -> bool:
    """Another torch has other kernels to race, and another Triton compiles ours otherwise."""
    return all(str(file.measured.get(name, ours)) == ours for name, ours in versions().items())


def tune_class(planned: Planned, trial: Trial | UpdateTrial) -> Entry:
    """The entry with the fastest right candidate; unmeasured if the call settles nothing."""
    target, plan, entry = planned.target, planned.plan, planned.entry
    times: list[tuple[float, Config]] = []
    for config in entry.configs_to_try():
        with suppress(Decline, CompileError):
            candidate = planned.plan_with(config)
            if trial.fault(candidate) is None:
                times.append((_time(target.device, trial.runner(candidate)), config))
    if not times:
        return entry
    best, config = min(times, key=lambda each: each[0])
    tuned = entry._replace(config=config, measured=True)
    if _time(target.device, trial.natively) * NOISE >= best:
        # Without a threshold, a class that went native opens no lower than it was seen to win.
        below = entry.native_below or (plan.size if entry.use == "native" else 0)
        return tuned._replace(use="kernel", native_below=min(below, plan.size))
    if entry.use == "kernel":
        return tuned._replace(native_below=max(entry.native_below, 2 * plan.size))
    # It was expected to lose at any size. Only a call that is more than its launch can agree.
    return tuned if plan.size >= TELLING_BYTES else entry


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
    path = card_file(where, backend, card)
    try:
        where.mkdir(parents=True, exist_ok=True)
        # An upper bound was not measured here: it came from some other file.
        save(path, backend, card, op, {shape_class: entry._replace(native_above=None)})
    except (OSError, ConfigError) as error:
        warnings.warn(f"opreg could not save what it tuned: {error}", stacklevel=2)
