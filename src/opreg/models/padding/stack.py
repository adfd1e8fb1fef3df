"""The model that holds the layers and makes their masks, such as `LlamaModel`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from opreg.core.device import is_capturing_on
from opreg.core.torch_private import is_replica, is_transforming
from opreg.models.attending import INTERFACE, kernel_device
from opreg.models.invariant import with_positions
from opreg.models.padding import masks, request
from opreg.models.padding.dropping import Drop, keys_of, why_kept
from opreg.models.padding.packing import Flags
from opreg.models.padding.request import Labels, setting
from opreg.models.padding.spanning import Spanning
from opreg.models.padding.state import State, is_config, state_of
from opreg.models.padding.survey import Arguments, Findings, form_of, survey
from opreg.models.stock import Unknown, watch
from opreg.models.swap import Swap, arguments_of
from opreg.models.tracing import Reads
from opreg.runtime import invariance

_NEEDED = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "**"}
_WATCHED = Findings("every module has hooks, or the model changes from call to call")
_MOST_FORMS = 32  # of call. One that is new each time must not cost a survey each time.


class Stack(Swap):
    does = "see padding, below"
    zeros = False  # whether it is the swap of `drop_padding=True`

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.names = [*self.signature.parameters][1:]
        self.cache = "cache" if "cache" in self.names else "past_key_values"

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        is_model = is_config(getattr(module, "config", None)) and {*arguments_of(module)} >= _NEEDED
        # One that has models for its parts only prepares their inputs, as from images.
        is_outer = any(hasattr(child, "get_input_embeddings") for child in module.children())
        if is_model and not is_outer and masks.makers_in(type(module).forward):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        """Its own code runs. What may be skipped depends on the layers, as each call finds them."""
        self.watched = self.watched[:1]
        for name in masks.makers_in(self.stock.forward):
            if getattr(getattr(self.file, name, None), "__module__", "") != masks.HOME:
                raise Unknown(f"its {name} is not that of transformers")
            self.watched += watch(self.file, name)[:1]
        self.masked = masks.with_makers(self.stock.forward, self.file)

    @cached_property
    def with_zeros(self) -> Stack:
        twin = Stack(self.stock)
        twin.zeros, twin.watched, twin.masked = True, self.watched, self.masked
        return twin

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.names, args), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return self.stock.forward(module, *args, **kwargs)  # which says what is wrong
        if invariance.is_on:
            arguments = with_positions(arguments)
        tokens = _tokens_of(arguments)
        if not _is_ordinary(module, arguments, tokens):
            return self.stock.forward(module, **arguments)
        labels, zeros = request.labels.get(), self.zeros or request.wants_zeros.get()
        if labels is not None and labels.given.shape != tokens.shape[:2]:
            labels = None
        if (
            not (zeros or (labels and labels.head))
            or _cache_is_wanted(arguments, labels)
            or (keys := keys_of(arguments.get("attention_mask"), tokens.shape[:2])) is None
            or (state := state_of(module)) is None
        ):
            return self.with_padding(module, arguments)
        findings = self.findings(module, arguments, state)
        drop = Drop(self, module, arguments, tokens, state, findings, labels, zeros)
        output = drop.run(keys)
        return self.with_padding(module, arguments, drop.keys) if output is None else output

    def with_padding(self, module: Any, arguments: Arguments, keys: Flags | None = None) -> Any:
        tokens, mask = _tokens_of(arguments), arguments.get("attention_mask")
        cache = masks.cache_in(arguments)
        if (
            not (mask is None or (type(mask) is Tensor and mask.dim() == 2))
            or not (cache is None or masks.is_dynamic(cache))
            # One token's mask costs less than finding out that nothing else reads it.
            or (tokens.shape[1] == 1 and not invariance.is_on)
        ):
            return self.stock.forward(module, **arguments)
        maker: Any = partial(masks.of_stock, arguments)
        if kernel_device(module) == tokens.device.type:
            maker = Spanning(arguments, partial(self.findings, module, arguments), keys)
        with setting(masks.maker, maker):
            return self.masked(module, **arguments)

    def findings(self, module: Any, arguments: Arguments, state: State | None = None) -> Findings:
        if (state := state or state_of(module)) is None:
            return _WATCHED
        shape, given = _tokens_of(arguments).shape[:2], _without_cache(arguments)
        mask = given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape != shape:
            given["attention_mask"] = mask[:, -shape[1] :]  # without the cache's part
        functions = getattr(self.file, INTERFACE, {})
        form = form_of(given, shape), functions.get(module.config._attn_implementation)
        if form not in state.findings:
            if len(state.findings) >= _MOST_FORMS:
                return _WATCHED
            state.findings[form] = survey(self.masked, module, given, shape)
        return state.findings[form]

    def why_keeps_padding(self, module: Any, state: State) -> str:
        """In a training step on text."""
        ids = torch.empty(2, 3, dtype=torch.long, device="meta")
        given = {"input_ids": ids, "attention_mask": ids} | masks.UNCACHED
        with torch.inference_mode(False), torch.enable_grad():
            findings = survey(self.masked, module, given, (2, 3), training=True)
            return why_kept(findings, given, state)


def _cache_is_wanted(arguments: Arguments, labels: Labels | None) -> bool:
    """Some models with images make an empty one though their caller has not asked for it."""
    cache = masks.cache_in(arguments)
    if labels is not None and labels.has_no_cache:
        return cache is not None and (not masks.is_dynamic(cache) or cache.get_seq_length() > 0)
    return cache is not None or bool(arguments.get("use_cache"))


def _without_cache(arguments: Arguments) -> Arguments:
    return masks.without_cache(arguments) | masks.UNCACHED


def _tokens_of(arguments: Arguments) -> Any:
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def _is_ordinary(module: Any, arguments: Arguments, tokens: Any) -> bool:
    """Whether the call has a batch of real tensors that the host may wait for."""
    return (
        type(tokens) is Tensor
        and tokens.dim() == 2 + (arguments.get("input_ids") is None)
        and tokens.numel() > 0
        and not (
            tokens.is_meta
            or is_replica(module)
            or is_transforming()
            or is_capturing_on(tokens.device)
        )
        and not arguments.get("output_attentions", module.config.output_attentions)
    )
