"""Processes for the peers. They compile side by side, and then measure one at a time."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import torch

from opreg.bench.jobs import Job, Result, measure, warm_up

Step = Callable[[torch.device, str, Job], Result]

# How the processes are shared out: by how long each peer compiles.
EFFORT = {"opreg": 2, "opreg unforced": 1, "eager": 0, "compile": 8, "flaggems": 4, "liger": 1}


class Worker:
    """One process of one peer. After a crash, the next job gets a new one."""

    def __init__(self, device: torch.device, peer: str, patience: int) -> None:
        self.device, self.peer, self.patience = device, peer, patience
        self._process = _process()

    def run(self, step: Step, job: Job) -> Result:
        started = time.monotonic()
        try:
            arguments = (step, self.device, self.peer, job, self.patience)
            return self._process.submit(_guarded, *arguments).result()
        except (BrokenExecutor, RuntimeError) as error:
            self.close()
            self._process = _process()
            if time.monotonic() - started >= self.patience:
                return {"error": f"took more than {self.patience} s", "fatal": True}
            return {"error": _summary(error), "fatal": True}

    def warm_up(self, jobs: Iterator[Job]) -> dict[Job, Result]:
        return {job: self.run(warm_up, job) for job in jobs}

    def close(self) -> None:
        self._process.shutdown(wait=False)


def measure_all(
    device: torch.device, peers: Sequence[str], jobs: list[Job], patience: int, processes: int
) -> dict[Job, dict[str, Result]]:
    effort = sum(EFFORT[peer] for peer in peers) or 1
    counts = {peer: min(len(jobs), processes * EFFORT[peer] // effort or 1) for peer in peers}
    workers = [Worker(device, peer, patience) for peer in peers for _ in range(counts[peer])]
    queues = {peer: iter(jobs) for peer in peers}
    print(f"compiling {len(jobs)} cases", file=sys.stderr)
    with ThreadPoolExecutor(len(workers) if processes > 1 else 1) as threads:
        warmed = list(threads.map(lambda worker: worker.warm_up(queues[worker.peer]), workers))

    results: dict[Job, dict[str, Result]] = {job: {} for job in jobs}
    for worker, outcomes in zip(workers, warmed):
        print(f"measuring {worker.peer}: {len(outcomes)} cases", file=sys.stderr)
        for job, outcome in outcomes.items():
            # Any other error is tried again: it may have come from sharing the card's memory.
            results[job][worker.peer] = outcome if "fatal" in outcome else worker.run(measure, job)
    for worker in workers:
        worker.close()
    return results


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), _set_up)


def _set_up() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each would start a pool of its own
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _guarded(step: Step, device: torch.device, peer: str, job: Job, patience: int) -> Result:
    signal.alarm(patience)  # ends the process, wherever a compiler is stuck
    try:
        result = step(device, peer, job)
    except Exception as error:
        result = {"error": _summary(error)}
    runtime = torch.get_device_module(device)
    runtime.synchronize()  # raises after a fault on the device
    runtime.empty_cache()
    signal.alarm(0)
    return result


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
