"""Decompositions of our own, for the ops where PyTorch has none that ends in opreg's kernels.

A rule takes its overload's arguments, repeats their defaults, and calls other ops. It may raise
`Decline` with the cause. It runs beneath autograd, and only where no kernel has taken the call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg.core.torch_private import pytorchs_decomposition
from opreg.runtime.bare.rules.table import COMPOSITES as COMPOSITES
from opreg.runtime.bare.rules.table import RULES as RULES
from opreg.runtime.registry import modules_in

list(modules_in(__name__))


def decomposition_of(overload: str) -> Callable[..., Any] | None:
    return RULES.get(overload) or pytorchs_decomposition(overload)
