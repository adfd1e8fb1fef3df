"""Time every peer on the ops' cases."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from opreg.core.locks import fork_safe_lock
from opreg.tools.bench.budget import Budget, OutOfTime
from opreg.tools.bench.goals import Results
from opreg.tools.bench.jobs import Job, Result, case_of, measure, warm_up
from opreg.tools.bench.peers import RIVALS, takes_part
from opreg.tools.bench.worker import Failed, Lost, Team, Worker

# How the processes are shared out among the peers that compile for long. Others get one.
EFFORT = {"opreg unforced": 7, "opreg": 2, "flaggems": 5, "compile": 4, "liger": 1}
# Most of a model's time goes to these, so they go first.
MAIN_WORKLOADS = ("sdpa", "sdpa_backward", "matmul")
# Of a budget: compiling takes up no new case after the first, and is ended at the second.
COMPILING, COMPILING_AT_MOST = 0.5, 0.6
LEAST_SECONDS = 10  # for another batch of cases


class Task(NamedTuple):
    job: Job
    peer: str

    @property
    def tier(self) -> int:
        """Large calls go before small ones. Forced runs say the least, but for the main ops."""
        if self.peer == "opreg" and self.job.workloads not in MAIN_WORKLOADS:
            return 2
        return int(self.job.kind != "device")


class Ready(NamedTuple):
    task: Task
    worker: Worker
    facts: Result | None  # `None` after an error that may have come from sharing the card's memory


def tasks_lacking(
    jobs: Iterable[Job], peers: Sequence[str], results: Mapping[Job, Results]
) -> list[Task]:
    """A case of each family in turn, so that a short budget reaches them all."""
    tasks = [
        Task(job, peer)
        for job in jobs
        for peer in peers
        if takes_part(peer, case_of(job)) and peer not in results.get(job, {})
    ]
    return sorted(
        tasks, key=lambda t: (t.tier, t.job.workloads not in MAIN_WORKLOADS, t.job.number)
    )


def measure_ops(team: Team, tasks: list[Task], budget: Budget) -> Iterator[tuple[Job, str, Result]]:
    """Each result as it comes. Time that a batch of cases leaves goes to the next."""
    idle: dict[str, list[Worker]] = {task.peer: [] for task in tasks}
    try:
        while tasks:
            tier = [task for task in tasks if task.tier == tasks[0].tier]
            ready, done = _compile(team, tier, idle, budget), set()
            for task, worker, facts in budget.within(tqdm(ready, "measuring")):
                if result := _measure(team, task, worker, facts, budget):
                    done.add(task)
                    yield task.job, task.peer, result
            if not done or budget.left < LEAST_SECONDS:
                return
            tasks = [task for task in tasks if task not in done]
    finally:
        for worker in chain(*idle.values()):
            worker.close()


def _patience(team: Team, peer: str) -> float:
    return team.patience * (1 if peer in RIVALS else 4)  # a miss of ours must be real


def _compile(
    team: Team, tasks: list[Task], idle: dict[str, list[Worker]], budget: Budget
) -> list[Ready]:
    """Side by side. A thread keeps to a peer while it has cases, and then joins another."""
    starting, ending = budget.share(COMPILING), budget.share(COMPILING_AT_MOST)
    queues = {peer: deque(task for task in tasks if task.peer == peer) for peer in idle}
    busy: Counter[str] = Counter()
    ready, lock = {}, fork_safe_lock()

    def take(peer: str | None) -> Task | None:
        waiting = [each for each, queue in queues.items() if queue]
        if starting.left <= 0 or not waiting:
            return None
        if peer not in waiting:
            peer = min(waiting, key=lambda each: busy[each] / EFFORT.get(each, 0.1))
            busy[peer] += 1
        return queues[peer].popleft()

    def serve(_: int) -> None:
        workers: dict[str, Worker] = {}
        task = None
        while True:
            with lock:
                if (task := take(task and task.peer)) is None:
                    break
                if task.peer not in workers:
                    workers[task.peer] = idle[task.peer].pop() if idle[task.peer] else Worker(team)
            worker, limit = workers[task.peer], _patience(team, task.peer)
            try:
                facts = worker.call(warm_up, task.peer, task.job, limit=limit, budget=ending)
                ready[task] = Ready(task, worker, facts)
            except Failed as error:
                ready[task] = Ready(
                    task, worker, {"error": str(error)} if isinstance(error, Lost) else None
                )
            except OutOfTime:
                break
            bar.update()
        with lock:
            for peer, worker in workers.items():
                idle[peer].append(worker)

    with tqdm(total=len(tasks), desc="compiling") as bar:
        team.side_by_side(serve, range(team.size), starting)
    return [ready[task] for task in tasks if task in ready]


def _measure(
    team: Team, task: Task, worker: Worker, facts: Result | None, budget: Budget
) -> Result | None:
    """`None` if the budget ended it."""
    limit = _patience(team, task.peer) / 3  # all the other workers wait meanwhile
    try:
        if facts is None:
            facts = worker.call(warm_up, task.peer, task.job, limit=limit, budget=budget)
        if "error" in facts:
            return facts
        return facts | worker.call(measure, task.peer, task.job, limit=limit, budget=budget)
    except Failed as error:
        return {"error": str(error)}
    except OutOfTime:
        return None


def startup(device: torch.device, budget: Budget) -> dict[str, list[float]]:
    """Seconds for each step, with cold caches, the gate's too, and with warm ones."""
    # As a file, since `-m` would import opreg before the clock starts.
    command = [sys.executable, str(Path(__file__).with_name("startup.py")), str(device)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache}
        try:
            cold, warm = (
                json.loads(
                    subprocess.check_output(command, env=environment, timeout=budget.timeout)
                )
                for _ in range(2)
            )
        except subprocess.TimeoutExpired:
            return {}
    return {step: [cold[step], warm[step]] for step in cold}
