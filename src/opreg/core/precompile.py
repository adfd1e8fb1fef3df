"""Fill Triton's disk cache from several processes. Compiling is most of what tuning costs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from typing import Any

from opreg.core.compiler import compile_launch
from opreg.core.plan import Launch

MAX_WORKERS = 16  # each imports torch


def precompile(launches: Iterable[Launch], target: Any) -> None:
    # Kernels do not pickle, so they travel by name.
    distinct = {
        launch.variant: launch._replace(
            kernel=(launch.kernel.fn.__module__, launch.kernel.__name__)
        )
        for launch in launches
    }
    workers = min(MAX_WORKERS, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        list(pool.map(partial(_compile, target), distinct.values()))


def _compile(target: Any, launch: Launch) -> None:
    module, name = launch.kernel
    with suppress(Exception):  # reported when the variant is loaded
        compile_launch(launch._replace(kernel=getattr(import_module(module), name)), target)
