"""Do something when this process ends."""

from __future__ import annotations

import atexit
from collections.abc import Callable
from multiprocessing.util import Finalize


def at_exit(function: Callable[[], None]) -> None:
    """The function may be called twice, so the second call must find nothing left to do."""
    atexit.register(function)
    Finalize(None, function, exitpriority=0)  # multiprocessing's forks skip `atexit`
