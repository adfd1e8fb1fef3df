"""What the runtime needs of one accelerator. A back end subclasses `Device`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cache
from math import prod
from typing import Any

import torch

from opreg.core.arguments import Grid, grid_of
from opreg.core.geometry import dense_like
from opreg.core.graphs import Capturer, DeviceCapturer
from opreg.core.limits import Limits as Limits
from opreg.core.locks import fork_safe_lock
from opreg.core.plan import Decline, Launch, Plan, TensorSpec

# Called with a grid, and a word for each argument: see `arguments`.
Launcher = Callable[[Grid, list[int]], None]

# The interpreter patches `triton.language` for the whole process, so it cannot run beside another
# interpreted launch, nor beside a compile.
TRITON_LOCK = fork_safe_lock()


MAX_OUTER_PROGRAMS = 65535


# The types of the bare chips that are in use. Their results follow the CPU's.
BARE_TYPES: set[str] = set()


def follows_cpu(device: torch.device) -> bool:
    """For what PyTorch does in one way on the CPU, and in another on a card."""
    return device.type == "cpu" or device.type in BARE_TYPES


class CompileError(RuntimeError):
    """A kernel did not compile or load."""


class Device(ABC):
    architecture = ""  # such as "sm_90" or "gfx942", for config files to match
    runs_ptx = False  # so that kernels may use `onchip`
    onchip_bytes = 0  # that a program may take there, and leave the L1 cache enough for its loads
    looks_ahead = False  # so that plans may use `chain` and `prefetch`
    compile_target: Any = None  # Triton's, if other processes can compile for this device
    graph_class = ""  # its name in `torch.<device type>`, if the vendor has one like `CUDAGraph`

    def __init__(self, device: torch.device, name: str, limits: Limits) -> None:
        self.device = device
        self.name = name
        self.limits = limits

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

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        """Copy a small table to the device. `host` is freed as soon as this returns."""
        return host.to(self.device)

    def draw(self, seed: torch.Tensor, generator: torch.Generator | None) -> None:
        """Fill it from PyTorch's own stream, which seeding, checkpointing and graphs all follow.

        A bare chip has no generator of its own, and shares the CPU's.
        """
        if self.device.type not in BARE_TYPES:
            seed.random_(-(2**63), None, generator=generator)
        elif self.is_capturing():
            raise Decline("a replay of the graph would repeat the numbers that the host drew")
        else:
            drawn = torch.empty(seed.shape, dtype=seed.dtype, device="cpu")
            seed.copy_(drawn.random_(-(2**63), None, generator=generator))

    def capturer(self) -> Capturer:
        kind = getattr(torch.get_device_module(self.device), self.graph_class, None)
        if kind is None:
            raise Decline(f"torch.{self.device.type} has no graphs")
        return DeviceCapturer(self.device, kind)

    def stream(self) -> Hashable:
        """The current one."""
        return torch.get_device_module(self.device).current_stream(self.device)

    def total_memory(self) -> int:
        properties = torch.get_device_module(self.device).get_device_properties(self.device)
        return properties.total_memory

    def fetch(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start a copy to the host. The result waits for it, and not for work that came later."""
        runtime, aside = torch.get_device_module(self.device), _copying_stream(self.device)
        host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        aside.wait_stream(runtime.current_stream(self.device))
        with runtime.stream(aside):
            host.copy_(tensor, non_blocking=True)
        copied = aside.record_event()

        def wait(_source: torch.Tensor = tensor) -> torch.Tensor:  # which has to outlive the copy
            copied.synchronize()
            return host

        return wait

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)

    def free_cached_memory(self) -> None:
        """Give the driver back what PyTorch's allocator holds and does not use."""
        if not self.is_capturing():
            getattr(torch.get_device_module(self.device), "empty_cache", bool)()

    def new_result(self, op: str, usual: TensorSpec) -> TensorSpec:
        """The result that PyTorch lays out as `usual`, as this device's native kernel has it."""
        if not self.limits.contiguous_results or self.device.type == "cpu":  # the CPU simulates
            return usual
        dense = dense_like(usual, usual.shape)
        if op in self.limits.unsure_layout and dense.strides != usual.strides:
            raise Decline("the result's layout depends on the vendor's release")
        return dense

    def admit(self, plan: Plan) -> None:
        """Raise `Decline` for a plan that is past this device's limits."""
        limits = self.limits
        for launch in plan.launches:
            for dtype in (plan.result.dtype, *launch.dtypes) if limits.lacks else ():
                if dtype in limits.lacks:
                    raise Decline(f"the chip has no {dtype}")
            if prod(grid_of(launch)) > limits.max_programs:
                raise Decline(f"the grid is over the chip's {limits.max_programs:,} programs")
            if max(grid_of(launch)[1:]) > MAX_OUTER_PROGRAMS:
                raise Decline(f"the grid's second or third dim is over {MAX_OUTER_PROGRAMS:,}")
            if launch.buffer_bytes > limits.buffer_bytes:
                raise Decline(
                    f"the config needs {launch.buffer_bytes:,} bytes of buffer, "
                    f"and a core has {limits.buffer_bytes:,}"
                )


@cache
def _copying_stream(device: torch.device) -> Any:
    """Between two kernels of one stream, a copy to the host costs 10 µs."""
    return torch.get_device_module(device).Stream(device, priority=-1)


def is_capturing_on(device: torch.device) -> bool:
    """For any vendor's device. Their releases without graphs lack the call."""
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())
