"""transformers' loop for sampling and greedy search, with the device kept one forward pass ahead.

The host reads a token only after it has queued the pass for the next. If the token ends the call,
that pass is dropped. Nothing has been drawn or processed for it, so there is nothing else to undo.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from inspect import isroutine
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin

from opreg.core.plan import Decline
from opreg.core.torch_private import has_foreign_mode
from opreg.models.generation.choosing import Chooser
from opreg.models.generation.ending import Ending
from opreg.models.generation.inputs import CACHE
from opreg.models.generation.notes import note
from opreg.models.generation.steps import Steps
from opreg.models.generation.stock_cache import need_plain_cache
from opreg.models.stock import Unknown
from opreg.runtime import report
from opreg.runtime.direct.dispatch import deciding_scope
from opreg.runtime.profile import Profile


def sample(
    stock: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **kwargs: Any,
) -> Any:
    try:
        profile = _profile_for(input_ids)
        _need_plain_call(model, input_ids, generation_config, synced_gpus, kwargs)
        calls_user = any(map(_is_users, (streamer, *logits_processor, *stopping_criteria)))
        steps = Steps(model, input_ids, kwargs, profile, calls_user)
    except (Unknown, Decline) as reason:
        note(len(input_ids), "native", str(reason))
    else:
        ending = Ending(stopping_criteria, generation_config, streamer, steps.device, input_ids)
        chooser = Chooser(logits_processor, generation_config)
        with steps.device.guard(), closing(steps):
            # A streamer is called after the wait, and the user's may edit what a pass reads.
            may_lead = not _is_users(streamer)
            return _loop(input_ids, generation_config, steps, chooser, ending, may_lead)
    given = input_ids, logits_processor, stopping_criteria, generation_config
    return stock(model, *given, synced_gpus=synced_gpus, streamer=streamer, **kwargs)


def _loop(
    input_ids: Tensor, config: Any, steps: Steps, chooser: Chooser, ending: Ending, may_lead: bool
) -> Any:
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw: Any = () if config.return_dict_in_generate and config.output_logits else None
    logits = steps.prefill(input_ids, config, ending.longest)
    while True:
        banned = chooser.banned(input_ids)
        tokens, its_scores, its_logits = chooser.choose(input_ids, logits, scores is not None)
        if scores is not None:
            scores += (its_scores,)
        if raw is not None:
            raw += (logits.to(torch.float32, copy=True) if its_logits is None else its_logits,)
        input_ids, is_over = ending.append(input_ids, tokens, scores, banned)
        is_ahead = may_lead and steps.can_run_ahead(input_ids)
        if is_ahead:
            logits = steps.forward(input_ids, is_certain=False)
        if is_over():
            break
        if steps.leave_if_stale() or not is_ahead:
            logits = steps.forward(input_ids, is_certain=True)
        else:
            steps.confirm()
    steps.close()
    ending.close()
    if not config.return_dict_in_generate:
        return input_ids
    cache = {CACHE: steps.kwargs[CACHE]}
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=scores, logits=raw, **cache)


def _is_users(part: Any) -> bool:
    """Whether a streamer, processor or criterion is the user's, or holds a function to call."""
    if part is None:
        return False
    if isinstance(part, list) and any(map(_is_users, part)):
        return True
    is_stock = type(part).__module__.startswith("transformers.generation.")
    return not is_stock or any(isroutine(it) or type(it) is partial for it in vars(part).values())


def _profile_for(input_ids: Tensor) -> Profile:
    scope = deciding_scope()
    if scope is None or scope.profile is None or scope.profile.device_type != input_ids.device.type:
        raise Unknown(f"opreg has no graphs for {input_ids.device.type} tensors")
    if not scope.options.get("graphs", True):
        raise Unknown("graphs are turned off")
    return scope.profile


def _need_plain_call(
    model: Any, input_ids: Tensor, config: Any, synced_gpus: bool, kwargs: dict[str, Any]
) -> None:
    update = getattr(model._update_model_kwargs_for_generation, "__func__", None)
    reasons = {
        "verify compares each call with PyTorch's": report.verifier,
        "a mode watches each call": has_foreign_mode(),
        "the ranks generate in step": synced_gpus,
        "it is an assistant, whose cache is rolled back": config.is_assistant,
        "the model has an encoder": model.config.is_encoder_decoder,
        "attentions or hidden states are asked for": config.output_attentions
        or config.output_hidden_states,
        "the model updates its inputs in a way of its own": update
        is not GenerationMixin._update_model_kwargs_for_generation,
        "the ids are not a batch of sequences": input_ids.dim() != 2 or not len(input_ids),
        "there is no cache": not kwargs.get("use_cache"),
    }
    if reason := next((text for text, holds in reasons.items() if holds), None):
        raise Unknown(reason)
    need_plain_cache(kwargs.get(CACHE))
