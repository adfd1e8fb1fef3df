"""What the runtime needs of one accelerator. A back end subclasses `Device`."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from opreg.core.describe import Describer, describe
from opreg.core.plan import Launch, Plan, Pointers, Scalars

# Called with a launch's programs, pointers and scalars, and the addresses of the call's tensors.
Launcher = Callable[[int, Pointers, Scalars, list[int]], None]

# The interpreter patches `triton.language` for the whole process, so it cannot run beside another
# interpreted launch, nor beside a compile.
TRITON_LOCK = threading.RLock()


class CompileError(RuntimeError):
    """A kernel did not compile or load."""


class Device(ABC):
    def __init__(self, device: torch.device, name: str, cores: int) -> None:
        self.device = device
        self.name = name
        self.cores = cores
        self.describe: Describer = describe
        self.variants: dict[tuple[Any, ...], Launcher | str] = {}

    @abstractmethod
    def load(self, launch: Launch) -> Launcher:
        """Compile the launch's variant. The launcher uses the stream current at each call."""

    @abstractmethod
    def guard(self) -> AbstractContextManager[Any]:
        """Make this the current device."""

    @abstractmethod
    def is_current(self) -> bool: ...

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is being recorded into a graph."""

    def empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """Allocate a result. This device is current."""
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def admit(self, plan: Plan) -> None:  # noqa: B027 - most devices take every plan
        """Raise `Decline` for a plan that is past this device's limits."""

    def prepare(self, launches: Iterable[Launch]) -> None:  # noqa: B027 - only ever a speed-up
        """Compile many variants ahead, if that can be done faster than one by one."""

    def launcher(self, launch: Launch) -> Launcher:
        """The variant's launcher. A failure is remembered too, so it costs one compile."""
        variant = launch.variant
        found = self.variants.get(variant)
        if found is None:
            with TRITON_LOCK, self.guard():
                found = self.variants.get(variant) or self._try_load(launch)
                self.variants[variant] = found
        if isinstance(found, str):
            raise CompileError(found)
        return found

    def _try_load(self, launch: Launch) -> Launcher | str:
        try:
            return self.load(launch)
        except Exception as error:
            return f"{launch.kernel.fn.__name__} failed to compile: {type(error).__name__}: {error}"
