"""Fill Triton's disk cache from several processes. Compiling is most of what tuning costs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from typing import Any, NamedTuple

import triton

from opreg.core.compiler import build_launcher, compile_launch
from opreg.core.plan import Launch
from opreg.core.workers import end_with_parent

MAX_WORKERS = 16  # each imports torch


class _Named(NamedTuple):
    """Jit functions do not pickle, so they travel by name."""

    module: str
    name: str


def precompile(launches: Iterable[Launch], target: Any) -> None:
    """Takes launches only as workers come free, so the caller can show progress, or stop."""
    workers = min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    seen: set[object] = set()
    running: set[Future[None]] = set()
    pool = ProcessPoolExecutor(workers, get_context("spawn"), end_with_parent)
    try:
        for launch in launches:
            if launch.variant not in seen:
                seen.add(launch.variant)
                running.add(pool.submit(_compile, target, _converted(launch, _to_name)))
                if len(running) > workers:
                    _, running = wait(running, return_when=FIRST_COMPLETED)
        wait(running)
    except BrokenExecutor:
        pass  # a worker was killed, as for memory; what is missing compiles when it is loaded
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _compile(target: Any, launch: Launch) -> None:
    with suppress(Exception):  # reported when the variant is loaded
        build_launcher(compile_launch(_converted(launch, _from_name), target))


def _converted(launch: Launch, convert: Callable[[Any], Any]) -> Launch:
    constants = {name: convert(value) for name, value in launch.constants.items()}
    return launch._replace(kernel=convert(launch.kernel), constants=constants)


def _to_name(value: Any) -> Any:
    is_jit = isinstance(value, triton.JITFunction)
    return _Named(value.fn.__module__, value.__name__) if is_jit else value


def _from_name(value: Any) -> Any:
    return getattr(import_module(value.module), value.name) if type(value) is _Named else value
