"""Append each token, and find out when every row has ended without making the device wait."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from operator import or_
from typing import Any

import torch
from torch import Tensor
from transformers.generation.stopping_criteria import (
    EosTokenCriteria,
    MaxLengthCriteria,
    StoppingCriteriaList,
)

from opreg.core.device import Device


class Ending:
    """The host follows the length and the end tokens. Other criteria run as they are."""

    def __init__(
        self, criteria: Any, config: Any, streamer: Any, device: Device, input_ids: Tensor
    ) -> None:
        self._streamer, self._device = streamer, device
        self._limits = [each for each in criteria if type(each) is MaxLengthCriteria]
        self._has_warned = False
        ends = [each.eos_token_id for each in criteria if type(each) is EosTokenCriteria]
        self._ends = {token for each in ends for token in each.flatten().tolist()}
        self._others = StoppingCriteriaList(
            each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)
        )
        self._ended = [False] * len(input_ids)
        # A row that has ended is padded while the others go on.
        pads = len(input_ids) > 1 and any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad: Any = config._pad_token_tensor.to(input_ids.device) if pads else None
        self._stopped: Tensor | None = None  # for each row, once one has

    @property
    def longest(self) -> float:
        return min((each.max_length for each in self._limits), default=inf)

    def append(
        self, input_ids: Tensor, tokens: Tensor, scores: Any, banned: frozenset[int]
    ) -> tuple[Tensor, Callable[[], bool]]:
        """The longer ids, and a function that waits for the tokens and says if they end it."""
        if len(tokens) != len(input_ids):  # a processor has merged the rows' scores
            tokens = tokens.expand(len(input_ids))
        if self._stopped is not None:
            tokens = torch.where(self._stopped, self._pad, tokens)
        input_ids = torch.cat((input_ids, tokens[:, None]), -1)
        may_end = not self._ends <= banned
        flags = self._others(input_ids, scores) if self._others else None
        self._warn_of_length(input_ids)
        get_tokens = self._device.fetch(tokens) if may_end or self._streamer is not None else None
        get_flags = None if flags is None else self._device.fetch(flags)

        def is_over() -> bool:
            if get_tokens is not None:
                chosen = get_tokens()
                self._stop([token in self._ends for token in chosen.tolist()])
                if self._streamer is not None:
                    self._streamer.put(chosen)
            if get_flags is not None:
                self._stop(get_flags().tolist())
            return all(self._ended) or input_ids.shape[1] >= self.longest

        return input_ids, is_over

    def close(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def _stop(self, flags: list[bool]) -> None:
        ended = [*map(or_, self._ended, flags)]
        if ended != self._ended and self._pad is not None:
            self._stopped = self._device.upload(torch.tensor(ended, device="cpu"))
        self._ended = ended

    def _warn_of_length(self, input_ids: Tensor) -> None:
        """The criterion logs a warning once the model's positions are used up."""
        for limit in () if self._has_warned else self._limits:
            if input_ids.shape[1] > (limit.max_position_embeddings or inf):
                limit(input_ids, None)
                self._has_warned = True
