"""Start each of a plan's launches while the one before it still runs.

This is NVIDIA's programmatic dependent launch. The later kernel is put on the chip early, and waits
there until the earlier one has finished, so results are those of launches in a row. In a `chained`
plan the first launch never starts early and the last lets none do so. A kernel that links one call
to the next uses `wait` and then `signal_if` itself, so that all earlier kernels have ended by the
time that anyone else's may start.
"""

from __future__ import annotations

from collections.abc import Sequence

from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Launch


def chained(target: Target, launches: Sequence[Launch]) -> tuple[Launch, ...]:
    """All the launches of a plan, which `compile_launch` will wrap in `link_kernel`."""
    if len(launches) < 2 or not target.device.looks_ahead:
        return tuple(launches)
    # A kernel that started beside a large user of shared memory would be left with little L1 cache.
    signals = [not each.constants.get("shared_bytes") for each in launches[:-1]] + [False]
    return tuple(
        each._replace(constants=each.constants | {"launch_pdl": n > 0, "signals": signals[n]})
        for n, each in enumerate(launches)
    )


@jit
def wait() -> None:
    """Until the kernel before has ended. Ahead of this, read and write nothing."""
    tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)


@jit
def signal() -> None:
    """The next kernel may start once every program has signalled or ended."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)


@jit
def signal_if(condition: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.launch_dependents; }",
        "=r,r", [condition.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip


@jit
def link_kernel(arguments: tl.tuple, KERNEL: tl.constexpr, SIGNALS: tl.constexpr) -> None:
    if SIGNALS:
        signal()
    wait()
    KERNEL(*arguments)
