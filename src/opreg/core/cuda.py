"""Load and launch kernels through the CUDA driver.

Triton's own way builds a C module for each signature, which takes 0.4 s.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from opreg.core import compiler, torch_private
from opreg.core.arguments import Grid, by_name, map_leaves
from opreg.core.device import Launcher
from opreg.core.plan import Launch

# From cuda.h.
MAX_THREADS, STATIC_SHARED_BYTES, MAX_DYNAMIC_SHARED_BYTES = 0, 1, 8
PROGRAMMATIC_STREAM_SERIALIZATION = 6
CAUSES = {2: "out of memory", 710: "device-side assert triggered"}
DEFAULT_SHARED_BYTES = 48 * 1024


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *[(name, c_uint * 3) for name in ("grid", "block")],
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("count", c_uint),
    )


_EARLY = ctypes.pointer(Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


class CudaKernel:
    """A loaded kernel. `packed` lets the gate launch it: see `gate/route.h`."""

    def __init__(
        self, binary: compiler.Binary, parameters: int, index: int, stream_getter: int
    ) -> None:
        self._binary, self._parameters, self._index = binary, parameters, index
        self._get_stream = ctypes.CFUNCTYPE(c_int, c_int, c_void_p)(stream_getter)
        self._context, self._function, module = c_void_p(), c_void_p(), c_void_p()
        _call("cuCtxGetCurrent", byref(self._context))
        if not self._context:  # this thread has not used the device yet
            device = c_int()
            _call("cuDeviceGet", byref(device), index)
            _call("cuDevicePrimaryCtxRetain", byref(self._context), device)
            _call("cuCtxSetCurrent", self._context)
        _call("cuModuleLoadData", byref(module), binary.cubin)
        _call("cuModuleGetFunction", byref(self._function), module, binary.name.encode())
        if binary.threads > (most := self._attribute(MAX_THREADS)):
            raise RuntimeError(f"it needs {binary.threads} threads, and registers allow {most}")
        if binary.shared_bytes + self._attribute(STATIC_SHARED_BYTES) > DEFAULT_SHARED_BYTES:
            limit = MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes
            if driver().cuFuncSetAttribute(self._function, *limit):
                raise RuntimeError(f"it needs {binary.shared_bytes:,} bytes of shared memory")
        calls = ("cuCtxGetCurrent", "cuCtxSetCurrent", "cuLaunchKernelEx", "cuStreamIsCapturing")
        self.packed = struct.pack(
            "7P5QP",
            *map(_address_of, calls),
            *(stream_getter, self._context.value, self._function.value),
            *(binary.threads, binary.shared_bytes, parameters),
            *(binary.starts_early, binary.scratch_bytes),
            _address_of("cuMemcpyHtoDAsync_v2"),
        )

    def __call__(self, grid: Grid, words: list[int]) -> None:
        binary, stream, context = self._binary, c_void_p(), c_void_p()
        if scratch_bytes := binary.scratch_bytes * grid[0] * grid[1] * grid[2]:
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=f"cuda:{self._index}")
            words = [*words, scratch.data_ptr()]
        values = (c_int64 * self._parameters)(*words)
        first = ctypes.addressof(values)
        parameters = (c_void_p * len(values))(*range(first, first + 8 * len(values), 8))
        self._get_stream(self._index, byref(stream))
        config = LaunchConfig(
            grid, (binary.threads, 1, 1), binary.shared_bytes, stream, _EARLY, binary.starts_early
        )
        _call("cuCtxGetCurrent", byref(context))
        if not context:
            _call("cuCtxSetCurrent", self._context)
        _call("cuLaunchKernelEx", byref(config), self._function, parameters, None)

    def _attribute(self, which: int) -> int:
        value = c_int()
        _call("cuFuncGetAttribute", byref(value), which, self._function)
        return value.value


def cuda_launcher(
    launch: Launch, compiled: Any, stream_of: Callable[[int], int], index: int
) -> Launcher:
    """Launch straight through the driver, unless the kernel needs more than that."""
    binary, arguments = compiler.plain_cuda_binary(compiled), argument_bits(launch)
    # Checked against the binary, since Triton does not promise how it lays arguments out.
    if binary is None or (scratch := scratch_pointers(binary.ptx, arguments)) is None:
        return compiler.standard_launcher(launch, compiled, stream_of, index)
    parameters = len(arguments) + scratch
    return CudaKernel(
        binary._replace(ptx=""), parameters, index, torch_private.cuda_stream_getter()
    )


def argument_bits(launch: Launch) -> list[int]:
    bits: list[int] = []
    for value, dtype in by_name(launch).values():
        width = 64 if dtype or launch.wide else 32
        map_leaves(lambda leaf, n=width: bits.append(32 if isinstance(leaf, float) else n), value)  # type: ignore[misc]
    return bits


def scratch_pointers(ptx: str, arguments: list[int]) -> int | None:
    """How many pointers the kernel takes after `arguments`; `None` if it does not take those."""
    parameters = ptx.partition(".entry")[2].partition(")")[0]
    bits = [int(width) for width in re.findall(r"\.param \.[a-z](\d+)", parameters)]
    extra = len(bits) - len(arguments)
    return extra if bits == arguments + [64] * extra else None


def driver_version() -> int:
    version = c_int()
    driver().cuDriverGetVersion(byref(version))
    return version.value


@cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _address_of(name: str) -> int:
    return ctypes.cast(getattr(driver(), name, 0), c_void_p).value or 0


def _call(name: str, *args: Any) -> None:
    if status := getattr(driver(), name)(*args):
        cause = CAUSES.get(status, f"{name} gave")
        raise RuntimeError(f"CUDA error: {cause} ({status})")
