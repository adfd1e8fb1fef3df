"""A limit on how long a command measures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from time import monotonic
from typing import TypeVar

import torch

from opreg.tools.bench.clock import Call, Timer

Item = TypeVar("Item")


class OutOfTime(Exception):
    """The budget was spent in the middle of a piece of work."""


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - monotonic()

    @property
    def timeout(self) -> float | None:
        """What is left, as the standard library's waits take it."""
        return None if self._end == inf else max(0, self.left)

    def end(self) -> None:
        self._end = monotonic()

    def share(self, fraction: float) -> Budget:
        """Of what is left."""
        return Budget(self.left * fraction)

    def within(self, items: Iterable[Item]) -> Iterator[Item]:
        return takewhile(lambda _: self.left > 0, items)


@dataclass(frozen=True)
class BudgetedClock:
    """Raises `OutOfTime` in place of a measurement that the budget has no room for."""

    clock: Timer
    budget: Budget

    @property
    def device(self) -> torch.device:
        return self.clock.device

    def device_time(self, call: Call, repeats: int) -> float:
        if self.budget.left <= 0:
            raise OutOfTime
        return self.clock.device_time(call, repeats)

    def wall_time(self, calls: Sequence[Call]) -> float:
        return self.clock.wall_time(calls)
