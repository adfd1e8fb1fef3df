"""Device time and wall time, in microseconds. `docs/performance.md` gives the method."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from math import ceil
from statistics import median
from typing import Protocol

import torch

Call = Callable[[], object]

FLUSH_BYTES = 2**28  # several times any L2


class Timer(Protocol):
    """What tuning asks of a clock."""

    @property
    def device(self) -> torch.device: ...

    def device_time(self, call: Call, repeats: int) -> float: ...

    def wall_time(self, calls: Sequence[Call]) -> float: ...


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._runtime = torch.get_device_module(device)
        self._flush = torch.empty(FLUSH_BYTES, dtype=torch.int8, device=device).zero_
        self._flush_time = self._between_events(self._flush, flushes=2, repeats=5)

    def device_time(self, call: Call, repeats: int = 31) -> float:
        """The median over calls that each find a cold L2 and a queue that hides the host."""
        call()
        self._runtime.synchronize()
        started = time.perf_counter()
        call()
        host_time = (time.perf_counter() - started) * 1e6
        flushes = min(200, ceil(1.5 * (host_time + 50) / self._flush_time))
        return self._between_events(call, flushes, repeats)

    def _between_events(self, call: Call, flushes: int, repeats: int) -> float:
        events = [
            (self._runtime.Event(enable_timing=True), self._runtime.Event(enable_timing=True))
            for _ in range(repeats)
        ]
        for start, end in events:
            for _ in range(flushes):
                self._flush()
            start.record()
            call()
            end.record()
        self._runtime.synchronize()
        return 1e3 * median(start.elapsed_time(end) for start, end in events)

    def wall_time(self, calls: Sequence[Call]) -> float:
        """The mean over a tight loop, with one synchronize at its end."""
        self._runtime.synchronize()
        started = time.perf_counter()
        for call in calls:
            call()
        self._runtime.synchronize()
        return (time.perf_counter() - started) * 1e6 / len(calls)

    def host_time(self, calls: Sequence[Call]) -> float:
        """The mean time to issue a call, without waiting for the device."""
        self._runtime.synchronize()
        return _mean_time(calls)

    def copy_rate(self) -> float:
        """Bytes a microsecond, read and written, of a large copy."""
        source = torch.randint(127, (8 * FLUSH_BYTES,), dtype=torch.int8, device=self.device)
        copy = torch.empty_like(source)
        return 2 * source.nbytes / self.device_time(lambda: copy.copy_(source), repeats=9)


class InterpreterClock:
    """For trying the commands without a card. Its times say nothing of any card."""

    device = torch.device("cpu")

    def device_time(self, call: Call, repeats: int) -> float:
        return _mean_time([call])

    def wall_time(self, calls: Sequence[Call]) -> float:
        return _mean_time(calls[:1])


def _mean_time(calls: Sequence[Call]) -> float:
    started = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - started) * 1e6 / len(calls)
