"""How a kernel makes an error of an index that is out of range.

Such a kernel is marked `asserting`, takes `faults` last, and hands that to `require`. It masks the
access as well. Where a chip has device-side assertions, `faults` is the constant `None`, and no
argument at all. Elsewhere it points to a flag, which the launcher reads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg.core.language import jit, tl
from opreg.core.plan import Launch

_ASSERTING: dict[Callable[..., Any], Callable[[dict[str, Any]], bool]] = {}


class IndexFault(IndexError, RuntimeError):
    """An index was out of range. PyTorch raises one class or the other, by op and device."""


def asserting(kernel: Any) -> Any:
    return asserting_if(lambda _: True)(kernel)


def asserting_if(applies: Callable[[dict[str, Any]], bool]) -> Callable[[Any], Any]:
    """For a kernel that has indices to check under some of its constants only."""

    def mark(kernel: Any) -> Any:
        _ASSERTING[kernel.fn] = applies
        return kernel

    return mark


def can_fault(launch: Launch) -> bool:
    return launch.kernel.fn in _ASSERTING and _ASSERTING[launch.kernel.fn](launch.constants)


@jit
def require(valid: tl.tensor, faults: tl.tensor, MESSAGE: tl.constexpr) -> None:
    if faults is None:
        tl.device_assert(valid, MESSAGE)
    else:
        least = valid.to(tl.float32)  # which every chip reduces as a vector
        for _ in tl.static_range(len(valid.shape)):
            least = tl.min(least, 0)
        if least == 0:
            tl.store(faults, 1)
