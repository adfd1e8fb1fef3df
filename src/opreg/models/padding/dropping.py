"""One call of a stack, on the tokens that are needed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opreg.models.attending import Mask, Spans, kernel_device
from opreg.models.padding import masks, request
from opreg.models.padding.packing import Flags, Packing, Spread, filler_for, read
from opreg.models.padding.padded import Padded, Rows
from opreg.models.padding.replay import Replay
from opreg.models.padding.request import Labels, setting
from opreg.models.padding.spanning import has_kernel
from opreg.models.padding.state import State
from opreg.models.padding.survey import Arguments, Findings, Shape, is_per_token


def why_kept(findings: Findings, arguments: Arguments, state: State) -> str:
    if findings.why_not:
        return findings.why_not
    if findings.has_noise:
        return "it has dropout or other noise, which would fall on other tokens"
    # Without gradients, as under a reentrant checkpoint, adapters do not learn of the packing.
    if findings.adapters_draw and (state.recomputes_reentrantly or not torch.is_grad_enabled()):
        return "its adapters' dropout runs without gradients, and would fall on other tokens"
    if arguments.get("position_ids") is None and not findings.counts_positions:
        return "it works its positions out from the batch"
    return ""


def keys_of(mask: Any, shape: Shape) -> Tensor | None:
    """The positions that some query sees. A model with images may have made the masks already."""
    if type(mask) is Tensor and mask.shape == shape:
        return mask.bool()
    square = shape[0], 1, shape[1], shape[1]
    made = mask.values() if isinstance(mask, dict) else [mask]
    if not all(type(it) is Tensor and (it.dtype, it.shape) == (torch.bool, square) for it in made):
        return None
    return reduce(torch.logical_or, [each[:, 0].any(1) for each in made]) if made else None


@dataclass
class Drop:
    swap: Any
    stack: Any
    arguments: Arguments
    tokens: Tensor  # the ids or the embeddings
    state: State
    findings: Findings
    labels: Labels | None
    zeros: bool  # or else stock's values, for whoever reads them
    keys: Flags | None = None  # once they have been read

    def run(self, keys: Tensor) -> Any:
        """The stack's output, or `None` where the padding has to stay."""
        if why_kept(self.findings, self.arguments, self.state):
            return None
        if not (self.zeros or self.can_defer()):
            return None
        if (packing := self.choose(keys)) is None:
            return None
        if not self.zeros and self.state.readers.are_expected():
            return None
        replay = None
        if not self.zeros or self.wants_cache():
            given, head = (
                masks.without_cache(self.arguments),
                self.labels.head if self.labels else [],
            )
            draws = self.findings.adapters_draw or self.findings.attention_draws
            replay = Replay(self.swap.stock.forward, given, self.state, head, self.tokens, draws)
            if not (self.zeros or replay.weights.are_plain):
                return None
        with setting(masks.maker, partial(self.mask, packing)), setting(request.packing, packing):
            output = self.swap.masked(self.stack, **self.pack(packing))
        return self.unpack(output, packing, replay)

    def can_defer(self) -> bool:
        """Whether the values at the padding can wait, and are likely never to be read."""
        labels, outputs = self.labels, self.findings.outputs - {"last_hidden_state"}
        return (
            labels is not None
            and (not outputs or (outputs == {"router_logits"} and labels.balances))
            and self.state.may_replay()
        )

    def choose(self, keys: Tensor) -> Packing | None:
        shape = keys.shape
        marks = [
            each
            for name, each in self.arguments.items()
            if name != "attention_mask" and type(each) is Tensor
            if each.dtype is torch.bool and each.shape == shape
        ]
        needed = [self.labels.counted()] if self.labels else []
        longest = [self.longest(keys)] if self.findings.follows_longest else []
        self.keys, *planes = read([keys, *needed, *marks, *longest])
        real: Any = self.keys
        others = planes.pop(0) & ~real if needed else np.zeros_like(real)
        is_needed = real | others
        # Dynamic RoPE must find the greatest position, though it may lie in the padding.
        last = planes.pop() if longest else is_needed
        first = [] if (last & is_needed).any() else [int(last.argmax())]
        if is_needed.all() or not real.any() or any((each & ~real).any() for each in planes):
            return None
        if others.any() and not self.findings.blind_is_zero:
            return None
        return Packing(real, others, filler_for(is_needed, first), self.tokens.device)

    def longest(self, keys: Tensor) -> Tensor:
        positions = self.arguments.get("position_ids")
        if positions is None:
            positions = torch.arange(keys.shape[1], device=keys.device)[None]
        is_greatest = positions == positions.max()
        return is_greatest.reshape(-1, *positions.shape[-2:]).any(0).expand_as(keys)

    def pack(self, packing: Packing) -> Arguments:
        packed: Arguments = {
            name: packing.pack(each)
            for name, each in self.arguments.items()
            if name not in ("position_ids", "attention_mask")
            and is_per_token(name, each, packing.shape)
        }
        if isinstance(mask := self.arguments["attention_mask"], dict):
            packed["attention_mask"] = {kind: Spread(packing, each) for kind, each in mask.items()}
        else:
            packed["attention_mask"] = packing.pack(mask) if mask.dim() == 2 else None
        packed["position_ids"] = packing.pack_positions(self.arguments.get("position_ids"))
        return masks.without_cache(self.arguments) | packed | masks.UNCACHED

    def mask(self, packing: Packing, stock: Any, options: Arguments) -> Mask:
        x, (is_plain, window) = options["inputs_embeds"], masks.window_of(stock, options)
        if window is not None and window >= packing.shape[1]:
            window = None
        if (
            is_plain
            and options.get("attention_mask") is not None  # or else the caller has made the mask
            and not packing.others_see_keys
            and not (window and packing.has_holes)  # which count towards the distance
            and has_kernel(self.findings, x)
            and kernel_device(self.stack) == x.device.type
        ):
            return Spans(cu_seqlens=packing.starts, window=window)
        padded = {"inputs_embeds": x.new_empty(*packing.shape, 0), "position_ids": None}
        padded["attention_mask"] = self.arguments["attention_mask"]
        return Spread(packing, stock(**options | padded))

    def unpack(self, output: Any, packing: Packing, replay: Replay | None) -> Any:
        deferred = None if self.zeros else replay
        stand_in = partial(self.padded, packing, deferred, deferred and deferred.anchor())
        fields = {name: stand_in(each, (name,)) for name, each in output.items()}
        first = {"last_hidden_state": fields.pop("last_hidden_state")}
        if replay is not None and self.wants_cache():
            late = import_module("opreg.models.padding.cache").LateCache  # needs transformers
            fill = partial(replay.cache, self.swap.cache)
            first[self.swap.cache] = late.of(masks.cache_in(self.arguments), fill)
        made = type(output)(**first)
        for name, each in fields.items():
            made[name] = each
        as_dict = self.arguments.get("return_dict", getattr(self.stack.config, "return_dict", True))
        return made.to_tuple() if as_dict is False else made

    def padded(
        self, packing: Packing, replay: Any, anchor: Any, packed: Any, path: tuple[Any, ...]
    ) -> Any:
        """What stands for the part of the output that `path` leads to."""
        if not isinstance(packed, Tensor):
            part = partial(self.padded, packing, replay, anchor)
            return packed and tuple(part(each, (*path, n)) for n, each in enumerate(packed))
        goes_to_head = path == ("last_hidden_state",) and self.labels and self.labels.head
        if replay is None and not goes_to_head:
            return packing.spread(packed)
        whole = partial(_as_stock, packing, packed.detach(), path)
        return Padded.of(Rows(packed, packing, replay, anchor, whole))

    def wants_cache(self) -> bool:
        stack, asked = self.stack, self.arguments.get("use_cache")
        if not (getattr(stack.config, "use_cache", False) if asked is None else asked):
            return False
        recomputes = getattr(stack, "gradient_checkpointing", False) and stack.training
        return not (recomputes and torch.is_grad_enabled())


def _as_stock(packing: Packing, packed: Tensor, path: tuple[Any, ...], output: Any) -> Tensor:
    """The replay's values at the padding, and elsewhere the very bits that the loss was made of."""
    return packing.spread(packed, reduce(lambda part, key: part[key], path, output))
