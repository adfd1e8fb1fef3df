"""Choose each token: by `fused.sample`, after any processors that it does not cover."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from opreg import fused
from opreg.core.graphs import CAPTURE_LOCK

# In the order in which `fused.sample` applies them. The last four only serve sampling.
_PENALTY, _BANS, _WARPERS = (
    stock.RepetitionPenaltyLogitsProcessor,
    (stock.MinLengthLogitsProcessor, stock.MinNewTokensLengthLogitsProcessor),
    {
        stock.TemperatureLogitsWarper: "temperature",
        stock.TopKLogitsWarper: "top_k",
        stock.TopPLogitsWarper: "top_p",
        stock.MinPLogitsWarper: "min_p",
    },
)
_LEAST = "min_tokens_to_keep"
_DRAW_BY_EXPONENTIALS = ("cuda", "cpu")  # the devices whose `multinomial` is known to


class Chooser:
    def __init__(self, processors: Any, config: Any) -> None:
        self._samples = bool(config.do_sample)
        rest = [*processors]
        # For each setting, a processor and its attribute, which a program may change in mid-call.
        self._sources: dict[str, tuple[Any, str]] = {}
        self._ban: Tensor | None = None
        self._ban_ends = 0  # the length at which it is lifted
        self._banned_ids: frozenset[int] = frozenset()
        for kind in reversed((_PENALTY, *_BANS, *(_WARPERS if self._samples else ()))):
            if rest and type(rest[-1]) is kind and self._cover(rest[-1]):
                rest.pop()
        self._first = stock.LogitsProcessorList(rest)
        self._covered = stock.LogitsProcessorList(processors[len(rest) :])

    def banned(self, input_ids: Tensor) -> frozenset[int]:
        """Ids that cannot come next."""
        return self._banned_ids if input_ids.shape[1] < self._ban_ends else frozenset()

    def choose(self, input_ids: Tensor, logits: Tensor, with_scores: bool) -> tuple[Any, Any, Any]:
        """The tokens, their scores if those are wanted, and any copy of the logits in fp32.

        A processor may change that copy, which then shows in the logits that `generate` returns.
        """
        copy, is_plain = None, not self._samples or logits.device.type in _DRAW_BY_EXPONENTIALS
        if self._first or not is_plain:
            logits = self._first(input_ids, copy := logits.to(torch.float32, copy=True))
            if not is_plain or (logits.dtype, logits.shape) != (copy.dtype, copy.shape):
                scores = self._covered(input_ids, logits)
                return self._as_stock_chooses(scores), scores, copy
        ban = (
            self._ban.to(logits.device)
            if self._ban is not None and self.banned(input_ids)
            else None
        )
        settings = {name: getattr(*source) for name, source in self._sources.items()}
        settings |= {"do_sample": self._samples, "return_scores": with_scores}
        with CAPTURE_LOCK:
            chosen = fused.sample(logits, input_ids=input_ids, banned=ban, **settings)
        tokens, scores = chosen if with_scores else (chosen, None)
        return tokens, scores, copy

    def _as_stock_chooses(self, scores: Tensor) -> Tensor:
        if not self._samples:
            return scores.argmax(-1)
        with CAPTURE_LOCK:
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    def _cover(self, processor: Any) -> bool:
        """Take its settings, if `fused.sample` can do what it does."""
        if type(processor) is _PENALTY:
            if processor.prompt_ignore_length is not None:
                return False
            self._sources["repetition_penalty"] = processor, "penalty"
            return True
        if type(processor) in _BANS:
            return self._cover_ban(processor)
        if hasattr(processor, "filter_value"):
            least = self._sources.get(_LEAST, (processor, _LEAST))
            if processor.filter_value != -inf or processor.min_tokens_to_keep != getattr(*least):
                return False
            self._sources[_LEAST] = least
        name = _WARPERS[type(processor)]
        self._sources[name] = processor, name
        return True

    def _cover_ban(self, processor: Any) -> bool:
        ids = processor.eos_token_id.flatten()
        banned = frozenset(ids.tolist())
        if ids.dtype is not torch.int64 or (self._ban is not None and banned != self._banned_ids):
            return False
        ends = getattr(processor, "min_length", None)
        if ends is None:
            ends = processor.prompt_length_to_skip + processor.min_new_tokens
        self._ban, self._banned_ids, self._ban_ends = ids, banned, max(ends, self._ban_ends)
        return True
