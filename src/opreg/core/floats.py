"""Python's numbers in the narrow floats of kernels. A trace follows these functions."""

from __future__ import annotations

import struct
from ctypes import c_float
from typing import Any

import torch

from opreg.core.symbols import Code, step

_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def float_bits(value: float, dtype: torch.dtype = torch.float32) -> int:
    """`value` rounded to `dtype`, as the signed integer with the same bits.

    As in PyTorch, the 16-bit floats are reached through fp32.
    """
    if isinstance(value, int):
        value = step(Code.TO_FLOAT, lambda number, _: float(number), value, 0)
    if dtype == torch.float64:
        return step(Code.XOR, lambda number, _: _recast(number, "d", "q"), value, 0)
    return step(Code.NARROW, _narrow, value, _FORMATS[dtype])


def rounded(value: float, dtype: torch.dtype) -> float:
    """The nearest value of `dtype`."""
    if dtype == torch.float64:
        return value
    return step(Code.WIDEN, _widen, float_bits(value, dtype), _FORMATS[dtype])


def _narrow(value: float, format: int) -> int:
    single = c_float(value).value
    bits = _recast(single, "f", "i")
    if format == _FORMATS[torch.float16]:
        return _recast(single * float("inf") if abs(single) >= 65520 else single, "e", "h")
    if format == _FORMATS[torch.bfloat16]:
        return (bits if single != single else bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return bits


def _widen(bits: int, format: int) -> float:
    if format == _FORMATS[torch.float16]:
        return _recast(bits, "h", "e")
    return _recast(bits << 16 if format == _FORMATS[torch.bfloat16] else bits, "i", "f")


def _recast(value: float, source: str, to: str) -> Any:
    return struct.unpack(to, struct.pack(source, value))[0]
