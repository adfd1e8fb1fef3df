"""Find, copy and compare the tensors among a call's arguments or results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# FSDP and quantizers put subclasses of these in their place, which kernels cannot read.
PLAIN = (Tensor, torch.nn.Parameter)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple) and tensors_in(value):
        mapped = [map_tensors(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value) if isinstance(value, Tensor) else value


def twin(tensor: Tensor, device: torch.device | str | None = None) -> Tensor:
    """A copy that keeps gaps, offsets and zero strides, as `clone` and `to` do not."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = tensor.detach().as_strided((count,), (1,), 0).to(device or tensor.device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def with_copies(args: Sequence[Any]) -> Sequence[Any]:
    """For a call in place. Where its first argument is no tensor, it may write to any other."""
    first, *rest = args
    return (twin(first), *rest) if isinstance(first, Tensor) else map_tensors(twin, tuple(args))


def comparable(tensor: Tensor) -> Tensor:
    """PyTorch has no arithmetic on fp8."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def same(ours: Tensor, native: Tensor) -> Tensor:
    """For each element. A cast may give a NaN any payload, but a zero keeps its sign."""
    ours, native = comparable(ours), comparable(native)
    if not ours.is_floating_point():
        return (ours == native) | ((ours != ours) & (native != native))
    return (ours == native) & (ours.signbit() == native.signbit()) | (ours.isnan() & native.isnan())
