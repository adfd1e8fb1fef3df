"""Time whole models: eager, with `enable`, with `accelerate` as well, and with the rivals.

Each rival has processes of its own. They compile side by side, and are timed one at a time.
"""

from __future__ import annotations

import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate, product
from statistics import median
from typing import Any

import torch
from torch import Tensor

from opreg.tools.bench.model_report import Row
from opreg.tools.bench.model_stage import Sample, Stage
from opreg.tools.bench.models import (
    ACCELERATE,
    ARCHITECTURES,
    COMPILE,
    EAGER,
    ENABLE,
    JOBS,
    LIGER,
    NEW_TOKENS,
    RIVALS,
    Architecture,
    Job,
    generation,
)
from opreg.tools.bench.worker import new_process, summary_of

OUR_PATIENCE = 600  # seconds for any one step, which may have to build the gate
COMPILING = 8  # times a rival's patience: Liger autotunes 240 kernels for an MoE model
RIVALS_ROUNDS = 3  # of a job that is bound by the host, where no goal depends on them

_stages: dict[int, Stage] = {}  # of a worker's process


class Crew:
    """A process with a `Stage`. A side that fails there is given no more work."""

    def __init__(self, stage: Stage, patience: int) -> None:
        self.owner, self.jobs = stage.owner, stage.jobs
        self.patience = patience if stage.owner in RIVALS else OUR_PATIENCE
        self.errors: dict[str, str] = {}
        self.compile_times: dict[str, dict[Job, float]] = {}
        self._stage = stage
        self.process = new_process()

    def ask(self, side: str, step: Callable[..., Any], *args: Any) -> Any:
        """What the stage's method returns, or `None` if the side has failed."""
        if side in self.errors:
            return None
        started = time.monotonic()
        limit = self.patience * (COMPILING if step is Stage.rehearse else 1)
        try:
            return self.process.submit(_perform, id(self), self._stage, limit, step, *args).result()
        except Exception as error:
            is_late = time.monotonic() - started >= limit > 0
            self.errors[side] = f"took more than {limit} s" if is_late else summary_of(error)
            return None

    def rehearse(self) -> None:
        if self.owner != EAGER:
            return self.ask(self.owner, Stage.rehearse)
        with tempfile.TemporaryDirectory() as cold_cache:
            for side in (ENABLE, ACCELERATE):
                times = self.ask(side, Stage.compile_times, side, cold_cache) or {}
                self.compile_times[side] = dict(zip(times, accumulate(times.values())))


def _perform(key: int, stage: Stage, limit: int, step: Callable[..., Any], *args: Any) -> Any:
    signal.alarm(limit)  # ends the process, wherever a compiler is stuck
    try:
        return step(_stages.setdefault(key, stage), *args)
    finally:
        signal.alarm(0)


def models_lacking(rows: Sequence[Row]) -> dict[str, Architecture]:
    """By their names in a table."""
    named = {
        f"{name}, {each.config['num_hidden_layers']} layers": each
        for name, each in ARCHITECTURES.items()
    }
    counts = Counter(row["model"] for row in rows)
    return {name: each for name, each in named.items() if counts[name] < len(JOBS)}


def measure_models(
    device: torch.device,
    architectures: Mapping[str, Architecture],
    patience: int,
    jobs: Sequence[Job] = JOBS,
) -> Iterator[Row]:
    """A rival gets `patience` seconds for a step, and `COMPILING` times that to compile."""
    with ExitStack() as stack:
        crews = {
            name: [Crew(stage, patience) for stage in _stages_of(each, device, jobs)]
            for name, each in architectures.items()
        }
        everyone = [crew for its in crews.values() for crew in its]
        threads = stack.enter_context(ThreadPoolExecutor(len(everyone)))
        for crew in everyone:
            stack.callback(crew.process.shutdown, wait=False)
        print("compiling for the models", file=sys.stderr)
        # Ours go first, as their compile time is measured and the rivals would take the cores.
        list(threads.map(Crew.rehearse, [crew for crew in everyone if crew.owner not in RIVALS]))
        list(threads.map(Crew.rehearse, [crew for crew in everyone if crew.owner in RIVALS]))
        for name, architecture in architectures.items():
            print(f"measuring {name}", file=sys.stderr)
            list(threads.map(lambda crew: crew.ask(crew.owner, Stage.load), crews[name]))
            goals = {ENABLE: architecture.speedup, ACCELERATE: architecture.fused_speedup}
            for job in jobs:
                yield _compare(name, goals, job, crews[name])
            list(threads.map(lambda crew: crew.ask(crew.owner, Stage.release, True), crews[name]))


