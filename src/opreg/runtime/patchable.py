"""Refuse a user's op whose kernel could never run, and say what to patch instead."""

from __future__ import annotations

import torch

from opreg.core import torch_private
from opreg.core.op import Op
from opreg.core.torch_private import aten_overload, exists, has_native_kernel, schema_of
from opreg.runtime.detect import real_or_simulated
from opreg.runtime.registry import portable_ops


def need_reachable(op: Op, backend: str | None) -> None:
    if not op.overloads:
        raise ValueError(f"{op.name} names no overload to patch, so nothing would call it")
    chosen, is_absent = real_or_simulated(backend)
    key = "CPU" if is_absent else chosen.dispatch_key
    for overload in op.overloads:
        if not _takes_tensors(overload):
            others = [each for each in overloads_of(overload) if _takes_tensors(each)]
            advice = f"; patch {', '.join(others)}" if others else ""
            raise ValueError(
                f"aten::{overload} takes no tensor, so it has no device to plan for{advice}"
            )
        if has_native_kernel(overload, key):
            continue
        # Where the card is absent, so are its kernels. The script may still be right for it.
        is_shipped = any(overload in each.overloads for each in portable_ops().values())
        if is_absent and (is_shipped or (backend and not torch_private.decomposes(overload))):
            continue
        if torch_private.decomposes(overload):
            raise ValueError(_composite_error(overload))
        raise ValueError(
            f"PyTorch has no {key} kernel for aten::{overload}, so there is none to patch or to "
            "fall back on. If it is for a card that is not here, pass backend="
        )


def overloads_of(overload: str) -> list[str]:
    """All that share its name."""
    name = overload.partition(".")[0]
    variants = getattr(torch.ops.aten, name).overloads()
    return list(filter(exists, [f"{name}.{each}".removesuffix(".default") for each in variants]))


def _composite_error(overload: str) -> str:
    parts = ", ".join(_parts_of(overload))
    return (
        f"aten::{overload} is a composite op: PyTorch takes it apart before it reaches a kernel, "
        "and patching it earlier would lose gradients. Patch the ops that it calls"
        f"{f', such as {parts}' if parts else ''}; `torch.profiler` shows them"
    )


def _takes_tensors(overload: str) -> bool:
    return any("Tensor" in str(each.type) for each in schema_of(overload).arguments)


def _parts_of(overload: str) -> list[str]:
    """What it calls on small matrices, views aside. Nothing, if it needs other arguments."""
    matrix = torch.empty(2, 2, device="meta")
    examples = {"Tensor": matrix, "List[Tensor]": [matrix, matrix], "int": 0}
    try:
        needed = [each for each in schema_of(overload).arguments if not each.has_default_value()]
        args = [examples[str(each.type)] for each in needed]
        called = torch_private.ops_called_by(lambda: aten_overload(overload)(*args))
    except (KeyError, RuntimeError, TypeError, ValueError, IndexError):
        return []
    return list(
        dict.fromkeys(each.name().removeprefix("aten::") for each in called if not each.is_view)
    )
