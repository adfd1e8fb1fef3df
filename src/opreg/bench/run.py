"""`opreg bench`: measure every peer, and print them side by side."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

import torch

from opreg.bench.clock import Clock
from opreg.bench.goals import MIN_FLOOR, Results, hand_back_verdict, mean_verdict, verdict
from opreg.bench.jobs import Job, case_of
from opreg.bench.worker import measure_all
from opreg.core.text import table
from opreg.runtime.registry import portable_ops


def run(
    device: torch.device, jobs: list[Job], peers: Sequence[str], patience: int, processes: int
) -> Iterator[str]:
    """The report, a section at a time."""
    rate = Clock(device).copy_rate()
    torch.get_device_module(device).empty_cache()
    yield f"Copy rate {rate / 1e6:.2f} TB/s."
    yield from report(measure_all(device, peers, jobs, patience, processes), peers, rate)


def report(results: dict[Job, Results], peers: Sequence[str], rate: float) -> Iterator[str]:
    floors = {
        job: max(result.get("bytes", 0) for result in each.values()) / rate
        for job, each in results.items()
        if job.kind == "device"
    }
    if floors:
        yield "Device time in µs, and as a multiple of the floor.\n\n" + table(
            ("op", "case", "floor", *peers, "extra bytes", "goal"),
            [_device_row(job, floor, results[job]) for job, floor in floors.items()],
        )
    groups: dict[str, list[tuple[float, Results]]] = {}
    for job, floor in floors.items():
        if floor >= MIN_FLOOR:
            groups.setdefault(job.workloads, []).append((floor, results[job]))
    if len(groups) > 1:
        groups["all"] = [case for cases in groups.values() for case in cases]
    if groups:
        yield (
            f"Geometric mean of those multiples, for floors of {MIN_FLOOR} µs or more.\n\n"
            + table(
                ("workloads", "cases", *peers, "goal"),
                [_mean_row(name, cases, peers) for name, cases in groups.items()],
            )
        )
    if small := [_wall_row(job, each) for job, each in results.items() if job not in floors]:
        yield "Wall time of small calls in µs, and over eager in the same process.\n\n" + table(
            ("op", "case", *peers, "goal, if handed back"), small
        )
    failures = {
        (peer, result["error"])
        for each in results.values()
        for peer, result in each.items()
        if "error" in result
    }
    if failures:
        yield "Failures.\n\n" + table(("peer", "error"), sorted(failures))


def _device_row(job: Job, floor: float, results: Results) -> list[object]:
    case = case_of(job)
    times = [
        f"{result['time']:.1f} ({result['time'] / floor:.2f})" if "time" in result else "failed"
        for result in results.values()
    ]
    extra = results.get("opreg", results.get("opreg unforced", {})).get("extra_bytes", "")
    return [case.op, case.name, f"{floor:.1f}", *times, extra, verdict(case, floor, results)]


def _mean_row(name: str, cases: list[tuple[float, Results]], peers: Sequence[str]) -> list[object]:
    cells = []
    for peer in peers:
        worked = [each[peer]["time"] / floor for floor, each in cases if "time" in each[peer]]
        mean = f"{geometric_mean(worked):.2f}" if worked else "failed"
        cells.append(f"{mean} (of {len(worked)})" if 0 < len(worked) < len(cases) else mean)
    return [name, len(cases), *cells, mean_verdict(cases)]


def _wall_row(job: Job, results: Results) -> list[object]:
    case = case_of(job)
    times = [
        f"{result['time']:.1f} ({result['over_eager']:+.2f})" if "time" in result else "failed"
        for result in results.values()
    ]
    goal = hand_back_verdict(results) if portable_ops()[case.op].gated else ""
    return [case.op, case.name, *times, goal]


def startup(device: torch.device) -> str:
    # As a file, since `-m` would import opreg before the clock starts.
    command = [sys.executable, str(Path(__file__).with_name("startup.py")), str(device)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        cold, warm = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    rows = [(name, f"{cold[name]:.2f}", f"{warm[name]:.2f}") for name in cold]
    return "Start-up in seconds.\n\n" + table(("step", "cold Triton cache", "warm"), rows)
