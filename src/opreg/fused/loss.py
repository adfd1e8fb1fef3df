"""Cross-entropy on logits as they are. The backward keeps them, and a few numbers for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import adjacent
from opreg.fused.criterion import Options, need_terms, on_kernels
from opreg.operators.loss.cross_entropy import reference
from opreg.runtime.direct.shards import on_shards
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` in fp32, of `logits[..., classes]` and the class numbers `target[...]`.

    With `softcap`, the logits first become `softcap * tanh(logits / softcap)`. `class_weight` is
    PyTorch's `weight`. Each token that counts also adds `z_loss * logsumexp(logits) ** 2`.
    """
    reference.check(logits, target, ignore_index, reduction, softcap)
    need_terms("cross_entropy", logits, logits.shape[-1], class_weight, label_smoothing, z_loss)
    options = Options(ignore_index, reduction, softcap, label_smoothing, z_loss)
    tensors = logits, target, class_weight
    if has_subclass(tensors) and has_dtensor(tensors):
        return loss_on_shards(cross_entropy, "*_ * _", tensors, 1, options)
    criterion = options.criterion(target, class_weight, logits.dtype)
    return criterion.loss(on_kernels, adjacent(logits), reduction)


def loss_on_shards(
    loss: Callable[..., Tensor], words: str, args: Sequence[Any], target_at: int, options: Options
) -> Tensor:
    """Each rank takes its own tokens. A mean is over the targets of all ranks.

    The last of `args` is the class weights.
    """
    is_each, is_mean = options.reduction == "none", options.reduction == "mean"
    # The two terms then have different divisors.
    is_apart = is_mean and args[-1] is not None and options.z_loss > 0
    own = options._replace(reduction="none" if is_each else "sum")._asdict()

    def local(*parts: Any) -> tuple[Tensor, ...]:
        *inputs, weights = parts
        total = loss(*inputs, class_weight=weights, **own | ({"z_loss": 0.0} if is_apart else {}))
        if not is_mean:
            return (total,)
        criterion = options.criterion(parts[target_at], weights, total.dtype)
        if not is_apart:
            return total, criterion.divisor()
        z_total = loss(*inputs, class_weight=torch.zeros_like(weights), **own)
        return total, criterion.divisor(), z_total, criterion.counted()

    def fake(*wholes: Any) -> tuple[Tensor, ...]:
        target = wholes[target_at]
        return target if is_each else target.new_empty(()), *[target.new_empty(())] * 3

    found = on_shards("cross_entropy", local, fake, f"{words} -> {'*' if is_each else '.'}", args)
    if not is_mean:
        return found[0]
    return found[0] / found[1] + found[2] / found[3] if is_apart else found[0] / found[1]
