"""`opreg bench`: run every peer in turn, and print them side by side."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from opreg.bench.case import Case, Workloads
from opreg.bench.clock import Clock
from opreg.bench.peers import RIVALS
from opreg.core.text import table

Job = tuple[str, str, int]  # kind, op, and the case's number
Results = dict[str, dict[str, Any]]  # by peer

MIN_FLOOR = 20  # µs; below it the events' own cost drowns the comparison
EVENT_COST = 3  # µs allowed on top of a multiple of the floor
PEER_MARGIN = 1.03


def run(
    device: torch.device,
    workloads: dict[str, Workloads],
    peers: Sequence[str],
    match: str,
    patience: int,
) -> Iterator[str]:
    """The report, a section at a time."""
    cases: dict[Job, Case] = {}
    for op, each in workloads.items():
        cases |= {("device", op, n): case for n, case in enumerate(each.benchmarks)}
        cases |= {("wall", op, n): case for n, case in enumerate(each.small)}
        cases["new", op, 0] = each.growing(1)._replace(name="at a size never seen before")
    jobs = [job for job, case in cases.items() if match in f"{case.op} {case.name}"]
    if not jobs:
        raise ValueError(f"no case has {match!r} in its name")

    rate = Clock(device).copy_rate()
    torch.get_device_module(device).empty_cache()
    yield f"Copy rate {rate / 1e6:.2f} TB/s."
    by_peer = {peer: _measure(peer, device, jobs, patience) for peer in peers}
    results = {job: {peer: by_peer[peer][n] for peer in peers} for n, job in enumerate(jobs)}

    yield "Device time in µs, and as a multiple of the floor.\n\n" + table(
        ("op", "case", "floor", *peers, "extra bytes", "goal"),
        [_device_row(cases[job], results[job], rate) for job in jobs if job[0] == "device"],
    )
    yield "Wall time of small calls in µs, and over eager in the same process.\n\n" + table(
        ("op", "case", *peers),
        [_wall_row(cases[job], results[job]) for job in jobs if job[0] != "device"],
    )
    if not match:
        yield _startup(device)
    failures = {(peer, r["error"]) for peer in peers for r in by_peer[peer] if "error" in r}
    if failures:
        yield "Failures.\n\n" + table(("peer", "error"), sorted(failures))


def _measure(
    peer: str, device: torch.device, jobs: list[Job], patience: int
) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    while len(results) < len(jobs):
        print(f"measuring {peer}: {len(jobs) - len(results)} cases", file=sys.stderr)
        with tempfile.NamedTemporaryFile("r") as file:
            arguments = (peer, str(device), file.name, str(patience))
            worker = subprocess.run(
                [sys.executable, "-m", "opreg.bench.worker", *arguments],
                input=json.dumps(jobs[len(results) :]),
                capture_output=True,
                text=True,
            )
            results += map(json.loads, file)
        if worker.returncode == -signal.SIGALRM and len(results) < len(jobs):
            results.append({"error": f"took more than {patience} s, compiling included"})
        elif len(results) < len(jobs):
            last_words = worker.stderr.strip().rpartition("\n")[2][:200]
            results.append({"error": f"exit status {worker.returncode}: {last_words}"})
    return results


def verdict(case: Case, floor: float, results: Results) -> str:
    """Whether opreg meets the case's goal, and stays level with the best peer that worked."""
    if floor < MIN_FLOOR or case.goal is None or "opreg" not in results:
        return ""
    ours = results["opreg"].get("time", float("inf"))
    rivals = [results[peer]["time"] for peer in RIVALS if "time" in results.get(peer, {})]
    best = min(rivals, default=None)
    floors, speedup = case.goal
    misses = []
    if ours > floors * floor + EVENT_COST:
        if speedup is None:
            misses.append(f"{floors} × floor")
        elif best is None or ours * speedup > best:
            misses.append(f"{speedup} × best peer")
    if best is not None and ours > best * PEER_MARGIN:
        misses.append("level with best peer")
    return f"MISSED {', '.join(misses)}" if misses else "met"


def _device_row(case: Case, results: Results, rate: float) -> list[object]:
    floor = max(result.get("bytes", 0) for result in results.values()) / rate
    times = [
        f"{result['time']:.1f} ({result['time'] / floor:.2f})" if "time" in result else "failed"
        for result in results.values()
    ]
    extra = results.get("opreg", {}).get("extra_bytes", "")
    return [case.op, case.name, f"{floor:.1f}", *times, extra, verdict(case, floor, results)]


def _wall_row(case: Case, results: Results) -> list[object]:
    times = [
        f"{r['time']:.1f} ({r['time'] - r['eager']:+.1f})" if "time" in r else "failed"
        for r in results.values()
    ]
    return [case.op, case.name, *times]


def _startup(device: torch.device) -> str:
    # As a file, since `-m` would import opreg before the clock starts.
    command = [sys.executable, str(Path(__file__).with_name("startup.py")), str(device)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        cold, warm = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    rows = [(name, f"{cold[name]:.2f}", f"{warm[name]:.2f}") for name in cold]
    return "Start-up in seconds.\n\n" + table(("step", "cold Triton cache", "warm"), rows)
