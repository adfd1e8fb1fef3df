"""A card with its own fork of Triton, whose driver loads and launches the kernels."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

from opreg.core import compiler
from opreg.core.arguments import Grid
from opreg.core.device import Device, Launcher, Limits, is_capturing_on
from opreg.core.faults import IndexFault, can_fault
from opreg.core.kernel_names import kernel_name
from opreg.core.plan import Decline, Launch


class Address(int):
    def size(self) -> tuple[int, ...]:
        return ()  # Ascend's profiler asks this of every pointer


class JitDevice(Device):
    """`torch.<device type>` supplies the guard; Triton's driver takes the current stream."""

    def __init__(
        self, device: torch.device, name: str, limits: Limits, graph_class: str = ""
    ) -> None:
        super().__init__(device, name, limits)
        self.graph_class = graph_class
        self._runtime = torch.get_device_module(device)
        # A flag is read before its launch returns, so one for each thread serves any stream.
        self._own = threading.local()

    def load(self, launch: Launch) -> Launcher:
        launch = launch._replace(constants=self.limits.with_options(launch.constants))
        flagged = can_fault(launch) and not self.limits.asserts
        start = compiler.load_through_driver(launch, flagged, Address)

        def run(grid: Grid, words: list[int]) -> None:
            if self.is_capturing():
                raise Decline("a replay of the graph could not report an index out of range")
            flag = self._take_flag()
            start(grid, words, faults=Address(flag.data_ptr()))
            # Waiting is the only way to raise before the program can use the result.
            if flag.cpu().item():
                raise IndexFault(f"index out of bounds, in {kernel_name(launch)} on {self.device}")
            self._own.flag = flag

        return run if flagged else start

    def _take_flag(self) -> torch.Tensor:
        """A clear one. It is put back only once it has been seen to be clear still."""
        flag = vars(self._own).pop("flag", None)
        if flag is None:
            flag = torch.zeros(1, dtype=torch.int32, device="cpu").to(self.device)
        return flag

    def guard(self) -> AbstractContextManager[Any]:
        return self._runtime.device(self.device.index)

    def is_current(self) -> bool:
        return self._runtime.current_device() == self.device.index

    def is_capturing(self) -> bool:
        return is_capturing_on(self.device)
