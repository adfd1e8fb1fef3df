"""The cross-entropy with its options, which `loss.py` and `linear_loss.py` share."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.blocks.references import need_floats, need_shape
from opreg.operators.loss.cross_entropy.ops import cross_entropy, cross_entropy_backward
from opreg.operators.loss.scores.ops import score_logits, score_logits_backward
from opreg.operators.loss.scores.reference import Scores
from opreg.runtime.custom_op import CustomOp, run_plainly

Call = Callable[..., Any]  # one of the next two


def on_kernels(op: CustomOp, *args: Any, out: Tensor | None = None) -> Any:
    return op(*args) if out is None else run_plainly(op, *args, out=out)


def by_reference(op: CustomOp, *args: Any, out: Tensor | None = None) -> Any:
    """In steps that PyTorch can differentiate, so nothing is overwritten."""
    return op.reference(*args)


def need_terms(
    op: str, rows: Tensor, classes: int, class_weight: Any, label_smoothing: Any, z_loss: Any
) -> None:
    for name, value in {"label_smoothing": label_smoothing, "z_loss": z_loss}.items():
        if isinstance(value, bool) or not isinstance(value, int | float | torch.SymFloat):
            raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be between 0 and 1, not {label_smoothing}")
    if not 0 <= z_loss < inf:
        raise ValueError(f"{op}: z_loss must be finite and not negative, not {z_loss}")
    if class_weight is not None:
        need_floats(op, input=rows, class_weight=class_weight)
        need_shape(op, "class_weight", class_weight, (classes,))
        if class_weight.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{op}: class_weight has no gradient, so it must not require one")


class Criterion(NamedTuple):
    target: Tensor
    class_weight: Tensor | None
    z_factor: Tensor | None  # of the square of a token's `logsumexp`
    ignore_index: int
    softcap: float | None
    label_smoothing: float

    def with_z_loss(self, z_loss: float, reduction: str, dtype: torch.dtype) -> Criterion:
        """Its mean is over the tokens, though the rest is divided by their classes' weights."""
        if not z_loss:
            return self
        factor = self.target.new_ones((), dtype=dtype) * z_loss
        if reduction == "mean" and self.class_weight is not None:
            factor = factor * self.divisor() / self.counted()
        return self._replace(z_factor=factor)

    def is_plain(self) -> bool:  # torch 2.10 cannot compile a property of a named tuple
        return self.class_weight is None and self.z_factor is None and not self.label_smoothing

    def counted(self) -> Tensor:
        return (self.target != self.ignore_index).sum()

    def divisor(self) -> Tensor:
        """Of the mean."""
        if self.class_weight is None:
            return self.counted()
        return torch.where(self.target != self.ignore_index, self._weights(), 0).sum()

    def reduced(self, losses: Tensor, reduction: str) -> Tensor:
        if reduction == "none":
            return losses
        return losses.sum() / self.divisor() if reduction == "mean" else losses.sum()

    def loss(self, call: Call, logits: Tensor, reduction: str) -> Tensor:
        if self.is_plain():
            options = self.ignore_index, reduction, self.softcap
            return call(cross_entropy, logits, self.target, *options)[0]
        scores = Scores(*call(score_logits, logits, self.target, *self._scoring)[0].unbind())
        return self.reduced(self._losses(scores, logits.shape[-1]), reduction)

    def with_gradient(self, call: Call, logits: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and the gradient of those times `scale`, in the logits' place."""
        rows, classes = (logits, self.target), logits.shape[-1]
        if self.is_plain():
            ignored, cap = self.ignore_index, self.softcap
            losses, statistics, _ = call(cross_entropy, *rows, ignored, "none", cap)
            grad = call(cross_entropy_backward, *rows, statistics, scale, ignored, cap, out=logits)
            return losses, grad
        stacked, statistics = call(score_logits, *rows, *self._scoring)
        scores, scale = Scores(*stacked.unbind()), scale.expand_as(self.target)
        zeros, z_factor = torch.zeros_like(scale), self.z_factor
        grads = Scores(
            logprob=scale * ((self.label_smoothing - 1) * self._weights()),
            entropy=zeros,
            log_partition=zeros
            if z_factor is None
            else 2 * z_factor * scale * scores.log_partition,
            surprise=scale * (self.label_smoothing / classes),
        )
        grad = call(
            score_logits_backward, *rows, statistics, torch.stack(grads), *self._scoring, out=logits
        )
        return self._losses(scores, classes), grad

    @property
    def _scoring(self) -> tuple[Any, ...]:
        return self.class_weight, self.ignore_index, self.softcap, 1.0

    def _weights(self) -> Any:
        """Of each token's class. The kernel reports a target that is out of bounds."""
        weights = self.class_weight
        return 1 if weights is None else weights[self.target.clamp(0, weights.shape[0] - 1)]

    def _losses(self, scores: Scores, classes: int) -> Tensor:
        losses = scores.logprob * ((self.label_smoothing - 1) * self._weights())
        if self.label_smoothing:
            losses = losses + scores.surprise * (self.label_smoothing / classes)
        if self.z_factor is not None:
            losses = losses + self.z_factor * scores.log_partition.square()
        return losses


class Options(NamedTuple):
    """The keywords of both losses, but for the class weights."""

    ignore_index: int
    reduction: str
    softcap: float | None
    label_smoothing: float
    z_loss: float

    def criterion(
        self, target: Tensor, class_weight: Tensor | None, dtype: torch.dtype
    ) -> Criterion:
        """For logits of that dtype."""
        dtype = torch.promote_types(dtype, torch.float32)
        weights = None if class_weight is None else class_weight.to(dtype).contiguous()
        smoothing = float(self.label_smoothing)
        plain = Criterion(target, weights, None, self.ignore_index, self.softcap, smoothing)
        return plain.with_z_loss(self.z_loss, self.reduction, dtype)
