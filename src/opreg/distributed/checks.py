"""Checks of arguments. They run inside a `Call`, which adds the call's name and the rank."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opreg.distributed.channel import Channel

UP_TO_FP32 = (torch.float16, torch.bfloat16, torch.float32)
INDEX_LIMIT = 2**31  # rows and slots are numbered in int32


def check_tensor(
    name: str, tensor: object, axes: Sequence[str], dtypes: Sequence[torch.dtype] | None
) -> None:
    """`dtypes` is None for any floating-point dtype."""
    if not isinstance(tensor, Tensor):
        found = "" if tensor is None else f", not {type(tensor).__name__}"
        raise TypeError(f"{name} must be a dense tensor{found}")
    if not is_dense(tensor):
        raise TypeError(f"{name} must be a dense tensor that holds data")
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], not {list(tensor.shape)}")
    if not (tensor.is_floating_point() if dtypes is None else tensor.dtype in dtypes):
        wanted = "a floating-point one" if dtypes is None else " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}, and must have {wanted}")


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, not {tensor.device}")


def check_sendable(name: str, tensor: Tensor, channel: Channel) -> None:
    if not channel.alone and tensor.device.type not in channel.device_types:
        served = " and ".join(channel.device_types)
        raise ValueError(f"{name} is on device {tensor.device}, but the group serves {served}")


def check_count(name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{name} must be an int, not {type(count).__name__}")
    if not 0 < count < INDEX_LIMIT:
        raise ValueError(f"{name} must be positive and below 2**31, not {count}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
