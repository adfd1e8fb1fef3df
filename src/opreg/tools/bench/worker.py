"""Processes for the peers. They compile side by side, and then measure one at a time."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain
from math import ceil
from multiprocessing import get_context

import torch
from tqdm import tqdm

from opreg.core.workers import end_with_parent
from opreg.tools.bench.budget import Budget
from opreg.tools.bench.jobs import Job, Result, measure, warm_up
from opreg.tools.bench.peers import RIVALS

Step = Callable[[torch.device, str, Job], Result]

# How the processes are shared out: by how long each peer compiles.
EFFORT = {"opreg": 2, "opreg unforced": 1, "eager": 0, "compile": 8, "flaggems": 4, "liger": 1}
EFFORT |= {"opreg without": 0, "flash": 0}
COMPILING = 0.55  # of a budget


class Worker:
    """One process of one peer. After a crash, the next job gets a new one."""

    def __init__(self, device: torch.device, peer: str, timeout: int) -> None:
        self.device, self.peer = device, peer
        self.timeout = timeout if peer in RIVALS else 4 * timeout  # a miss of ours must be real
        self._process = new_process()

    def run(self, step: Step, job: Job, budget: Budget) -> Result | None:
        """`None` if the budget ended it."""
        # What has been compiled is timed in seconds, and all the other workers wait meanwhile.
        timeout = ceil(self.timeout / (3 if step is measure else 1))
        seconds, started = ceil(min(timeout, max(budget.left, 1))), time.monotonic()
        try:
            arguments = (step, self.device, self.peer, job, seconds)
            return self._process.submit(_guarded, *arguments).result()
        except (BrokenExecutor, RuntimeError) as error:
            self.close()
            self._process = new_process()
            if time.monotonic() - started < seconds:
                return {"error": summary_of(error), "fatal": True}
            late = {"error": f"took more than {timeout} s", "fatal": True}
            return late if seconds == timeout else None

    def close(self) -> None:
        self._process.shutdown(wait=False)


def measure_all(
    device: torch.device,
    work: Mapping[str, Sequence[Job]],
    timeout: int,
    processes: int,
    budget: Budget,
) -> Iterator[tuple[Job, str, Result]]:
    """Each peer's results for its jobs, as they come. The large calls go first."""
    effort = sum(EFFORT[peer] for peer, jobs in work.items() if jobs) or 1
    counts = {p: min(len(jobs), processes * EFFORT[p] // effort or 1) for p, jobs in work.items()}
    workers = [Worker(device, peer, timeout) for peer in work for _ in range(counts[peer])]
    queues = {peer: iter(sorted(jobs, key=_is_small)) for peer, jobs in work.items()}
    compiling, bar = (
        budget.share(COMPILING),
        tqdm(total=sum(map(len, work.values())), desc="compiling"),
    )

    def compile_jobs(worker: Worker) -> list[tuple[Worker, Job, Result]]:
        done = []
        for job in compiling.within(queues[worker.peer]):
            if (outcome := worker.run(warm_up, job, compiling)) is not None:
                done.append((worker, job, outcome))
            bar.update()
        return done

    with bar, ThreadPoolExecutor(max(1, len(workers)) if processes > 1 else 1) as threads:
        ready = sorted(chain(*threads.map(compile_jobs, workers)), key=lambda e: _is_small(e[1]))
    for worker, job, outcome in budget.within(tqdm(ready, "measuring")):
        # Any other error is tried again: it may have come from sharing the card's memory.
        result = outcome if "fatal" in outcome else worker.run(measure, job, budget)
        if result is not None:
            yield job, worker.peer, result
    for worker in workers:
        worker.close()


def _is_small(job: Job) -> bool:
    return job.kind != "device"


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), _set_up)


def _set_up() -> None:
    end_with_parent()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each would start a pool of its own
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _guarded(step: Step, device: torch.device, peer: str, job: Job, timeout: int) -> Result:
    signal.alarm(timeout)  # ends the process, wherever a compiler is stuck
    try:
        result = step(device, peer, job)
    except Exception as error:
        result = {"error": summary_of(error)}
    runtime = torch.get_device_module(device)
    runtime.synchronize()  # raises after a fault on the device
    runtime.empty_cache()
    signal.alarm(0)
    return result


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
