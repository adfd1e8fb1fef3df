"""`opreg bench`."""

from __future__ import annotations

import os
from argparse import ArgumentParser
from importlib.util import find_spec
from math import inf
from pathlib import Path

from opreg.core.saving import name_for_original
from opreg.runtime import registry
from opreg.runtime.samples import all_workloads
from opreg.tools.bench.budget import Budget
from opreg.tools.bench.jobs import case_of, jobs_of
from opreg.tools.bench.model_run import measure_models, models_lacking
from opreg.tools.bench.models import JOBS, NO_TRANSFORMERS
from opreg.tools.bench.peers import PEERS
from opreg.tools.bench.run import run, startup
from opreg.tools.bench.saved import RESULTS, Saved, can_draw
from opreg.tools.bench.survey import SUBJECTS, survey
from opreg.tools.cli.arguments import path, seconds
from opreg.tools.cli.card import open_card
from opreg.tools.cli.info import versions


def add_bench_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--models", action="store_true", help="time the whole models, and no op that is not named")
    text = "the folder for the results, the tables and the chart (default: %(default)s)"
    add("-o", "--output", type=path, default=Path("opreg-bench"), help=text)
    add("--resume", action="store_true", help="measure only what that folder lacks")
    add("--draw", action="store_true", help="measure nothing: redo that folder's tables and chart")
    text = "stop after about this long; --resume carries on"
    add("--budget", type=seconds, default=inf, metavar="SECONDS", help=text)
    text = "seconds that a rival gets to compile a case (default: %(default)s)"
    add("--patience", type=int, default=45, help=text)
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
    selected = registry.select(profile.ops, ops, None)
    cases = {job: case_of(job) for name in all_workloads() for job in jobs_of(name)}
    jobs = [job for job, c in cases.items() if c.op in selected and match in f"{c.op} {c.name}"]
    if not jobs:
        raise ValueError(f"no case of those ops has {match!r} in its name")

    saved, left = _start(output, f"{profile.card_of(device)}; {versions()}", resume), []
    everything = not (ops or match or models)
    if everything or ops or match:
        if missing := run(
            saved, device, jobs, list(dict.fromkeys(peers)), patience, processes, time
        ):
            left.append(f"{missing} measurements of ops")
        saved.draw()
    if (everything or models) and (lacking := models_lacking(saved.models)):
        if not has_transformers:
            print(f"Skipped: {NO_TRANSFORMERS}")
        elif left or time.left <= 0:
            left.append("the models")
        else:
            saved.models = [row for row in saved.models if row["model"] not in lacking]
            for row in measure_models(device, lacking, patience, [j.beside(peers) for j in JOBS]):
                saved.models.append(row)
                saved.write()
    if (everything or models) and has_transformers and len(saved.survey) < 2 * len(SUBJECTS):
        if left or time.left <= 0:
            left.append("the survey of common models")
        else:
            done = {row["model"] for row in saved.survey}
            for row in survey(device, {n: s for n, s in SUBJECTS.items() if n not in done}):
                saved.survey.append(row)
                saved.write()
    if everything and not saved.startup:
        if left or time.left <= 0:
            left.append("start-up")
        else:
            saved.startup = startup(device)
    return _finish(saved, left)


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
