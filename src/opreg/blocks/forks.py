"""The one place that knows how vendors' forks of Triton differ from upstream."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from opreg.core.geometry import next_power_of_two
from opreg.core.language import jit, tl

if "care_padding" in inspect.signature(tl.load).parameters:

    @jit
    def load_unpadded(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
        """A load whose masked lanes may hold anything, which saves filling them."""
        return tl.load(pointer, mask, care_padding=False)

else:

    @jit
    def load_unpadded(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
        return tl.load(pointer, mask)


# Takes `flatten=`. A kernel's plain `range` ignores keywords. Name it through this module.
flat_range: Any = tl.range if "flatten" in inspect.signature(tl.range).parameters else range


def with_descriptors(function: Callable[..., Any]) -> Any:
    """`jit`, for a function that makes a descriptor. A fork without them could not even hash it."""
    return jit(function) if hasattr(tl, "make_tensor_descriptor") else None


@cache
def lanes_for(block: int) -> int:
    """The length of a `tl.arange` that covers `block`. The kernel masks any lanes past it."""
    try:
        tl.block_type(tl.int32, [block])
    except ValueError:  # upstream takes only powers of two
        return next_power_of_two(block)
    return block
