"""Do things when this process ends, by itself or by a signal."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from types import FrameType

_last_things: dict[Callable[[], None], None] = {}  # in order, and each once
_waiting_signals: list[int] | None = None  # while the main thread is not to be interrupted


def at_exit(function: Callable[[], None]) -> None:
    """The function may be called again, and must then find nothing left to do."""
    _last_things[function] = None
    atexit.register(function)
    Finalize(None, function, exitpriority=0)  # multiprocessing's forks skip `atexit`


def catch_termination() -> None:
    """Call those functions on a signal that would kill the process, which it then still does."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                _signal.signal(number, _Unseen(signal.SIG_DFL))  # `signal` would unwrap it


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put such a signal off until the block ends. Handlers interrupt only the main thread."""
    global _waiting_signals
    if threading.current_thread() is not threading.main_thread() or _waiting_signals is not None:
        yield
        return
    waiting: list[int] = []
    _waiting_signals = waiting
    try:
        yield
    finally:
        _waiting_signals = None
        for number in waiting:
            signal.raise_signal(number)


class _Unseen(int):
    """A handler that `signal` reports as the default one. Programs look at what they replace, to
    decide whether to handle a signal, and whether to die of it.
    """

    def __call__(self, number: int, _: FrameType | None) -> None:
        _on_signal(number)


def _on_signal(number: int) -> None:
    if _waiting_signals is not None:
        return _waiting_signals.append(number)
    with uninterrupted():
        try:
            for function in list(_last_things):
                function()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
