"""Views, resizing and reading back, from the allocator and the copy that a plug-in supplies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.core.geometry import dense_strides
from opreg.core.torch_private import aten_overload, is_ordinary, keyset
from opreg.runtime import gate
from opreg.runtime.bare.rules.table import COMPOSITES, rule

# The CPU's kernels for these read and write metadata alone, so they serve any device.
METADATA_ONLY = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    "is_set_to",
)

for _overload in METADATA_ONLY:
    rule(_overload)(partial(aten_overload(_overload).redispatch, keyset("CPU")))


@rule("set_.source_Storage_storage_offset")
def set_storage(
    tensor: Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> Tensor:
    stride = stride or dense_strides(tuple(size))
    if _bytes_needed(tensor, offset, size, stride) > storage.nbytes():
        raise RuntimeError(f"set_: a storage of {storage.nbytes()} bytes is too small for {size}")
    set_ = aten_overload("set_.source_Storage_storage_offset")
    return set_.redispatch(keyset("CPU"), tensor, storage, offset, size, stride)


@rule("set_.source_Storage")
def set_whole_storage(tensor: Tensor, storage: Any) -> Tensor:
    return set_storage(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


@rule("set_", "set_.source_Tensor")
def set_tensor(tensor: Tensor, source: Tensor | None = None) -> Tensor:
    source = tensor.new_empty(0) if source is None else source
    offset = int(source.storage_offset())
    return set_storage(tensor, source.untyped_storage(), offset, source.shape, source.stride())


@rule("resize_")
def resize_(tensor: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    """A storage that is outgrown takes over larger memory, so older views still share it."""
    if tensor.shape == tuple(size) and memory_format is None:
        return tensor
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    if (needed := _bytes_needed(tensor, offset, size, stride)) > storage.nbytes():
        grown = tensor.new_empty(needed, dtype=torch.uint8)
        if storage.nbytes():
            grown[: storage.nbytes()] = set_whole_storage(grown.new_empty(0), storage)
        # An allocator in Python ties its memory's life to the storage that it came in.
        storage.donor = grown.untyped_storage()  # type: ignore[attr-defined]
        gate.module.take_memory(tensor, grown)
    return set_storage(tensor, storage, offset, size, stride)


def _bytes_needed(tensor: Tensor, offset: int, size: Sequence[int], stride: Sequence[int]) -> int:
    last = offset + sum((length - 1) * step for length, step in zip(size, stride))
    return (last + 1) * tensor.itemsize if all(size) else 0


@rule("_has_compatible_shallow_copy_type", table=COMPOSITES)
def can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """PyTorch says no between the CPU and a new device, and then `Module.to` unties weights."""
    usual = aten_overload("_has_compatible_shallow_copy_type").decompose
    return (is_ordinary(tensor) and is_ordinary(other)) or bool(usual(tensor, other))


@rule("_local_scalar_dense")
def item(tensor: Tensor) -> Any:
    return tensor.cpu().item()


@rule("_assert_async", "_assert_async.msg")
def assert_true(condition: Tensor, message: str = "the condition does not hold") -> None:
    if not condition.item():
        raise RuntimeError(message)


@rule("_efficientzerotensor")
def zeros(size: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)
