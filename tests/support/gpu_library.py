"""A GPU that is not here: `gpu_library.c` under Triton's real driver, and a `torch.cuda` to match.

A process keeps these for good, so install one only in a subprocess.
"""

import ctypes
import os
import re
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton

from opreg.core import torch_private
from opreg.runtime.detect import known_backends

LIBRARIES = {"nvidia": "libcuda.so.1", "amd": "libamdhip64.so"}
ON_LAUNCH = ctypes.CFUNCTYPE(
    None,
    *(ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.c_int),
    ctypes.POINTER(ctypes.c_void_p),
)
GET_STREAM = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))


class Arrival(NamedTuple):
    name: str
    grid: list[int]
    block: list[int]
    shared_bytes: int
    stream: int
    starts_early: bool
    arguments: list[int]


class Card:
    """Set `types` to the C types of the next launch's arguments, which a driver is not told."""

    def __init__(self, vendor, folder):
        self.stream, self.types, self.arrivals = 0x57AEA, [], []
        path = _build(vendor, Path(folder))
        self._library, self._callback = ctypes.CDLL(path, os.RTLD_GLOBAL), ON_LAUNCH(self._arrive)
        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_LIBHIP_PATH=str(path))
        os.environ["TRITON_CACHE_DIR"] = f"{folder}/cache"
        self._stand_in_for_torch(vendor)
        self.backend = known_backends()[vendor]

    def _arrive(self, name, sizes, stream, starts_early, values):
        arguments = [kind.from_address(values[n]).value for n, kind in enumerate(self.types)]
        launch = (sizes[:3], sizes[3:6], sizes[6], stream, bool(starts_early))
        self.arrivals.append(Arrival(name.decode(), *launch, arguments))

    def _stand_in_for_torch(self, vendor):
        chip = SimpleNamespace(name="NVIDIA H100 80GB HBM3" if vendor == "nvidia" else "MI300X")
        chip.multi_processor_count = 132
        torch.version.hip = "7.1" if vendor == "amd" else None
        torch.cuda.is_available = lambda: True
        torch.cuda.device = lambda _: nullcontext()
        torch.cuda.get_device_properties = lambda _: chip
        torch.cuda.get_device_capability = lambda _: (9, 0)
        torch.cuda.current_device = torch._C._cuda_getDevice = lambda: 0
        torch._C._cuda_getCurrentRawStream = lambda _: self.stream
        self._get_stream = GET_STREAM(lambda _, result: result.__setitem__(0, self.stream) or 0)
        getter = ctypes.cast(self._get_stream, ctypes.c_void_p).value
        torch_private.cuda_stream_getter = lambda: getter


def _build(vendor, folder):
    """Any other CUDA call that Triton's driver names just succeeds."""
    home = Path(triton.__file__).parent / "backends" / vendor
    text = "".join(path.read_text() for path in home.glob("driver.*"))
    header = (home / "include/cuda.h").read_text() if vendor == "nvidia" else ""
    names = set(re.findall(r"\bcu[A-Z]\w*", text))
    names |= {new for old, new in re.findall(r"#define (cu\w+) +(cu\w+)", header) if old in names}
    rest = [f"__attribute__((weak)) int {name}(void) {{ return 0; }}" for name in names]
    (folder / "rest.c").write_text("\n".join(rest))
    path, sources = (
        folder / LIBRARIES[vendor],
        (Path(__file__).with_suffix(".c"), folder / "rest.c"),
    )
    flags = [f"-I{home}/include", f"-Wl,-soname,{path.name}", *["-DHIP"] * (vendor == "amd")]
    subprocess.run(["gcc", "-shared", "-fPIC", *flags, *sources, "-o", path], check=True)
    return path
