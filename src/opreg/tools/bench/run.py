"""`opreg bench`: measure every peer, saving the results as they come."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from opreg.runtime import gate
from opreg.tools.bench.budget import Budget
from opreg.tools.bench.clock import Clock
from opreg.tools.bench.jobs import Job, case_of
from opreg.tools.bench.peers import takes_part
from opreg.tools.bench.saved import Saved
from opreg.tools.bench.worker import measure_all

SECONDS_BETWEEN_SAVES = 2


def run(
    saved: Saved,
    device: torch.device,
    jobs: Sequence[Job],
    peers: Sequence[str],
    timeout: int,
    processes: int,
    budget: Budget,
) -> int:
    """Measure what `saved` lacks. Returns how many measurements the budget left out."""
    gate.why_missing()  # built once, and not within a worker's timeout
    if not saved.rate:
        saved.rate = Clock(device).copy_rate()
        torch.get_device_module(device).empty_cache()
    work = {
        peer: [
            job
            for job in jobs
            if takes_part(peer, case_of(job)) and peer not in saved.results.get(job, {})
        ]
        for peer in peers
    }
    missing, until_save = sum(map(len, work.values())), Budget(0)
    try:
        for job, peer, result in measure_all(device, work, timeout, processes, budget):
            saved.results.setdefault(job, {})[peer] = result
            missing -= 1
            if until_save.left <= 0:
                saved.write()
                until_save = Budget(SECONDS_BETWEEN_SAVES)
    finally:
        saved.write()
    return missing


def startup(device: torch.device) -> dict[str, list[float]]:
    """Seconds for each step, with cold caches, the gate's too, and with warm ones."""
    # As a file, since `-m` would import opreg before the clock starts.
    command = [sys.executable, str(Path(__file__).with_name("startup.py")), str(device)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache}
        cold, warm = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    return {step: [cold[step], warm[step]] for step in cold}