def _stages_of(model: Architecture, device: torch.device, jobs: Sequence[Job]) -> Iterator[Stage]:
    yield Stage(model, device, EAGER, list(jobs))
    if its := [job for job in jobs if LIGER in job.sides]:
        yield Stage(model, device, LIGER, its)
    # One for each job, or a job would run on graphs that were made dynamic for another.
    yield from (Stage(model, device, COMPILE, [job]) for job in jobs if COMPILE in job.sides)


def _compare(model: str, goals: dict[str, float], job: Job, crews: list[Crew]) -> Row:
    ours = crews[0]
    by_owner = {crew.owner: crew for crew in crews if job in crew.jobs}
    crew_of = {side: by_owner[side] if side in RIVALS else ours for side in job.sides}
    sides_of = {crew: [s for s in crew_of if crew_of[s] is crew] for crew in crew_of.values()}
    results: dict[str, Any] = {}
    samples: dict[str, list[Sample]] = defaultdict(list)
    # The host's speed drifts, so sides take turns. Large jobs cannot all hold their memory at once.
    for group in [list(sides_of)] if job.serving else [[crew] for crew in sides_of]:
        for crew in group:
            results |= {side: crew.ask(side, Stage.result, job, side) for side in sides_of[crew]}
        for number, crew in product(range(job.rounds), group):
            if job.serving and crew is not ours and number >= RIVALS_ROUNDS:
                continue
            longer = (number + 1) * (NEW_TOKENS + 1) * job.serving
            if longer:
                crew.ask(crew.owner, Stage.warm_up, job, longer)
            sides_of[crew].reverse()
            for side in sides_of[crew]:
                samples[side].append(crew.ask(side, Stage.sample, job, side, longer))
        for crew in group:
            crew.ask(crew.owner, Stage.release)

    errors = {side: crew.errors[side] for side, crew in crew_of.items() if side in crew.errors}
    if EAGER in errors:
        raise RuntimeError(f"{model} failed in eager PyTorch: {errors[EAGER]}")
    done = {side: samples[side] for side in job.sides if side not in errors}
    return {
        "model": model,
        "job": str(job),
        "kind": job.run.__name__,
        "serving": job.serving,
        "goals": goals,
        "seconds": {side: median(each.seconds for each in its) for side, its in done.items()},
        "speedups": {
            side: median(eager.seconds / each.seconds for eager, each in zip(done[EAGER], its))
            for side, its in done.items()
        },
        "peak_bytes": {side: max(each.peak_bytes for each in its) for side, its in done.items()},
        "differences": {side: _differs(ours, job, results[side], results[EAGER]) for side in done},
        "compile_seconds": {s: its[job] for s, its in ours.compile_times.items() if job in its},
        "errors": errors,
    }


def _differs(ours: Crew, job: Job, result: Any, expected: Any) -> float:
    if (result == expected).all():
        return 0
    if job.run is generation:
        return ours.ask(EAGER, Stage.shortfall, job, result)
    return difference(torch.from_numpy(result), torch.from_numpy(expected))


def difference(ours: Tensor, eager: Tensor) -> float:
    """Relative to the norm of eager's result."""
    return ((ours.float() - eager).norm() / eager.float().norm()).item()
