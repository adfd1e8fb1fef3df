"""Build and wire up `fastcall.c`, without which a small call costs 6 µs more than a native one."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from opreg.core import compiler, torch_private
from opreg.core.device import Launcher
from opreg.core.plan import Launch

_GETTERS = ("data_ptr", "dim", "sizes", "strides", "dtype", "device_type", "device_index")
_DRIVER_CALLS = ("cuCtxGetCurrent", "cuCtxSetCurrent", "cuLaunchKernel")


@cache
def module() -> Any:
    source = Path(__file__).with_suffix(".c").read_text(encoding="utf-8")
    built = compiler.build_extension(source, "opreg_fastcall")
    library, impl_attribute = torch_private.c_interface()
    getters = [_address(getattr(library, f"aoti_torch_get_{name}")) for name in _GETTERS]
    if hasattr(library, "torch_get_const_data_ptr"):  # leaves a copy-on-write tensor shared
        getters[0] = _address(library.torch_get_const_data_ptr)
    packed = struct.pack(f"{len(getters)}P", *getters)
    built.set_up(packed, torch.Tensor, torch.dtype, impl_attribute)
    return built


def cuda_launcher(
    launch: Launch, compiled: Any, stream_of: Callable[[int], int], index: int
) -> Launcher:
    """Launch straight through the CUDA driver, unless the kernel needs more than that."""
    loaded = compiler.load_plain_cuda(compiled)
    arguments = argument_bits(launch)
    # Checked against the binary, since Triton does not promise how it lays arguments out.
    if loaded is None or (scratch := scratch_pointers(loaded.ptx, arguments)) is None:
        return compiler.standard_launcher(launch, compiled, stream_of, index)
    driver, context = _driver(), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    calls = [_address(getattr(driver, name)) for name in _DRIVER_CALLS]
    if launch.constants.get("launch_pdl"):
        calls[-1] = module().early_launch(_address(driver.cuLaunchKernelEx))
    kernel = struct.pack(
        "5P4Q",
        *calls,
        *(context.value or 0, loaded.function, loaded.threads, loaded.shared_bytes),
        *(len(arguments), len(arguments) + scratch),
    )
    launcher = partial(module().launch, kernel, stream_of, index)
    # The first owns the loaded binary, and the gate launches from the second.
    vars(launcher).update(compiled=compiled, packed=kernel)
    return launcher


def argument_bits(launch: Launch) -> list[int]:
    bits: list[int] = []
    compiler.map_leaves(lambda _: bits.append(64), launch.pointers)
    compiler.map_leaves(lambda _: bits.append(64 if launch.wide else 32), launch.scalars)
    return bits


def scratch_pointers(ptx: str, arguments: list[int]) -> int | None:
    """How many pointers the kernel takes after `arguments`; `None` if it does not take those."""
    parameters = ptx.partition(".entry")[2].partition(")")[0]
    bits = [int(width) for width in re.findall(r"\.param \.[a-z](\d+)", parameters)]
    extra = len(bits) - len(arguments)
    return extra if bits == arguments + [64] * extra else None


def driver_version() -> int:
    version = ctypes.c_int()
    _driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
