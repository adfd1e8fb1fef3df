"""A stand-in for a vendor's package: a PrivateUse1 device whose memory is the host's.

A process can have one such device, for good, so import this only in a subprocess.
"""

import os
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from opreg.core import compiler
from opreg.runtime.detect import detect, known_backends

aten = torch.ops.aten
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
CHIPS = {"npu": "Ascend910B4", "mlu": "MLU590"}
KERNELS = [
    *("gather", "gather.out", "cat", "cat.out", "sum.dim_IntList", "index_select", "index.Tensor"),
    *("index_copy", "index_add", "scatter_add", "_index_put_impl_"),
    *("mul.Tensor", "gt.Scalar", "exp.out", "gelu"),
]
FLAG = tl.pointer_type(tl.int32)

native_calls = Counter()
launches = []
private_layouts = set()  # addresses of the tensors that claim to be FRACTAL_NZ
library = torch.library.Library("aten", "IMPL", "PrivateUse1")


def relabel(tensor, device):
    """The same memory, as a tensor of another device."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device(device), storage.nbytes()
    )
    alias._owner = storage
    if device == "cpu":
        blank = torch.empty(0, dtype=tensor.dtype)
    else:
        blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, blank, alias, *layout)


def install(name, available=True, interpreted=True):
    _setup_privateuseone_for_python_backend(name)
    runtime = getattr(torch, name)
    chip = SimpleNamespace(name=CHIPS[name], vector_core_num=40)
    runtime.is_available = lambda: available
    runtime.device_count = lambda: int(available)
    runtime.current_device = lambda: 0
    runtime.device = lambda index: nullcontext()
    runtime.get_device_properties = lambda index: chip
    package = sys.modules[f"torch_{name}"] = ModuleType(f"torch_{name}")
    package.get_npu_format = lambda tensor: 29 if tensor.data_ptr() in private_layouts else 2
    if interpreted:  # in place of the vendor's Triton
        compiler.load_through_driver = _load_interpreted
        compiler.driver_properties = lambda index: {
            "cluster_num": 3,
            "core_num_per_cluster": 4,
            "max_nram_size": 448 * 1024,
        }
    _register_kernels(f"{name}:0")


def take_as_proven():
    """Skip first-use checks, for which the stand-in has too few kernels."""
    backend = detect()
    known_backends()[backend.name] = replace(backend, proven=True)
    os.environ["OPREG_BACKEND"] = backend.name


def _load_interpreted(launch, flagged, as_pointer):
    from opreg.core import interpreter

    def start(grid, words, **flag):
        faults = {name: interpreter._scalar(FLAG, np.uint64, each) for name, each in flag.items()}
        loaded = launch._replace(constants=launch.constants | faults)
        interpreter.SimulatedDevice.load(None, loaded)(grid, words)

    launches.append(launch)
    return start


def _register_kernels(device):
    def host(value):
        if isinstance(value, list):
            return list(map(host, value))
        is_ours = isinstance(value, torch.Tensor) and not value.is_cpu
        return relabel(value, "cpu") if is_ours else value

    def vendor_kernel(name):
        def kernel(*args, **kwargs):
            native_calls[name] += 1
            on_host = {key: host(value) for key, value in kwargs.items()}
            result = getattr(aten, name)(*map(host, args), **on_host)
            if "out" in kwargs:
                return kwargs["out"]
            return relabel(result.contiguous() if device == "npu:0" else result, device)

        return kernel

    def copy(source, target, non_blocking=False):
        host(target).copy_(host(source))
        return target

    def empty(size, dtype=None, **_):
        return relabel(torch.empty(size, dtype=dtype), device)

    def empty_strided(size, stride, dtype=None, **_):
        return relabel(torch.empty_strided(size, stride, dtype=dtype), device)

    def resize(tensor, size, **_):
        new = empty(size, tensor.dtype)
        layout = (new.untyped_storage(), 0, size, new.stride())
        return aten.set_.source_Storage_storage_offset.redispatch(CPU, tensor, *layout)

    library.impl("empty.memory_format", empty)
    library.impl("empty_strided", empty_strided)
    library.impl("_copy_from", copy)
    library.impl("resize_", resize)
    for view in (aten.as_strided.default, aten.view.default):
        library.impl(view, lambda *args, view=view: view.redispatch(CPU, *args))
    for overload in KERNELS:
        library.impl(overload, vendor_kernel(overload.partition(".")[0]))
    library.impl("mul_.Tensor", lambda tensor, other: (host(tensor).mul_(host(other)), tensor)[1])
