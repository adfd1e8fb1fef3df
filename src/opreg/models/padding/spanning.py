"""`Spans` in place of the masks of a call that keeps its shape: padded, packed or after a cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opreg.blocks.references import matmul_dtype
from opreg.models.attending import LARGEST_HEAD, Spans, gains_from_kernel
from opreg.models.padding import masks
from opreg.models.padding.packing import Flags, read, send
from opreg.models.padding.survey import Findings
from opreg.runtime import invariance

# In inference, a smaller mask costs less than the host's test that only attention reads it.
LARGE_MASK = 2**25


def has_kernel(findings: Findings, embeddings: Tensor) -> bool:
    """Whether `fused.attention` can stand in for every layer's, and would not hold the scores."""
    is_served = findings.largest_head <= LARGEST_HEAD and embeddings.dtype is not torch.float64
    return not findings.why_not and findings.takes_spans and is_served


class Spanning:
    """Makes the masks of one call. It reads the device once, where transformers would for each."""

    def __init__(
        self, arguments: dict[str, Any], find: Callable[[], Findings], keys: Flags | None
    ) -> None:
        """`keys` are the call's mask, if it has been read."""
        self.arguments, self.find = arguments, find
        self.last_read: tuple[Any, Any] = (
            None if keys is None else arguments["attention_mask"],
            keys,
        )

    @cached_property
    def findings(self) -> Findings:
        return self.find()

    def __call__(self, stock: Any, options: dict[str, Any]) -> Any:
        is_plain, window = masks.window_of(stock, options)
        spans = self.spans(options, window) if is_plain else NotImplemented
        return masks.of_stock(self.arguments, stock, options) if spans is NotImplemented else spans

    def on_host(self, tensor: Tensor, dtype: torch.dtype) -> Any:
        if tensor is not self.last_read[0]:
            self.last_read = tensor, read([tensor.to(dtype)])[0]
        return self.last_read[1]

    def spans(self, options: dict[str, Any], window: int | None) -> Any:
        x, cache = options["inputs_embeds"], masks.cache_in(options)
        mask: Any = options.get("attention_mask")
        count, dropped = (x.shape[1], 0) if cache is None else _keys_in(cache, x.shape[1], window)
        if mask is not None and mask.shape != (len(x), count + dropped):
            return NotImplemented
        is_whole = count == x.shape[1]
        if mask is None and is_whole and (starts := self.starts(options)) is not None:
            takes = has_kernel(self.findings, x)
            return Spans(cu_seqlens=starts, window=window) if takes else NotImplemented
        is_usual = options["config"]._attn_implementation == "sdpa" and not invariance.is_on
        is_small = len(x) * x.shape[1] * count < LARGE_MASK
        if is_usual and is_small and mask is not None and not torch.is_grad_enabled():
            return NotImplemented
        keys: Any = None if mask is None else self.on_host(mask, torch.bool)
        is_padded = keys is not None and not keys.all()
        is_causal = is_whole and not is_padded and (window is None or window > count)
        if is_causal and is_usual:
            return None  # as transformers would, after another read
        if not self.gains(x, is_padded):
            return NotImplemented
        if is_padded and (keys[:, 1:] < keys[:, :-1]).any():  # not only on the left
            seen = mask.to(x.device, torch.bool)[:, None, None]
            if invariance.is_on:
                begins = send(x.device, _first_tokens(keys) - dropped)[0]
                return Spans(mask=seen[..., dropped:], key_starts=begins, window=window)
            return NotImplemented if dropped else Spans(mask=seen, window=window)
        if not (is_padded or dropped):
            return Spans(window=window)
        padding = (~keys).sum(1) if is_padded else np.zeros(len(x), int)
        return Spans(key_starts=send(x.device, padding - dropped)[0], window=window)

    def gains(self, x: Tensor, is_padded: bool) -> bool:
        found = self.findings
        if not has_kernel(found, x) or (is_padded and not found.blind_is_zero):
            return False
        is_faster = gains_from_kernel(matmul_dtype(x), found.largest_head, x.shape[1])
        return is_faster or not found.is_sdpa or invariance.is_on

    def starts(self, options: dict[str, Any]) -> Tensor | None:
        """Of the sequences, if a row has several. With a cache, transformers ignores positions."""
        x, positions = options["inputs_embeds"], options.get("position_ids")
        if (given := self.arguments.get("cu_seq_lens_q")) is not None:
            return given.to(x.device)
        if positions is None or masks.cache_in(options) is not None:
            return None
        if self.arguments.get("position_ids") is None and self.findings.counts_positions:
            return None
        steps = np.diff(self.on_host(positions, torch.long), prepend=0)
        begins = np.broadcast_to(steps != 1, x.shape[:2]).copy()
        begins[:, 0] = True
        starts = np.append(np.flatnonzero(begins), begins.size)
        return send(x.device, starts)[0] if len(starts) > len(x) + 1 else None


def _first_tokens(keys: Flags) -> Any:
    """From which `invariant` counts each row's keys."""
    if (np.diff(keys, prepend=False) & keys).sum(1).max() > 1:
        raise RuntimeError(
            "invariant=True cannot serve padding between a row's tokens, which would shift "
            "attention's sums. Pad prompts on the left"
        )
    return keys.argmax(1)


def _keys_in(cache: Any, queries: int, window: int | None) -> tuple[int, int]:
    """How many keys a layer will get, and how many earlier ones the cache has dropped."""
    kinds = [*cache.is_sliding]
    layer = kinds.index(window is not None) if (window is not None) in kinds else 0
    return cache.get_mask_sizes(queries, layer)
