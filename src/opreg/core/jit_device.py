"""A card with its own fork of Triton, driven through nothing but public calls."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import triton

from opreg.core import compiler
from opreg.core.device import Device, Launcher, Limits, is_capturing_on
from opreg.core.kernel_names import kernel_name
from opreg.core.plan import Launch, Pointers, Scalars


@dataclass(slots=True)
class Pointer:
    """As much of a tensor as a Triton launch asks for."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address

    def size(self) -> tuple[int, ...]:
        return ()  # Ascend's profiler asks


def with_fixed_types(launch: Launch) -> Any:
    """The launch's kernel, made to compile once whatever its scalars' values.

    Left to itself, Triton compiles again for a size that is 1 or a multiple of 16, and gives a
    small scalar 32 bits even in a wide launch, whose products then wrap.
    """
    source, pointers = launch.kernel.fn, len(launch.pointers)
    variables = launch.kernel.arg_names[: pointers + len(launch.scalars)]
    scalars = zip(variables[pointers:], launch.scalars)
    wide = {name: "tl.int64" for name, value in scalars if launch.wide and type(value) is not tuple}
    function = FunctionType(
        source.__code__, source.__globals__, None, source.__defaults__, source.__closure__
    )
    function.__annotations__ = source.__annotations__ | wide
    return triton.jit(function, do_not_specialize=variables, repr=lambda _: kernel_name(launch))


class JitDevice(Device):
    """`torch.<device type>` supplies the guard; Triton's driver takes the current stream."""

    def __init__(self, device: torch.device, name: str, limits: Limits) -> None:
        super().__init__(device, name, limits)
        self._runtime = torch.get_device_module(device)

    def load(self, launch: Launch) -> Launcher:
        constexprs, options = compiler.split_constants(launch)
        # A fork raises on an option that it does not know, and its releases know different ones.
        known = compiler.known_options()
        keywords = constexprs | {name: value for name, value in options.items() if name in known}
        kernel = with_fixed_types(launch)
        dtypes = [torch.uint8 if dtype == torch.bool else dtype for dtype in launch.dtypes]
        kernel.warmup(*dtypes, *launch.scalars, grid=(1,), **keywords)

        def run(programs: int, pointers: Pointers, scalars: Scalars, addresses: list[int]) -> None:
            located = compiler.map_leaves(addresses.__getitem__, pointers)
            kernel[programs,](*map(Pointer, located, dtypes), *scalars, **keywords)

        return run

    def guard(self) -> AbstractContextManager[Any]:
        return self._runtime.device(self.device.index)

    def is_current(self) -> bool:
        return self._runtime.current_device() == self.device.index

    def is_capturing(self) -> bool:
        return is_capturing_on(self.device)
