"""Time the jobs on whole models: all compile side by side, and are then timed one at a time."""

from __future__ import annotations

import gc
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from opreg.tools.bench import decoding, finetuning, trainers
from opreg.tools.bench.budget import Budget, OutOfTime
from opreg.tools.bench.goals import Results
from opreg.tools.bench.jobs import Result
from opreg.tools.bench.sides import RIVALS, ModelJob, Outcomes
from opreg.tools.bench.worker import Failed, Lost, Team, Worker

NO_TRANSFORMERS = "whole models need transformers: pip install 'opreg[models]'"
JOBS: tuple[ModelJob, ...] = (*finetuning.JOBS, *trainers.JOBS, *decoding.JOBS)
IMPORTS = ("transformers.modeling_layers", "transformers.modeling_utils", "peft", "datasets")
COMPILING = 0.35  # of a budget, at most
TRIES, PAUSE = 4, 5  # to compile while the others fill the card's memory, and the seconds between
LATE = {"error": "the budget ran out", "late": True}  # `--resume` tries these again


class Turn(NamedTuple):
    """Sides of a job that have the card together."""

    job: ModelJob
    sides: tuple[str, ...]

    @property
    def process(self) -> str:
        return self.job.process(self.sides[0])

    @property
    def is_rivals(self) -> bool:
        return self.sides[0] in RIVALS


def turns_lacking(
    jobs: Iterable[ModelJob], peers: Collection[str], results: Mapping[str, Results]
) -> list[Turn]:
    """A job's turns go together, so that a budget leaves whole rows. The headlines go first."""
    turns = []
    for job in jobs:
        by_process, have = defaultdict(list), results.get(str(job), {})
        for side in job.sides:
            if side in peers or side not in RIVALS:
                by_process[job.process(side)].append(side)
        turns += [
            Turn(job, tuple(sides))
            for sides in by_process.values()
            if any(have.get(side, LATE) == LATE for side in sides)
        ]
    return sorted(turns, key=lambda turn: not turn.job.is_headline)


def measure_models(
    team: Team, turns: list[Turn], budget: Budget
) -> Iterator[tuple[ModelJob, str, Result]]:
    """Each side's result, as it comes."""
    remaining = Counter(turn.process for turn in turns)
    workers = {process: Worker(team) for process in remaining}
    compiling = budget.share(COMPILING)
    unready: dict[Turn, Result] = {}

    def rehearse(process: str) -> None:
        for turn in (turn for turn in turns if turn.process == process):
            if failure := _get_ready(workers[process], turn, 4 * team.patience, compiling):
                unready[turn] = failure

    try:
        print(f"compiling for the models in {len(workers)} processes", file=sys.stderr)
        team.side_by_side(rehearse, workers, compiling)
        for turn in budget.within(turns):
            if turn.is_rivals and turn in unready:
                results: Outcomes = ((side, unready[turn]) for side in turn.sides)
            else:
                results = _take(workers[turn.process], turn, team.patience, budget)
            yield from ((turn.job, side, result) for side, result in results)
            remaining[turn.process] -= 1
            if not remaining[turn.process]:
                workers[turn.process].close()
    finally:
        for worker in workers.values():
            worker.close()


def _get_ready(worker: Worker, turn: Turn, limit: float, budget: Budget) -> Result | None:
    """A failure, if it is final. Any other error shows when the turn is measured."""
    for _ in range(TRIES):
        try:
            return worker.call(_rehearse, turn, limit=limit, budget=budget)
        except OutOfTime:
            return LATE
        except Lost as error:
            return {"error": str(error)}
        except Failed as error:
            if "out of memory" not in str(error):
                break
            time.sleep(max(0, min(PAUSE, budget.left)))
    return None


def _take(worker: Worker, turn: Turn, patience: float, budget: Budget) -> Outcomes:
    print(f"timing {turn.job}: {', '.join(turn.sides)}", file=sys.stderr)
    # All the others wait meanwhile. A miss of ours must be real.
    limit, waiting = patience / 3 if turn.is_rivals else 4 * patience, list(turn.sides)
    try:
        for side, result in worker.stream(_measure, turn, limit=limit, budget=budget):
            waiting.remove(side)
            yield side, result
    except (Failed, OutOfTime) as error:
        failure = LATE if isinstance(error, OutOfTime) else {"error": str(error)}
        yield from ((side, failure) for side in waiting)


def _rehearse(device: torch.device, turn: Turn) -> None:
    for side in turn.sides:
        try:
            turn.job.rehearse(device, side)
        finally:
            gc.collect()


def _measure(device: torch.device, turn: Turn) -> Outcomes:
    yield from turn.job.measure(device, turn.sides)
    gc.collect()
