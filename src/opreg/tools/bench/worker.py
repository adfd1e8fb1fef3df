"""Processes that compile side by side, and are then timed one at a time."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import forkserver, get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from opreg.core.torch_private import INDUCTOR
from opreg.core.workers import end_with_parent
from opreg.tools.bench.budget import Budget, OutOfTime

Item = TypeVar("Item")

# Libraries read these as they are imported.
ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or each worker would start a pool of its own
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking if there is a GPU would spoil it for forks
    "PYTHONWARNINGS": "ignore:::multiprocessing.resource_tracker",  # on an ended worker's locks
    "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL's trainers would report themselves to the Hub
}


class Failed(Exception):
    """A step raised an error."""


class Lost(Failed):
    """A step crashed its process, or was given up on."""


@dataclass(frozen=True)
class Team:
    """What the workers have in common."""

    device: torch.device
    size: int  # how many compile at once
    patience: float  # seconds that a rival gets to compile a case
    log: Path  # for what they print

    @cached_property
    def context(self) -> Any:
        """Forks, unless one of the imports has opened the device, which a fork then cannot use."""
        forks = get_context("forkserver")
        probe = forks.Process(target=_open, args=(self.device, self.log))
        probe.start()
        probe.join()
        return forks if probe.exitcode == 0 else get_context("spawn")

    def side_by_side(
        self, work: Callable[[Item], object], items: Iterable[Item], budget: Budget
    ) -> None:
        """A thread for each worker. The budget ends with them, or with a Ctrl-C."""
        _ = self.context  # found once, before the threads ask for it
        with ThreadPoolExecutor(self.size) as threads:
            try:
                list(threads.map(work, items))
            finally:
                budget.end()


def import_for_workers(modules: Iterable[str]) -> None:
    """Once for all, in the server that forks them, and beside what this process does next."""
    forkserver.set_forkserver_preload([INDUCTOR, *modules])
    with patch.dict(os.environ, ENVIRONMENT):
        forkserver.ensure_running()


class Worker:
    """One process, started at need. After a crash or a time-out the next step gets a new one."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._process: Any = None

    def call(self, step: Callable[..., Item], *args: Any, limit: float, budget: Budget) -> Item:
        (result,) = self.stream(_once, step, *args, limit=limit, budget=budget)
        return result

    def stream(
        self, step: Callable[..., Iterable[Item]], *args: Any, limit: float, budget: Budget
    ) -> Iterator[Item]:
        """What `step(device, *args)` yields there. Raises `Failed` or, by `budget`, `OutOfTime`."""
        if budget.left <= 0:
            raise OutOfTime
        connection, time = self._connect(), Budget(min(limit, budget.left))
        try:
            connection.send((step, args))
            while connection.poll(time.timeout):
                if isinstance(message := connection.recv(), StopIteration):
                    return
                if isinstance(message, Failed):
                    raise message
                yield message
            raise OutOfTime if budget.left <= 0 else Lost(f"took more than {limit:.0f} s")
        except (EOFError, ConnectionError):
            self.close()
            raise Lost("its process crashed") from None
        except (Lost, OutOfTime):
            self.close()
            raise

    def _connect(self) -> Connection:
        if self._process is None:
            team, context = self.team, self.team.context
            self._connection, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, team.device, team.log))
            process.start()
            theirs.close()
            self._process = process
        return self._connection

    def close(self) -> None:
        """Waits for the end, as the card's memory is not free before."""
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            process.join()


def _once(device: torch.device, step: Callable[..., Item], *args: Any) -> Iterator[Item]:
    yield step(device, *args)


def _open(device: torch.device, log: Path) -> None:
    end_with_parent()
    file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for stream in (sys.__stdout__, sys.__stderr__):
        os.dup2(file, stream.fileno())  # type: ignore[union-attr]
    torch.empty(1, device=device)


def _serve(connection: Connection, device: torch.device, log: Path) -> None:
    _open(device, log)
    os.environ |= ENVIRONMENT
    gc.freeze()  # so that a collection does not walk through all the imports
    while True:
        step, args = connection.recv()
        end: Exception = StopIteration()
        try:
            for item in step(device, *args):
                connection.send(item)
        except Exception as error:
            end = Failed(summary_of(error))
        try:
            torch.get_device_module(device).synchronize()
        except RuntimeError as fault:  # on the device, which is of no more use to this process
            end = Lost(summary_of(fault))
        else:
            if device.type != "cpu":
                torch.get_device_module(device).empty_cache()
        connection.send(end)


def summary_of(error: Exception) -> str:
    """One line for the tables. The rest goes to the log."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
