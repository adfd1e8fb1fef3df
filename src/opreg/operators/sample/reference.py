"""`sample` in plain PyTorch, and the checks on its arguments. It sorts the vocabulary."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.blocks.references import FLOATS, INDICES, need_one_device, need_shape, need_tensor

_OP = "sample"
NO_DISTRIBUTION = "sample: a row of scores has a NaN or +inf, or nothing but -inf"


class Settings(NamedTuple):
    """The defaults change nothing."""

    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_keep: int = 1

    def fault(self) -> str | None:
        """Under the names that `fused.sample` gives them."""
        rules = (
            ("repetition_penalty", 0 < self.penalty < inf, "positive and finite"),
            ("temperature", 0 < self.temperature < inf, "positive and finite"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("min_tokens_to_keep", self.min_keep >= 1, "1 or more"),
        )
        for (name, holds, due), value in zip(rules, self):
            if not holds:
                return f"{name} must be {due}, not {value}"
        return None


def fake(
    logits: Tensor, noise: Tensor | None, seen: Tensor | None, banned: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    *settings, with_scores = rest
    need_tensor(_OP, "logits", logits, ("batch", "vocabulary"), FLOATS)
    if logits.shape[1] == 0:
        raise ValueError(f"{_OP}: the vocabulary is empty")
    if noise is not None:
        need_tensor(_OP, "noise", noise, ("batch", "vocabulary"), (torch.float32,))
        need_shape(_OP, "noise", noise, logits.shape)
    if seen is not None:
        need_tensor(_OP, "input_ids", seen, ("batch", "tokens"), INDICES)
        need_shape(_OP, "input_ids", seen, (logits.shape[0], seen.shape[1]))
    if banned is not None:
        need_tensor(_OP, "banned", banned, ("tokens",), INDICES)
    need_one_device(_OP, logits=logits, noise=noise, input_ids=seen, banned=banned)
    if fault := Settings(*settings).fault():
        raise ValueError(f"{_OP}: {fault}")
    scores = logits.new_empty(logits.shape, dtype=torch.float32) if with_scores else None
    return logits.new_empty(logits.shape[0], dtype=torch.int64), scores


def _is_among(ids: Tensor, vocabulary: int) -> Tensor:
    """Ids outside the vocabulary mark nothing."""
    places = ids.long().where((ids >= 0) & (ids < vocabulary), vocabulary)
    marks = ids.new_zeros(*ids.shape[:-1], vocabulary + 1, dtype=torch.bool)
    return marks.scatter(-1, places, True)[..., :vocabulary]


def _filtered(scores: Tensor, settings: Settings) -> Tensor:
    if settings.top_k:
        count = min(max(settings.top_k, settings.min_keep), scores.shape[1])
        scores = scores.where(scores >= scores.topk(count).values[:, -1:], -inf)
    if settings.top_p < 1 or settings.min_p > 0:
        rising, tokens = scores.sort(stable=True)
        shares = rising.softmax(1)
        drops = shares < settings.min_p * shares[:, -1:]
        if settings.top_p < 1:
            drops |= shares.cumsum(1) <= 1 - settings.top_p
        drops[:, -settings.min_keep :] = False
        scores = scores.masked_fill(drops.scatter(1, tokens, drops), -inf)
    return scores


# fmt: off
def sample(
    logits: Tensor, noise: Tensor | None, seen: Tensor | None, banned: Tensor | None,
    penalty: float, temperature: float, top_k: int, top_p: float, min_p: float, min_keep: int,
    with_scores: bool,
) -> tuple[Tensor, Tensor | None]:
    # fmt: on
    settings = Settings(penalty, temperature, top_k, top_p, min_p, min_keep)
    fake(logits, noise, seen, banned, *settings, False)
    scores = logits.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if seen is not None:
        penalised = torch.where(scores < 0, scores * penalty, scores / penalty)
        scores = penalised.where(_is_among(seen, scores.shape[1]), scores)
    if banned is not None:
        scores = scores.masked_fill(_is_among(banned, scores.shape[1]), -inf)
    if noise is None:
        return scores.argmax(1), scores if with_scores else None
    scores = scores / temperature
    if not scores.is_meta and not scores.amax(1).isfinite().all():
        raise RuntimeError(NO_DISTRIBUTION)
    scores = _filtered(scores, settings)
    return (scores.softmax(1) / noise).argmax(1), scores if with_scores else None
