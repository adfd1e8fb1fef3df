"""Sizes as plain arguments, so that a new one compiles nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg.core.language import jit, tl


def for_any_size(kernel: Callable[..., None]) -> Any:
    """`jit`, with no further variant for any value of a parameter that is declared an `int`."""
    sizes = [name for name, kind in kernel.__annotations__.items() if kind == "int"]
    return jit(kernel, do_not_specialize=sizes)


@jit
def whole_runs(count: int, RUN: tl.constexpr) -> tl.tensor:
    """`count` itself, in a form that shows the compiler that it is a multiple of the run."""
    if RUN > 1:
        return count // RUN * RUN
    else:
        return count
