"""Fill Triton's disk cache from other processes, side by side and beside the user's program.

A thread would not do: Triton's front end holds the GIL, and each of the program's calls to PyTorch
would then wait 5 ms to get it back. A failure shows only later, when the variant is loaded.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import count
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from opreg.core.locks import fork_safe_lock
from opreg.core.plan import Launch
from opreg.core.workers import end_with_parent
from opreg.runtime.detect import known_backends

MAX_WORKERS = 16
IDLE_SECONDS = 60  # after which the processes end, as they hold a copy of PyTorch

_lock = fork_safe_lock()


def workers() -> int:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # each has a server of its own
    return max(1, min(MAX_WORKERS, len(os.sched_getaffinity(0)) // ranks))


class Server:
    """A process that imports the kernels once, and forks the workers. It is no child of
    `multiprocessing`, which would run the user's script again.
    """

    current: Server | None = None

    def __init__(self) -> None:
        self.is_ready = False
        self._jobs: dict[int, Future[None]] = {}
        self._numbers = count()
        self._connection, theirs = Pipe()
        environment = {name: v for name, v in os.environ.items() if not name.startswith("OPREG_")}
        environment["PYTHONSAFEPATH"] = "1"  # or `-c` would import from the current folder first
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as it; it.serve({theirs.fileno()})"],
            env=environment | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is the program's to handle
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),  # type: ignore[call-overload]
        )
        theirs.close()
        threading.Thread(target=self._listen, daemon=True).start()

    @classmethod
    def running(cls) -> Server:
        with _lock:
            cls.current = cls.current or cls()
            return cls.current

    def send(self, target: Any, launch: Launch, done: Future[None]) -> None:
        settings = {name: v for name, v in os.environ.items() if name.startswith("TRITON_")}
        self._jobs[number := next(self._numbers)] = done
        self._connection.send((number, (settings, target, _converted(launch, _to_name))))

    def disown(self) -> None:
        """In a forked child, whose copy of the connection would keep the processes alive."""
        self._connection.close()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while self._connection.poll(IDLE_SECONDS) or self._jobs:
                number, self.is_ready = self._connection.recv(), True
                if number is not None:
                    self._jobs.pop(number).set_result(None)
        with _lock:
            Server.current = None
            self._connection.close()
        for done in self._jobs.values():
            _finish(done)
        self._process.wait()


def is_serving() -> bool:
    """Whether a job would start at once."""
    server = Server.current
    return server is not None and server.is_ready


def start(target: Any, launch: Launch, at_once: bool = False) -> Future[None]:
    """Have the variant compiled, if the cache lacks it. Looking there takes tens of milliseconds,
    in this thread if `at_once`.
    """
    done: Future[None] = Future()
    if not _can_travel(launch):
        _finish(done)
    elif at_once or not _beside(_look, target, launch, done):
        _look(target, launch, done)
    return done


def _can_travel(launch: Launch) -> bool:
    """Workers import a kernel's module. A user's may do anything as it is imported."""
    packages = ("opreg.", *[f"{each.package}." for each in known_backends().values()])
    parts = map(_to_name, (launch.kernel, *launch.constants.values()))
    return all([f"{it.module}.".startswith(packages) for it in parts if type(it) is _Named])


def warm_up() -> None:
    """Do ahead what the first compile or load would wait for."""
    _beside(_warm_up)


def _warm_up() -> None:
    from opreg.core import compiler

    if not compiler.cache_has_any():
        Server.running()
    compiler.hash_triton()


def _look(target: Any, launch: Launch, done: Future[None]) -> None:
    from opreg.core import compiler

    with suppress(Exception):
        if not compiler.is_cached(launch, target):
            with _lock:
                return Server.running().send(target, launch, done)
    _finish(done)


def _finish(done: Future[None]) -> None:
    if not done.done():
        done.set_result(None)


def _beside(function: Any, *args: Any) -> bool:
    with suppress(RuntimeError):  # no thread starts while Python exits
        return bool(_thread().submit(function, *args))
    return False


@cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "opreg")


def _forget_threads() -> None:
    if Server.current is not None:
        Server.current.disown()
    Server.current = None
    _thread.cache_clear()


os.register_at_fork(after_in_child=_forget_threads)


def serve(descriptor: int) -> None:
    """The server's side. It ends when the program closes the connection, or dies."""
    from opreg.core import compiler
    from opreg.runtime.registry import portable_ops

    connection, sending = Connection(descriptor), fork_safe_lock()

    def report(number: int | None) -> None:
        with sending:
            connection.send(number)

    with ThreadPoolExecutor(1) as beside:
        beside.submit(compiler.hash_triton)
        portable_ops()
    pool = ProcessPoolExecutor(workers(), get_context("fork"), _begin, (descriptor,))
    try:
        pool.submit(int).result()
        report(None)
        while True:
            number, job = connection.recv()
            pool.submit(_compile, *job).add_done_callback(lambda _, n=number: report(n))  # type: ignore[misc]
    finally:
        os._exit(0)


def _begin(descriptor: int) -> None:
    os.close(descriptor)  # or the program would not notice the server's death
    end_with_parent()


def _compile(settings: dict[str, str], target: Any, launch: Launch) -> None:
    from opreg.core import compiler

    os.environ.update(settings)
    compiler.compile_launch(_converted(launch, _from_name), target)


class _Named(NamedTuple):
    """Jit functions do not pickle, so they travel by name."""

    module: str
    name: str


def _converted(launch: Launch, convert: Any) -> Launch:
    constants = {name: convert(value) for name, value in launch.constants.items()}
    return launch._replace(kernel=convert(launch.kernel), constants=constants)


def _to_name(value: Any) -> Any:
    return _Named(value.fn.__module__, value.fn.__name__) if hasattr(value, "fn") else value


def _from_name(value: Any) -> Any:
    return getattr(import_module(value.module), value.name) if type(value) is _Named else value
