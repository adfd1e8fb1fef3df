"""Start each of a plan's launches while the one before it still runs.

This is NVIDIA's programmatic dependent launch. The later kernel is put on the chip early, and waits
there until the earlier one has finished, so results are those of launches in a row. A plan's first
launch never starts early and its last lets none do so: other people's kernels see no difference.
"""

from __future__ import annotations

from collections.abc import Sequence

from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Launch


def chained(target: Target, launches: Sequence[Launch]) -> tuple[Launch, ...]:
    """All the launches of a plan, which `compile_launch` will wrap in `link_kernel`."""
    last = len(launches) - 1
    if last < 1 or not target.device.looks_ahead:
        return tuple(launches)
    return tuple(
        each._replace(constants=each.constants | {"launch_pdl": n > 0, "signals": n < last})
        for n, each in enumerate(launches)
    )


@jit
def link_kernel(arguments: tl.tuple, KERNEL: tl.constexpr, SIGNALS: tl.constexpr) -> None:
    if SIGNALS:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)
    tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)
    KERNEL(*arguments)
