"""The scores of logits, and their gradient, in plain PyTorch."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from opreg.blocks.references import need_floats, need_shape, rounded
from opreg.operators.loss.cross_entropy.reference import capped, check
from opreg.runtime.custom_op import StaticInt

OP = "score_logits"


class Scores(NamedTuple):
    logprob: Tensor  # of the target
    entropy: Tensor
    log_partition: Tensor  # the logits' `logsumexp`
    surprise: Tensor  # the sum over all classes of their weight times minus their log-probability


class Statistics(NamedTuple):
    peak: Tensor  # the greatest logit
    log_total: Tensor  # of the exponentials below it
    entropy: Tensor  # once more, so that the scores may be overwritten
    mass: Tensor  # the sum of the classes' weights
    is_best: Tensor  # 1 if the target is the logits' `argmax`


SCORES, STATISTICS = len(Scores._fields), len(Statistics._fields)


def need_temperature(op: str, temperature: Any) -> None:
    if isinstance(temperature, bool) or not isinstance(temperature, int | float | torch.SymFloat):
        raise TypeError(f"{op}: temperature must be a number, not {type(temperature).__name__}")
    if not 0 < temperature < inf:
        raise ValueError(f"{op}: temperature must be positive and finite, not {temperature}")


def fake(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: StaticInt,
    softcap: float | None,
    temperature: float,
) -> tuple[Tensor, ...]:
    check(logits, target, ignore_index, "none", softcap)
    need_temperature(OP, temperature)
    if class_weight is not None:
        need_floats(OP, logits=logits, class_weight=class_weight)
        need_shape(OP, "class_weight", class_weight, logits.shape[-1:])
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return tuple(logits.new_empty((n, *target.shape), dtype=dtype) for n in (SCORES, STATISTICS))


def forward(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: StaticInt,
    softcap: float | None,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """The scores and the statistics of `softcap * tanh(logits / softcap) / temperature`."""
    fake(logits, target, class_weight, ignore_index, softcap, temperature)
    is_ignored = target == ignore_index
    values = torch.where(is_ignored[..., None], 0, capped(logits, softcap) / temperature)
    peak = values.amax(-1).clamp(min=torch.finfo(torch.float32).min)
    below = values - peak[..., None]
    log_total = below.exp().sum(-1).log()
    logprobs = below - log_total[..., None]
    rows, labels = logprobs.reshape(-1, logits.shape[-1]), target.flatten().long()
    logprob = -nll_loss(rows, labels, ignore_index=ignore_index, reduction="none")
    entropy = -(logprobs.exp() * _finite(logprobs)).sum(-1)
    weights = values.new_ones(values.shape[-1]) if class_weight is None else class_weight
    surprise = -(logprobs * weights).sum(-1)
    mass, is_best = weights.sum().expand_as(peak), values.argmax(-1) == target
    scores = Scores(logprob.view(target.shape), entropy, peak + log_total, surprise)
    statistics = Statistics(peak, log_total, entropy, mass, is_best.to(peak.dtype))
    first, second = (torch.stack(each).masked_fill(is_ignored, 0) for each in (scores, statistics))
    return rounded(first, peak.dtype), rounded(second, peak.dtype)


def _finite(logprobs: Tensor) -> Tensor:
    """A class that cannot occur adds nothing to the entropy."""
    return logprobs.masked_fill(logprobs.exp() == 0, 0)


def fake_backward(
    logits: Tensor, target: Tensor, statistics: Tensor, grads: Tensor, *options: Any
) -> Tensor:
    like_scores, like_statistics = fake(logits, target, *options)
    need_shape(f"{OP}_backward", "statistics", statistics, like_statistics.shape)
    need_shape(f"{OP}_backward", "grads", grads, like_scores.shape)
    return logits.new_empty(logits.shape)


def backward(
    logits: Tensor,
    target: Tensor,
    statistics: Tensor,
    grads: Tensor,
    class_weight: Tensor | None,
    ignore_index: StaticInt,
    softcap: float | None,
    temperature: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of the logits, from `grads`, which is that of the scores."""
    options = class_weight, ignore_index, softcap, temperature
    fake_backward(logits, target, statistics, grads, *options)
    row, of = Statistics(*statistics[..., None]), Scores(*grads[..., None])
    values, is_ignored = capped(logits, softcap), (target == ignore_index)[..., None]
    logprobs = torch.where(is_ignored, 0, values / temperature - row.peak - row.log_total)
    probability = logprobs.exp()
    is_target = torch.arange(logits.shape[-1], device=logits.device) == target[..., None]
    grad = (
        of.logprob * torch.where(is_target, 1 - probability, -probability)
        - of.entropy * probability * (_finite(logprobs) + row.entropy)
        + of.log_partition * probability
        + of.surprise * (row.mass * probability - (1 if class_weight is None else class_weight))
    ) / temperature
    if softcap is not None:
        grad = grad * (1 - (values / softcap).square())
    grad = torch.where(is_ignored, 0, grad)
    return rounded(grad, logits.dtype) if out is None else out.copy_(grad)
