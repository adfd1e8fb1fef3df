"""The graphs that are kept between calls, within a bound, until a model trains."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any

from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opreg.core.device import Device
from opreg.core.graphs import CAPTURE_LOCK
from opreg.core.locks import fork_safe_lock

SHARE = 1 / 64  # of a device's memory
MOST_STEPS = 32  # of a seat
MOST_SEATS = 8  # of a device

idle: list[Seat] = []  # the last was used last
_lock = fork_safe_lock()
_abandoned: dict[Device, int] = {}  # bytes of pools, which PyTorch frees only when it is short


class Seat:
    """Graphs that share scratch memory, and so serve one call at a time, on one stream."""

    def __init__(self, device: Device) -> None:
        self.capturer = device.capturer()  # first, as a chip with no graphs may have no streams
        self.device, self.stream = device, device.stream()
        self.budget = int(SHARE * device.total_memory())
        # By the number of the model's state, and by shape. The last was used last.
        self.steps: dict[tuple[int, Hashable], Any] = {}

    @property
    def bytes(self) -> int:
        return self.capturer.pool_bytes + sum(step.bytes for step in self.steps.values())

    def keep(self, key: tuple[int, Hashable], step: Any) -> None:
        if step.bytes + self.capturer.pool_bytes <= self.budget:
            self.steps[key] = step
        while self.steps and (len(self.steps) > MOST_STEPS or self.bytes > self.budget):
            del self.steps[next(iter(self.steps))]


def take(device: Device) -> Seat:
    with _lock:
        for seat in reversed(idle):
            if seat.device is device and seat.stream == device.stream():
                idle.remove(seat)
                return seat
    seat = Seat(device)
    if _abandoned.get(device, 0) > seat.budget:
        with CAPTURE_LOCK:
            _abandoned[device] = 0
            device.free_cached_memory()
    return seat


def give_back(seat: Seat) -> None:
    _watch_optimizers()
    with _lock:
        idle.append(seat)
        own = [each for each in idle if each.device is seat.device]
        while len(own) > MOST_SEATS or sum(each.bytes for each in own) > seat.budget:
            _drop(own.pop(0))


def release() -> None:
    with _lock:
        while idle:
            _drop(idle[0])


@cache
def _watch_optimizers() -> None:
    """Any model's. Its first step makes the states, before which training needs less memory."""
    register_optimizer_step_pre_hook(lambda *_: None if is_compiling() else release())


def forget(state: int) -> None:
    """The model has changed or gone. The garbage collector may call this in the midst of any code,
    so it changes nothing in place.
    """
    for seat in [*idle]:
        seat.steps = {key: step for key, step in [*seat.steps.items()] if key[0] != state}


def _drop(seat: Seat) -> None:
    idle.remove(seat)
    _abandoned[seat.device] = _abandoned.get(seat.device, 0) + seat.capturer.pool_bytes
