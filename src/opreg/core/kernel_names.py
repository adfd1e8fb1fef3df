"""The names that kernels have in a profiler, such as `opreg_silu_pointwise_flat`.

A name follows from the variant alone, so it never adds a compile. Ops that share a variant, as
`add` and `sub` do, share its name.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from opreg.core.plan import Launch

Namer = Callable[[dict[str, Any]], str]

_NAMES: dict[Callable[..., Any], str | Namer] = {}


def shown_as(name: str | Namer) -> Callable[[Any], Any]:
    """Name a jit function otherwise than Python does, or after a launch's constants."""

    def rename(function: Any) -> Any:
        _NAMES[function.fn] = name
        return function

    return rename


def kernel_name(launch: Launch) -> str:
    """The jit functions among its constexprs say what it computes, and the kernel says how."""
    functions = [value for value in launch.constants.values() if hasattr(value, "fn")]
    parts = [_name_of(each.fn, launch.constants) for each in (*functions, launch.kernel)]
    return re.sub(r"[^A-Za-z0-9]+", "_", "_".join(["opreg", *parts])).rstrip("_")


def _name_of(function: Callable[..., Any], constants: dict[str, Any]) -> str:
    name = _NAMES.get(function, function.__name__.removesuffix("_kernel"))
    return name if isinstance(name, str) else name(constants)
