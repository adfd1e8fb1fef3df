"""The measurements of one peer on one case. They run in a worker's process."""

from __future__ import annotations

import gc
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

import torch

import opreg
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import Case, all_workloads
from opreg.tools.bench.clock import Clock
from opreg.tools.bench.peers import PEERS, RIVALS, own_arguments

WARM_SIZES = 20  # enough for a peer to have compiled whatever it will reuse
NEW_SIZES = 200

Result = dict[str, Any]


class Job(NamedTuple):
    kind: str  # "device", "wall" or "new"
    workloads: str
    number: int = 0


@cache
def case_of(job: Job) -> Case:
    workloads = all_workloads()[job.workloads]
    if job.kind == "new":
        return workloads.growing(1)._replace(name="at a size never seen before")
    return (workloads.benchmarks if job.kind == "device" else workloads.small)[job.number]


def jobs_of(name: str) -> list[Job]:
    workloads = all_workloads()[name]
    return [
        *(Job("device", name, number) for number in range(len(workloads.benchmarks))),
        *(Job("wall", name, number) for number in range(len(workloads.small))),
        Job("new", name),
    ]


def warm_up(device: torch.device, peer: str, job: Job) -> Result:
    """Have the peer compile what the job needs, and check its result. Others may use the card."""
    case = case_of(job)
    calls = _growing(device, job, WARM_SIZES) if job.kind == "new" else [case.arguments(device)]
    with PEERS[peer](case) as function:
        for args in calls:
            function(*own_arguments(peer, case, args))
    opreg.wait_for_kernels()  # or some would still go native
    if job.kind == "new":
        return {}
    fresh = own_arguments(peer, case, args)
    with PEERS[peer](case) as function, opreg.record() as log:
        result = function(*fresh)
    # Eager is the standard, though its atomic sums differ from one run to the next.
    is_exact = peer not in RIVALS and portable_ops()[case.op].exact
    if peer != "eager" and (wrong := case.judge(args, is_exact)(result)):
        return {"error": f"{case.op} {case.name}: {wrong}"}
    return {
        "bytes": case.floor_bytes(args, result),
        "handed_back": all(row.path == "native" for row in log.rows),
    }


def measure(device: torch.device, peer: str, job: Job) -> Result:
    clock, case = _clock(device), case_of(job)
    if job.kind == "new":
        return _new_size_time(clock, peer, case, _growing(device, job, WARM_SIZES + NEW_SIZES))
    timed = _device_time if job.kind == "device" else _wall_time
    return timed(clock, peer, case, case.arguments(device))


_clock = cache(Clock)


def _growing(device: torch.device, job: Job, count: int) -> list[tuple[Any, ...]]:
    growing = all_workloads()[job.workloads].growing
    return [growing(number).arguments(device) for number in range(2, 2 + count)]


def _device_time(clock: Clock, peer: str, case: Case, args: tuple[Any, ...]) -> Result:
    memory = torch.get_device_module(clock.device)
    with PEERS[peer](case) as function:
        function(*args)
        opreg.wait_for_kernels()  # in case this process is a new one
        time = clock.device_time(partial(function, *args))
        memory.reset_peak_memory_stats()
        held = function(*args)
        extra = memory.max_memory_allocated() - memory.memory_allocated()
        del held
    return {"time": time, "extra_bytes": extra}


def _wall_time(clock: Clock, peer: str, case: Case, args: tuple[Any, ...]) -> Result:
    """The peer and eager take turns: the host's speed drifts by more than their difference."""
    ours, eager = [], []
    for _ in range(3 if peer in RIVALS else 15):
        with PEERS[peer](case) as function:
            function(*args)
            ours.append(clock.wall_time([partial(function, *args)] * 500))
        eager.append(clock.wall_time([partial(case.function, *args)] * 500))
    return {"time": median(ours), "over_eager": median(a - b for a, b in zip(ours, eager))}


def _new_size_time(clock: Clock, peer: str, case: Case, calls: list[tuple[Any, ...]]) -> Result:
    def timed(function: Any) -> float:
        clock.wall_time([partial(function, *args) for args in calls[:WARM_SIZES]])
        gc.collect()  # or garbage from earlier cases would be charged to this one
        return clock.wall_time([partial(function, *args) for args in calls[WARM_SIZES:]])

    eager = timed(case.function)
    with PEERS[peer](case) as function:
        time = timed(function)
    return {"time": time, "over_eager": time - eager}
