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


def has_kernel(findings: Findings, embeddings: Tensor) -> bool:
    """Whether `fused.attention` can stand in for every layer's, and would not hold the scores."""
    is_served = findings.largest_head <= LARGEST_HEAD and embeddings.dtype is not torch.float64
    return not findings.why_not and findings.takes_spans and is_served


class Spanning:
    """Makes the masks of one call. It reads the device once, where transformers would for each."""

    def __init__(
        self, arguments: dict[str, Any], find: Callable[[], Findings], keys: Flags | None
    ) -> None:
        self.arguments, self.find = arguments, find
        self.keys = keys  # the mask, if it has been read
        self.starts: dict[int, tuple[Tensor, Tensor | None]] = {}

    @cached_property
    def findings(self) -> Findings:
        return self.find()

    def __call__(self, stock: Any, options: dict[str, Any]) -> Any:
        is_plain, window = masks.window_of(stock, options)
        spans = self.spans(options, window) if is_plain else NotImplemented
        return stock(**options) if spans is NotImplemented else spans

    def spans(self, options: dict[str, Any], window: int | None) -> Any:
        x, mask, cache = (
            options["inputs_embeds"],
            options.get("attention_mask"),
            masks.cache_in(options),
        )
        queries = x.shape[1]
        count, dropped = (queries, 0) if cache is None else _keys_in(cache, queries, window)
        if mask is not None and mask.shape != (x.shape[0], count + dropped):
            return NotImplemented
        arguments = self.packed(options, x, cache) if mask is None and count == queries else {}
        if arguments:
            takes = has_kernel(self.findings, x)
            return Spans(**arguments, window=window) if takes else NotImplemented
        if mask is not None and self.keys is None:
            self.keys = read([mask.bool()])[0]
        keys = None if mask is None or self.keys is None or self.keys.all() else self.keys
        is_causal = keys is None and count == queries and (window is None or window > count)
        if is_causal and options["config"]._attn_implementation == "sdpa" and not invariance.is_on:
            return None  # as transformers would, after another read
        if not self.gains(x, keys is not None):
            return NotImplemented
        if keys is not None and (keys[:, 1:] < keys[:, :-1]).any():
            if dropped:
                return NotImplemented
            return Spans(mask=mask.to(x.device, torch.bool)[:, None, None], window=window)
        if keys is None and not dropped:
            return Spans(window=window)
        padding = np.zeros(len(x), int) if keys is None else keys.shape[1] - keys.sum(1)
        return Spans(key_starts=send(x.device, padding - dropped)[0], window=window)

    def gains(self, x: Tensor, is_padded: bool) -> bool:
        found = self.findings
        if not has_kernel(found, x) or (is_padded and not found.blind_is_zero):
            return False
        is_faster = gains_from_kernel(matmul_dtype(x), found.largest_head, x.shape[1])
        return is_faster or not found.is_sdpa or invariance.is_on

    def packed(self, options: dict[str, Any], x: Tensor, cache: Any) -> dict[str, Tensor]:
        """Where the sequences begin, if a row has several. With a cache, only that says so."""
        given, positions = self.arguments.get("cu_seq_lens_q"), options.get("position_ids")
        if given is not None:
            return {"cu_seqlens": given.to(x.device)}
        is_given = positions is not None and self.arguments.get("position_ids") is not None
        if cache is not None or not is_given:
            return {}
        if id(positions) not in self.starts:
            steps = np.diff(read([positions])[0], prepend=0)
            begins = np.broadcast_to(steps != 1, x.shape[:2]).copy()
            begins[:, 0] = True
            starts = np.append(np.flatnonzero(begins), begins.size)
            is_packed = len(starts) > len(x) + 1
            self.starts[id(positions)] = positions, send(x.device, starts)[0] if is_packed else None
        found = self.starts[id(positions)][1]
        return {} if found is None else {"cu_seqlens": found}


def _keys_in(cache: Any, queries: int, window: int | None) -> tuple[int, int]:
    """How many keys a layer will get, and how many earlier ones the cache has dropped."""
    kinds = [*cache.is_sliding]
    layer = kinds.index(window is not None) if (window is not None) in kinds else 0
    return cache.get_mask_sizes(queries, layer)
