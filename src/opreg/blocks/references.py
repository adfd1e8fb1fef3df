"""What the references of custom ops share: how they round, and how they check their arguments."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def widened(x: Tensor) -> Tensor:
    """`x` in the type that it is computed in: fp32, unless it is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A result as kernels leave it: row-major, whatever the inputs' strides."""
    return x.to(dtype).contiguous()


def rows_or_zeros(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, with zeros for an index outside the table."""
    if table.is_floating_point() and table.itemsize == 1 and not table.requires_grad:
        # Torch 2.7 cannot index fp8 on the CPU. Zero bits are a zero in it.
        return rows_or_zeros(table.view(torch.uint8), index).view(table.dtype)
    if table.shape[0] == 0:
        return table.sum(0, dtype=table.dtype).expand(*index.shape, -1).clone()
    live = (index >= 0) & (index < table.shape[0])
    rows = table[torch.where(live, index, 0)]
    return torch.where(live.unsqueeze(-1), rows, rows.new_zeros(())).contiguous()


def matmul_dtype(operand: Tensor) -> torch.dtype:
    """What a linear layer would cast it to. Autocast does not reach inside a registered op."""
    device, dtype = operand.device.type, operand.dtype
    casts = device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else dtype


def adjacent(rows: Tensor) -> Tensor:
    """Rows may lie apart, but kernels need each to be dense. An expanded gradient's are not."""
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def need_tensor(
    op: str, name: str, value: Any, dims: tuple[str, ...], dtypes: tuple[torch.dtype, ...] = ()
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")
    if value.dim() != len(dims):
        shape = f"[{', '.join(dims)}]"
        raise ValueError(f"{op}: {name} must have shape {shape}, not {list(value.shape)}")
    if dtypes and value.dtype not in dtypes:
        raise TypeError(f"{op}: {name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")


def need_one_device(op: str, **tensors: Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"{op}: the tensors must be on one device, but {places}")


def need_floats(op: str, **tensors: Any) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")
        if value.dtype not in FLOATS:
            raise TypeError(f"{op}: {name} must be of a floating dtype, not {value.dtype}")
        if value.dim() == 0:
            raise ValueError(f"{op}: {name} must have at least one dim")
    need_one_device(op, **tensors)


def need_numbers(op: str, **numbers: Any) -> None:
    for name, value in numbers.items():
        if not isinstance(value, Real):
            raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")


def need_shape(op: str, name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, not {list(value.shape)}")
