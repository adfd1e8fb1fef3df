"""`opreg tune` and `opreg bench`, the commands that need a card."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch

from opreg.bench.case import Workloads, all_workloads
from opreg.bench.clock import Clock
from opreg.bench.run import run
from opreg.cli.info import versions
from opreg.runtime import registry
from opreg.runtime.detect import detect
from opreg.runtime.profile import Profile, profile_for


def tune(ops: list[str] | None, output: Path, configs: Path | None) -> int:
    """Measure the candidate configs and the crossover against native, and write a tuned file."""
    profile, device, workloads = _set_up(ops, configs)
    from opreg.tune.tune import tune as search  # imports Triton

    search(profile, workloads, Clock(device), output, partial(print, flush=True))
    print(f"Wrote {output}. Use it with opreg.enable(configs={str(output)!r}).")
    return 0


def bench(ops: list[str] | None, peers: list[str], match: str, patience: int) -> int:
    """Time opreg beside eager, torch.compile, FlagGems and the memory floor."""
    profile, device, workloads = _set_up(ops, None)
    print(f"{profile.device(device).name}; {versions()}.\n", flush=True)
    for section in run(device, workloads, peers, match, patience):
        print(section, end="\n\n", flush=True)
    return 0


def _set_up(
    ops: list[str] | None, configs: Path | None
) -> tuple[Profile, torch.device, dict[str, Workloads]]:
    backend = detect()
    if backend is None:
        raise RuntimeError("there is no accelerator to measure; `opreg info` shows why")
    profile = profile_for(backend, False, True, configs)
    selected = registry.select(profile.ops, ops, None)
    workloads = {name: each for name, each in all_workloads().items() if name in selected}
    return profile, torch.device(backend.device_type, 0), workloads
