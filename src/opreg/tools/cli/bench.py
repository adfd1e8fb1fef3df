"""`opreg bench`."""

from __future__ import annotations

import os
from argparse import ArgumentParser
from collections.abc import Iterable
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import TypeVar

import torch

from opreg.core.saving import name_for_original
from opreg.runtime import gate, registry
from opreg.runtime.profile import Profile
from opreg.runtime.samples import all_workloads
from opreg.tools.bench.budget import Budget
from opreg.tools.bench.clock import Clock
from opreg.tools.bench.goals import Results
from opreg.tools.bench.jobs import Job, Result, case_of, jobs_of
from opreg.tools.bench.model_run import (
    IMPORTS,
    JOBS,
    NO_TRANSFORMERS,
    measure_models,
    turns_lacking,
)
from opreg.tools.bench.peers import PEERS
from opreg.tools.bench.run import measure_ops, startup, tasks_lacking
from opreg.tools.bench.saved import LOG, RESULTS, Saved, can_draw
from opreg.tools.bench.sides import GENERATE_BATCH
from opreg.tools.bench.survey import SUBJECTS, survey
from opreg.tools.bench.worker import Team, import_for_workers
from opreg.tools.cli.arguments import path, seconds
from opreg.tools.cli.card import open_card
from opreg.tools.cli.info import versions

Key = TypeVar("Key")

EVERY_PEER = [*PEERS, GENERATE_BATCH]
MODELS_SHARE = 0.6  # of a budget that the ops need too
SECONDS_BETWEEN_SAVES = 5


def add_bench_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--peers", nargs="+", choices=EVERY_PEER, default=EVERY_PEER)
    add(
        "--models",
        action="store_true",
        help="time the whole models, or those that --match, and no op that is not named",
    )
    text = "the folder for the results, the tables and the chart (default: %(default)s)"
    add("-o", "--output", type=path, default=Path("opreg-bench"), help=text)
    add("--resume", action="store_true", help="measure only what that folder lacks")
    add("--draw", action="store_true", help="measure nothing: redo that folder's tables and chart")
    text = "stop after this long; --resume carries on"
    add("--budget", type=seconds, default=inf, metavar="SECONDS", help=text)
    text = "seconds that a rival gets to compile a case (default: %(default)s)"
    add("--patience", type=int, default=90, help=text)
    text = "how many compile side by side, before each is timed alone (default: %(default)s)"
    add("--processes", type=int, default=min(16, os.cpu_count() or 1), help=text)


def bench(
    ops: list[str] | None,
    peers: list[str],
    match: str,
    models: bool,
    output: Path,
    resume: bool,
    draw: bool,
    budget: float,
    patience: int,
    processes: int,
) -> int:
    """Time ops beside eager, torch.compile, FlagGems, Liger and the floor, and whole models."""
    if draw:
        return _finish(Saved.read(output), [])
    if patience < 1 or processes < 1:
        raise ValueError("--patience and --processes must be 1 or more")
    time, (profile, device) = Budget(budget), open_card()
    has_transformers = find_spec("transformers") is not None
    if models and not has_transformers:
        raise ModuleNotFoundError(NO_TRANSFORMERS)
    team = Team(device, processes, patience, output / LOG)
    everything = not (ops or match or models)
    import_for_workers([__name__, *IMPORTS] if everything or models else [__name__])
    jobs = _op_jobs(profile, ops, match) if ops or not models else []
    model_jobs = [job for job in JOBS if match in str(job)] if everything or models else []
    if not jobs and not model_jobs:
        raise ValueError(
            f"no case of those {'models' if models else 'ops'} has {match!r} in its name"
        )
    if model_jobs and not has_transformers:
        print(f"Skipped: {NO_TRANSFORMERS}")
        model_jobs = []

    saved = _start(output, f"{profile.card_of(device)}; {versions()}", resume)
    saved.rate = saved.rate or _copy_rate(device)
    saved.write()
    gate.why_missing()  # built once, and not within a worker's patience
    peers, left = list(dict.fromkeys(peers)), []
    if turns := turns_lacking(model_jobs, peers, saved.jobs):
        measured = measure_models(team, turns, time.share(MODELS_SHARE if jobs else 1))
        _keep(saved, saved.jobs, ((str(job), side, result) for job, side, result in measured))
        if turns := turns_lacking(model_jobs, peers, saved.jobs):
            left.append(f"{len(turns)} measurements of models")
    op_peers = [peer for peer in peers if peer in PEERS]
    if tasks := tasks_lacking(jobs, op_peers, saved.results):
        _keep(saved, saved.results, measure_ops(team, tasks, time))
        if tasks := tasks_lacking(jobs, op_peers, saved.results):
            left.append(f"{len(tasks)} measurements of ops")
    if (everything or (models and not match)) and has_transformers:
        done = {row["model"] for row in saved.survey}
        lacking = {name: each for name, each in SUBJECTS.items() if name not in done}
        for row in survey(team, time, lacking) if not left else ():
            saved.survey.append(row)
            saved.write()
        if len(saved.survey) < 2 * len(SUBJECTS):
            left.append("the survey of common models")
    if everything and not saved.startup:
        saved.startup = {} if left else startup(device, time)
        if not saved.startup:
            left.append("start-up")
    return _finish(saved, left)


def _op_jobs(profile: Profile, ops: list[str] | None, match: str) -> list[Job]:
    selected = registry.select(profile.ops, ops, None)
    cases = {job: case_of(job) for name in all_workloads() for job in jobs_of(name)}
    return [job for job, c in cases.items() if c.op in selected and match in f"{c.op} {c.name}"]


def _copy_rate(device: torch.device) -> float:
    rate = Clock(device).copy_rate()
    torch.get_device_module(device).empty_cache()
    return rate


def _keep(
    saved: Saved, table: dict[Key, Results], results: Iterable[tuple[Key, str, Result]]
) -> None:
    """Put results in one of the folder's tables, and write it as they come."""
    until_save = Budget(0)
    try:
        for key, peer, result in results:
            table.setdefault(key, {})[peer] = result
            if until_save.left <= 0:
                saved.write()
                until_save = Budget(SECONDS_BETWEEN_SAVES)
    finally:
        saved.write()


def _start(folder: Path, machine: str, resume: bool) -> Saved:
    if not (folder / RESULTS).exists():
        return Saved(folder, machine)
    earlier = Saved.read(folder)  # so that a file of another's is never overwritten
    if not resume:
        if (kept := folder / f"earlier-{RESULTS}").exists():
            kept.rename(name_for_original(kept))
        (folder / RESULTS).replace(kept)
        return Saved(folder, machine)
    if earlier.machine != machine:
        raise ValueError(f"{folder} was measured on {earlier.machine}, and this is {machine}")
    earlier.runs += 1
    return earlier


def _finish(saved: Saved, left: list[str]) -> int:
    saved.write()
    saved.draw()
    print(saved, end="\n\n")
    if left:
        print(f"The budget did not reach {', '.join(left)}; --resume carries on.")
    if can_draw():
        print(f"The results, these tables and the chart are in {saved.folder}.")
    else:
        print(f"The results and these tables are in {saved.folder}.")
        print("For the chart, pip install 'opreg[bench]' and run again with --draw.")
    return 0
