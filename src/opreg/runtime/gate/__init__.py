"""The C++ kernel that stands in front of every patched overload. Read `gate.h` first."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from subprocess import SubprocessError
from typing import Any

import torch

from opreg.runtime.gate import build

module: Any = None  # once it is loaded

# Says whether this thread's calls are opreg's own, and so go native. Returns the previous value.
exchange_inside: Callable[[bool], bool] = bool


@cache
def why_missing() -> str | None:
    """Load the gate, building it if need be. `None` if that worked."""
    global module, exchange_inside
    try:
        module = build.load()
    except (RuntimeError, ImportError, OSError, SubprocessError) as error:
        return str(error)
    exchange_inside = module.exchange_inside
    return None


def as_number(number: float) -> torch.Tensor:
    """The tensor that PyTorch makes of the 2.5 in `x * 2.5`, which type promotion treats apart."""
    dtype = torch.float64 if isinstance(number, float) else None
    tensor = torch.tensor(number, dtype=dtype, device="cpu")
    module.mark_as_number(tensor)
    return tensor
