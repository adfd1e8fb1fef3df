"""Fill Triton's disk cache from several processes. Compiling is most of what tuning costs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from typing import Any, NamedTuple

import triton

from opreg.core.compiler import compile_launch
from opreg.core.plan import Launch

MAX_WORKERS = 16  # each imports torch


class _Named(NamedTuple):
    """Jit functions do not pickle, so they travel by name."""

    module: str
    name: str


def precompile(launches: Iterable[Launch], target: Any) -> None:
    distinct = {launch.variant: _converted(launch, _to_name) for launch in launches}
    workers = min(MAX_WORKERS, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        list(pool.map(partial(_compile, target), distinct.values()))


def _compile(target: Any, launch: Launch) -> None:
    with suppress(Exception):  # reported when the variant is loaded
        compile_launch(_converted(launch, _from_name), target)


def _converted(launch: Launch, convert: Callable[[Any], Any]) -> Launch:
    constants = {name: convert(value) for name, value in launch.constants.items()}
    return launch._replace(kernel=convert(launch.kernel), constants=constants)


def _to_name(value: Any) -> Any:
    is_jit = isinstance(value, triton.JITFunction)
    return _Named(value.fn.__module__, value.__name__) if is_jit else value


def _from_name(value: Any) -> Any:
    return getattr(import_module(value.module), value.name) if type(value) is _Named else value
