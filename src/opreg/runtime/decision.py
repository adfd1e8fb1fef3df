"""How a call runs, as the caches keep it and `record()` shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opreg.core.plan import Config
from opreg.runtime.prepared import Prepared


class Decision(NamedTuple):
    reason: str
    prepared: Prepared | None = None  # None for the native kernel
    shape_class: str = ""
    config: Config | None = None
    # Whether it holds for later calls with the same metadata. A function says so from time to time.
    holds: bool | Callable[[], bool] = True

    @property
    def still_holds(self) -> bool:
        return self.holds() if callable(self.holds) else self.holds
