"""`opreg tune` and `opreg bench`, the commands that need a card."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from opreg.bench.case import all_workloads
from opreg.bench.clock import Clock
from opreg.bench.jobs import case_of, jobs_of
from opreg.bench.model_run import run_models
from opreg.bench.models import NO_TRANSFORMERS
from opreg.bench.run import run, startup
from opreg.cli.info import versions
from opreg.runtime import registry
from opreg.runtime.detect import detect
from opreg.runtime.profile import Profile, profile_for


def tune(ops: list[str] | None, output: Path, configs: Path | None) -> int:
    """Measure the candidate configs and the crossover against native, and write a tuned file."""
    profile, device = _set_up(configs)
    from opreg.tune.tune import tune as search  # imports Triton

    # A family's ops share their configs, so naming one tunes them all.
    names = {profile.ops[op].config_name for op in registry.select(profile.ops, ops, None)}
    samples = [
        sample
        for workloads in all_workloads().values()
        for sample in workloads.samples
        if profile.ops[sample(2**20).op].config_name in names
    ]
    search(profile, samples, Clock(device), output, partial(print, flush=True))
    print(f"Wrote {output}. Use it with opreg.enable(configs={str(output)!r}).")
    return 0


def bench(
    ops: list[str] | None, peers: list[str], match: str, models: bool, patience: int, processes: int
) -> int:
    """Time ops beside eager, torch.compile, FlagGems and the memory floor, and whole models."""
    if patience < 1 or processes < 1:
        raise ValueError("--patience and --processes must be 1 or more")
    profile, device = _set_up(None)
    has_transformers = find_spec("transformers") is not None
    if models and not has_transformers:
        raise ModuleNotFoundError(NO_TRANSFORMERS)
    selected = registry.select(profile.ops, ops, None)
    cases = {job: case_of(job) for name in all_workloads() for job in jobs_of(name)}
    jobs = [job for job, c in cases.items() if c.op in selected and match in f"{c.op} {c.name}"]
    if not jobs:
        raise ValueError(f"no case of those ops has {match!r} in its name")

    show = partial(print, end="\n\n", flush=True)
    show(f"{profile.device(device).name}; {versions()}.")
    everything = not (ops or match or models)
    if everything or ops or match:
        for section in run(device, jobs, list(dict.fromkeys(peers)), patience, processes):
            show(section)
    if everything:
        show(startup(device))
    if everything or models:
        show(run_models(device) if has_transformers else f"Skipped: {NO_TRANSFORMERS}")
    return 0


def _set_up(configs: Path | None) -> tuple[Profile, torch.device]:
    backend = detect()
    if backend is None:
        raise RuntimeError("there is no accelerator to measure; `opreg info` shows why")
    return profile_for(backend, False, True, configs), torch.device(backend.device_type, 0)
