"""`opreg warmup`: fill the disk caches with all that a workload's calls will need."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tqdm import tqdm

from opreg.core.device import CompileError, Device
from opreg.core.plan import Decline, Launch
from opreg.formats.workload.calls import RecordedCall
from opreg.runtime import gate
from opreg.runtime.planned import Planned
from opreg.runtime.variants import variants_of
from opreg.tools.rebuild.calls import cause


class Warmth(NamedTuple):
    kernels: int
    failures: list[str]


def warm_up(device: Device, calls: Iterable[tuple[RecordedCall, Planned]], force: bool) -> Warmth:
    """For the calls that took a kernel or now would; with `force`, for all that have one."""
    launches: dict[object, Launch] = {}
    for call, planned in calls:
        if force or planned.takes_a_kernel or call.path == "triton":
            with suppress(Decline):
                device.admit(planned.plan)
                launches |= {launch.variant: launch for launch in planned.plan.launches}

    failures = []
    with ThreadPoolExecutor(1) as beside:
        no_gate = beside.submit(gate.why_missing)
        variants_of(device).compile_all(tqdm(launches.values(), "compiling", unit="kernel"))
        # Loading compiles on a device that cannot do so ahead.
        for launch in tqdm(launches.values(), "loading", unit="kernel"):
            try:
                variants_of(device).launchers([launch])
            except CompileError as error:
                failures.append(cause(error))
    kernels = len(launches) - len(failures)
    if reason := no_gate.result():
        failures.append(f"the gate cannot be built: {reason}")
    return Warmth(kernels, failures)
