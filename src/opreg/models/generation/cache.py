"""The keys and values of a captured step: buffers that never move, and lengths on the device."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Slots(NamedTuple):
    """One layer's part of the cache, during a step of one token.

    Row `b` writes its new key and value to slot `lengths[b] - 1`, and attends from slot `starts[b]`
    to that one: to the last `window` of those, if there is a window. A slot is no position, which
    only the rotary tables know. The other slots hold finite numbers. Layers share `starts` and
    `lengths`, and never change them.
    """

    keys: Tensor  # [batch, heads, capacity, size], contiguous, and already rotated
    values: Tensor
    starts: Tensor  # [batch], int64
    lengths: Tensor  # [batch], int64. It counts the new token already
    window: int | None
    arrivals: Tensor | None = None  # the zeros that `attention_step` counts in
