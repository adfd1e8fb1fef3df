"""The next token, as transformers' `generate` chooses it."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import need_numbers
from opreg.operators.sample import ops


def sample(
    logits: Tensor,
    *,
    do_sample: bool = True,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    input_ids: Tensor | None = None,
    banned: Tensor | None = None,
    min_tokens_to_keep: int = 1,
    generator: torch.Generator | None = None,
    return_scores: bool = False,
) -> Any:
    """A token for each row of `logits[batch, vocabulary]`, as int64. Nothing is read on the host.

    The settings are those of transformers, and apply in its order, in fp32. The random numbers are
    those of `torch.multinomial(scores.softmax(-1), 1)`.

    Args:
        do_sample: false for the first of the highest scores. Only the penalty and ban then apply.
        input_ids: `[batch, tokens]`, which get the `repetition_penalty`.
        banned: ids that no row may choose.
        min_tokens_to_keep: whatever `top_k`, `top_p` and `min_p` say.
        return_scores: gives the tokens and the scores that they were chosen by.
    """
    penalty, noise = _number("repetition_penalty", repetition_penalty, 1.0), None
    if penalty != 1 and input_ids is None:
        raise ValueError("sample: repetition_penalty needs input_ids")
    settings = (
        _number("temperature", temperature if do_sample else None, 1.0),
        _count("top_k", 0 if top_k is None else top_k),
        _number("top_p", top_p, 1.0),
        _number("min_p", min_p, 0.0),
        _count("min_tokens_to_keep", min_tokens_to_keep),
    )
    if do_sample and isinstance(logits, Tensor):
        noise = logits.new_empty(logits.shape, dtype=torch.float32)
        noise.exponential_(generator=generator)
    if isinstance(logits, Tensor) and logits.requires_grad:
        logits = logits.detach()
    seen = None if penalty == 1 else input_ids
    results = ops.sample(logits, noise, seen, banned, penalty, *settings, bool(return_scores))
    return results if return_scores else results[0]


def _number(name: str, value: Any, off: float) -> float:
    if value is None:
        return off
    need_numbers("sample", **{name: value})
    return float(value)


def _count(name: str, value: Any) -> Any:
    if not isinstance(value, Integral | torch.SymInt):
        raise TypeError(f"sample: {name} must be an integer, not {type(value).__name__}")
    return value if type(value) in (int, torch.SymInt) else int(value)
