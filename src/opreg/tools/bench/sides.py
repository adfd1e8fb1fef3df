"""The ways to run a whole model, and what all jobs on models have in common."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import opreg
from opreg.tools.bench.jobs import Result
from opreg.tools.bench.worker import summary_of

EAGER, ENABLE, OPREG, INVARIANT = "eager", "enable", "opreg", "invariant"
FIRST_CALL = "first call"  # opreg, in a process that has loaded none of its kernels
OURS = (ENABLE, OPREG, INVARIANT, FIRST_CALL)
RIVALS = LIGER, COMPILE, GENERATE_BATCH = ("liger", "compile", "generate_batch")

Outcomes = Iterator[tuple[str, Result]]  # by side
SKETCH = 61  # a prime, so that a gradient's rows and columns spread over all of it


class ModelJob(Protocol):
    """Its methods that take a device run in a worker's process. `str` gives its name."""

    @property
    def sides(self) -> tuple[str, ...]: ...

    @property
    def is_headline(self) -> bool: ...

    def process(self, side: str) -> str:
        """A name. Sides that share it are measured together, and jobs one after another."""

    def rehearse(self, device: torch.device, side: str) -> None:
        """Import and compile, in little of the card's memory."""

    def measure(self, device: torch.device, sides: Sequence[str]) -> Outcomes: ...


def running(side: str) -> AbstractContextManager[Any]:
    """opreg runs under PyTorch's defaults. Others go without cuDNN, which plans each new length."""
    if side in OURS:
        return opreg.use(invariant=True) if side == INVARIANT else opreg.use()
    if side == COMPILE:  # it has one length
        return nullcontext()
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def attempt(measure: Callable[..., Result], *args: Any) -> Result:
    """So that a side's failure is not that of those beside it."""
    try:
        return measure(*args)
    except Exception as error:
        return {"error": summary_of(error)}


def now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return perf_counter()


@contextmanager
def undisturbed() -> Iterator[None]:
    """By the garbage collector, as in `timeit`: a full collection takes as long as a step."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def take_peak(device: torch.device) -> int:
    """The most bytes in use since the last call."""
    if device.type == "cpu":
        return 0
    memory = torch.get_device_module(device)
    # As requested: which cached block serves a request varies from run to run.
    peak = memory.memory_stats()["requested_bytes.all.peak"]
    memory.reset_peak_memory_stats()
    return peak


def gradient_sketch(model: Any) -> list[float]:
    """A few sums over all the gradients. Two sketches differ about as much as the gradients do."""
    gradients = (p.grad.flatten() for p in model.parameters() if p.grad is not None)
    folded = (each[: len(each) // SKETCH * SKETCH].view(-1, SKETCH) for each in gradients)
    return torch.stack([each.sum(0, dtype=torch.float32) for each in folded]).sum(0).tolist()
