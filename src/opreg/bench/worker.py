"""Measure one peer, in a process of its own. Reads jobs from stdin; appends results to a file."""

from __future__ import annotations

import gc
import json
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from opreg.bench.case import Case, all_workloads
from opreg.bench.clock import Clock
from opreg.bench.peers import PEERS

NEW_SIZES = 200


def device_time(clock: Clock, peer: str, case: Case) -> dict[str, float]:
    args = case.arguments(clock.device)
    expected = case.function(*args)
    with PEERS[peer](case) as function:
        result = function(*args)
        time = clock.device_time(partial(function, *args))
        memory = torch.get_device_module(clock.device)
        memory.reset_peak_memory_stats()
        held = function(*args)
        extra = memory.max_memory_allocated() - memory.memory_allocated()
        del held
    torch.testing.assert_close(result, expected)
    return {"time": time, "extra_bytes": extra, "bytes": case.bytes_read(*args) + expected.nbytes}


def wall_time(clock: Clock, peer: str, case: Case) -> dict[str, float]:
    """The peer and eager take turns: the host's speed drifts by more than their difference."""
    args = case.arguments(clock.device)
    ours, eager = [], []
    for _ in range(1 if peer == "compile" else 9):
        with PEERS[peer](case) as function:
            result = function(*args)
            ours.append(clock.wall_time([partial(function, *args)] * 1000))
        eager.append(clock.wall_time([partial(case.function, *args)] * 1000))
    torch.testing.assert_close(result, case.function(*args))
    return {"time": median(ours), "eager": median(eager)}


def new_size_time(clock: Clock, peer: str, growing: Callable[[int], Case]) -> dict[str, float]:
    case = growing(1)
    warm = 20  # enough for a peer to have compiled whatever it will reuse
    arguments = [growing(n).arguments(clock.device) for n in range(2, 2 + warm + NEW_SIZES)]
    eager = clock.wall_time([partial(case.function, *args) for args in arguments])
    with PEERS[peer](case) as function:
        clock.wall_time([partial(function, *args) for args in arguments[:warm]])
        gc.collect()  # or garbage from earlier cases would be charged to this one
        time = clock.wall_time([partial(function, *args) for args in arguments[warm:]])
    return {"time": time, "eager": eager}


def measure(clock: Clock, peer: str, kind: str, op: str, number: int) -> dict[str, Any]:
    workloads = all_workloads()[op]
    try:
        if kind == "device":
            return device_time(clock, peer, workloads.benchmarks[number])
        if kind == "wall":
            return wall_time(clock, peer, workloads.small[number])
        return new_size_time(clock, peer, workloads.growing)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


def main(peer: str, device: str, results: str, patience: str) -> None:
    clock = Clock(torch.device(device))
    for job in json.load(sys.stdin):
        signal.alarm(int(patience))  # ends the process, wherever a compiler is stuck
        result = measure(clock, peer, *job)
        # After a fault on the device this raises, and the next job gets a fresh process.
        torch.get_device_module(clock.device).synchronize()
        with Path(results).open("a") as file:
            print(json.dumps(result), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
