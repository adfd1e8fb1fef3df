"""Time whole models with and without a plain `enable()`, each model in a process of its own."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from itertools import accumulate
from multiprocessing import get_context
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opreg
from opreg.bench.models import (
    ARCHITECTURES,
    JOBS,
    NEW_TOKENS,
    Job,
    build,
    generation,
    prompt,
    shortfall,
)
from opreg.core.text import table

ROUNDS = 7
SERVING_ROUNDS = 15  # the host's speed varies more than the device's
NO_SLOWER = 0.98
COMPILE_SECONDS = 20
# Of a result's norm. Rounding alone flips near ties in a router, which moves a few tokens a lot.
MAX_DIFFERENCE = 0.1


class Side(NamedTuple):
    seconds: float
    peak_bytes: int


class Comparison(NamedTuple):
    eager: Side
    ours: Side
    speedup: float  # the median over rounds, since the host's speed drifts between them
    difference: float


def run_models(device: torch.device) -> str:
    with ExitStack() as stack:
        workers, first_runs = {}, {}
        for name in ARCHITECTURES:
            cold_cache = stack.enter_context(tempfile.TemporaryDirectory())
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            first_runs[name] = workers[name].submit(_first_runs, name, device, cold_cache)
        # Compiling keeps one core busy, so the models do it side by side. Each is timed alone.
        firsts = {name: future.result() for name, future in first_runs.items()}
        rows: list[list[object]] = []
        for name, worker in workers.items():
            comparisons = [worker.submit(_compare, name, device, job).result() for job in JOBS]
            worker.shutdown(wait=False)
            rows += _rows(name, comparisons, firsts[name])
    header = ("model", "job", "eager ms", "opreg ms", "speed-up", "peak MiB", "difference")
    return (
        "Whole models in bf16. Peak memory is eager's, then opreg's. Compile time is from a cold "
        "Triton cache, and includes the model's jobs above.\n\n"
    ) + table((*header, "compile s", "goal"), rows)


def _rows(name: str, comparisons: list[Comparison], firsts: list[float]) -> Iterator[list[object]]:
    stalls = [max(0, first - each.ours.seconds) for first, each in zip(firsts, comparisons)]
    for job, each, compiling in zip(JOBS, comparisons, accumulate(stalls)):
        asked = NO_SLOWER if job.serving else ARCHITECTURES[name].speedup
        yield [
            f"{name}, {ARCHITECTURES[name].config['num_hidden_layers']} layers",
            job,
            *(f"{side.seconds * 1e3:.1f}" for side in (each.eager, each.ours)),
            f"{each.speedup:.3f}",
            ", ".join(f"{side.peak_bytes / 2**20:.0f}" for side in (each.eager, each.ours)),
            f"{each.difference:.1e}" if each.difference else "none",
            f"{compiling:.1f}",
            verdict(each, asked, compiling),
        ]


def verdict(comparison: Comparison, speedup: float, compile_seconds: float) -> str:
    kept = {
        f"{speedup} × eager": comparison.speedup >= speedup,
        "peak memory": comparison.ours.peak_bytes <= comparison.eager.peak_bytes,
        "agreement": comparison.difference <= MAX_DIFFERENCE,
        "compile time": compile_seconds < COMPILE_SECONDS,
    }
    misses = [goal for goal, met in kept.items() if not met]
    return f"MISSED {', '.join(misses)}" if misses else "met"


def difference(ours: Tensor, eager: Tensor) -> float:
    """Relative to the norm of eager's result."""
    return ((ours.float() - eager).norm() / eager.float().norm()).item()


@cache
def _model(name: str, device: torch.device) -> Any:
    return build(ARCHITECTURES[name], device)


def _call(name: str, device: torch.device, job: Job, longer: int = 0) -> partial[Tensor]:
    # cuDNN builds an attention kernel for each new length, which would drown everything else.
    torch.backends.cuda.enable_cudnn_sdp(not job.serving)
    model = _model(name, device)
    return partial(job.run, model, prompt(model, job.batch, job.length + longer))


def _first_runs(name: str, device: torch.device, triton_cache: str) -> list[float]:
    """Seconds for each job's first patched run. Eager goes first, and pays for its own start."""
    os.environ["TRITON_CACHE_DIR"] = triton_cache
    seconds = []
    for call in (_call(name, device, job) for job in JOBS):
        call()
        with opreg.use():
            seconds.append(_measure(call, device).seconds)
    torch.get_device_module(device).empty_cache()
    return seconds


def _compare(name: str, device: torch.device, job: Job) -> Comparison:
    call = _call(name, device, job)
    with opreg.use():
        result = call()
    expected = call()
    if job.run is not generation:
        differs_by = difference(result, expected)
    else:
        model, tokens = call.args
        differs_by = 0 if result.equal(expected) else shortfall(model, tokens, result)
    del result, expected
    eager: list[Side] = []
    ours: list[Side] = []
    turns: list[tuple[Any, list[Side]]] = [(nullcontext(), eager), (opreg.use(), ours)]
    for number in range(SERVING_ROUNDS if job.serving else ROUNDS):
        if job.serving:
            call = _call(name, device, job, longer=(number + 1) * (NEW_TOKENS + 1))
            call()  # so that neither side pays what a new length costs PyTorch itself
        turns.reverse()
        for scope, sides in turns:
            with scope:
                sides.append(_measure(call, device))
    speedup = median(native.seconds / patched.seconds for native, patched in zip(eager, ours))
    return Comparison(_typical(eager), _typical(ours), speedup, differs_by)


def _measure(call: Callable[[], object], device: torch.device) -> Side:
    runtime = torch.get_device_module(device)
    runtime.synchronize()
    runtime.reset_peak_memory_stats()
    started = time.perf_counter()
    call()
    runtime.synchronize()
    seconds = time.perf_counter() - started
    # As requested: which cached block serves a request varies from run to run.
    return Side(seconds, runtime.memory_stats()["requested_bytes.all.peak"])


def _typical(sides: list[Side]) -> Side:
    return Side(median(side.seconds for side in sides), max(side.peak_bytes for side in sides))
