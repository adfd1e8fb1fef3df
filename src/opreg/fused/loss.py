"""Cross-entropy on logits as they are. The backward keeps them, and two numbers for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opreg.blocks.references import (
    adjacent,
)
from opreg.operators.loss.cross_entropy import ops, reference
from opreg.runtime.direct.shards import on_shards
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` in fp32, of `logits[..., classes]` and the class numbers `target[...]`.

    With `softcap`, the logits first become `softcap * tanh(logits / softcap)`.
    """
    reference.check(logits, target, ignore_index, reduction, softcap)
    if has_subclass((logits, target)) and has_dtensor((logits, target)):
        loss = partial(cross_entropy, softcap=softcap)
        return loss_on_shards(loss, "*_ *", (logits, target), 1, ignore_index, reduction)
    return ops.cross_entropy(adjacent(logits), target, ignore_index, reduction, softcap)[0]


def loss_on_shards(
    loss: Callable[..., Tensor],
    words: str,
    args: Sequence[Any],
    target_at: int,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    """Each rank takes its own tokens. A mean is over the targets of all ranks."""
    is_each = reduction == "none"

    def local(*parts: Any) -> tuple[Tensor, ...]:
        total = loss(*parts, ignore_index=ignore_index, reduction="none" if is_each else "sum")
        return (total, (parts[target_at] != ignore_index).sum())[: 1 + (reduction == "mean")]

    def fake(*wholes: Any) -> tuple[Tensor, ...]:
        target = wholes[target_at]
        return target if is_each else target.new_empty(()), target.new_empty(())

    found = on_shards("cross_entropy", local, fake, f"{words} -> {'*' if is_each else '.'}", args)
    return found[0] / found[1] if reduction == "mean" else found[0]
