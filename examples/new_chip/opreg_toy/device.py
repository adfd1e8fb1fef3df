"""Adds `torch.toy`, with an allocator and a copy. The chip's memory is borrowed from the host.

A real chip does the same in a C++ extension, with its runtime's malloc and memcpy. PyTorch's way
to do it in Python, used here, is experimental and needs torch 2.10.
"""

from contextlib import nullcontext

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
torch.toy.device = lambda index: nullcontext()  # makes a card the current one; there is only one
torch.toy.synchronize = lambda device=None: None
torch.toy.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]  # checkpointing asks

CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def relabel(tensor, device):
    """The same memory, as a tensor of another device."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device(device), storage.nbytes()
    )
    alias.owner = storage
    if device == "cpu":
        blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    else:
        blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU, blank, alias, *layout)
    torch._C._set_conj(blank, tensor.is_conj())
    torch._C._set_neg(blank, tensor.is_neg())
    return blank


def empty(size, dtype=None, memory_format=None, **_):
    memory = torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu")
    return relabel(memory, "toy:0")


def empty_strided(size, stride, dtype=None, **_):
    return relabel(torch.empty_strided(size, stride, dtype=dtype, device="cpu"), "toy:0")


def copy(source, target, non_blocking=False):
    """To the chip, from it, or within it. The source may be a Python number."""
    is_on_chip = isinstance(source, torch.Tensor) and not source.is_cpu
    relabel(target, "cpu").copy_(relabel(source, "cpu") if is_on_chip else source)
    return target


def new_storage(kind, *args, **options):
    """`deepcopy` and `torch.load` ask PyTorch's allocator, which only C++ can give the chip."""
    if torch.device(options.get("device") or "cpu").type != "toy":
        return torch._C.StorageBase.__new__(kind, *args, **options)
    return empty(args or [0], torch.uint8).untyped_storage()


torch.UntypedStorage.__new__ = new_storage
library = torch.library.Library("aten", "IMPL")
library.impl("empty.memory_format", empty, "PrivateUse1")
library.impl("empty_strided", empty_strided, "PrivateUse1")
library.impl("_copy_from", copy, "PrivateUse1")
# PyTorch resolves a lazily conjugated or negated view by a copy, which must get it as it is.
for key in ("Conjugate", "Negative"):
    library.impl("_copy_from", torch.library.fallthrough_kernel, key)
