"""What `invariant=True` needs of transformers' models, beyond their ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.torch_private import intercept_calls
from opreg.models.imports import after_import, stop_waiting
from opreg.models.swap import arguments_of, swap_of
from opreg.runtime import invariance, scopes

_wrapped: list[type] = []


def with_positions(arguments: dict[str, Any]) -> dict[str, Any]:
    """A base model's keywords, with positions from the first real token, as `generate` has them."""
    mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if arguments.get("position_ids") is not None or tokens is None:
        return arguments
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return arguments
    positions = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 0)
    return arguments | {"position_ids": positions[:, -tokens.shape[1] :].to(tokens.device)}


def watch_models(is_wanted: bool) -> None:
    """While it is wanted, a model's call checks its RoPE and positions, and is never compiled."""
    if is_wanted and not _wrapped:
        after_import("transformers.modeling_utils", "PreTrainedModel", _wrap)
    elif not is_wanted:
        stop_waiting(_wrap)
        while _wrapped:
            intercept_calls(_wrapped.pop(), None)


def _wrap(base: Any) -> None:
    # A compiler's kernels choose their own order, and `generate` compiles a static cache unasked.
    intercept_calls(base, torch.compiler.disable(_call))
    _wrapped.append(base)


def _call(call: Any, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if invariance.is_on:
        scopes.guard_new_ops()
        _need_fixed_rope(getattr(model.config, "rope_parameters", None) or {})
        if _lacks_stack(model):
            named = dict(zip(names := arguments_of(model), args))
            if "position_ids" in names and "position_ids" not in named:
                positions = with_positions(named | kwargs).get("position_ids")
                kwargs = kwargs | {"position_ids": positions}
    return call(model, *args, **kwargs)


def _lacks_stack(model: Any) -> bool:
    """Whether it is an accelerated causal LM, such as Falcon, whose layers' holder is left stock.

    Otherwise that derives the positions. A model with images has its own way of counting them, and
    RoBERTa's kin count past their padding already, and not from zero.
    """
    if swap_of(type(model)) is None or swap_of(type(model.base_model)) is not None:
        return False
    if hasattr(getattr(model.base_model, "embeddings", None), "create_position_ids_from_input_ids"):
        return False
    config = model.config
    is_text = config.get_text_config() is config and not config.is_encoder_decoder
    return is_text and model.can_generate()


def _need_fixed_rope(parameters: dict[str, Any]) -> None:
    kind = parameters.get("rope_type") or ""
    if "dynamic" in kind or kind == "longrope":
        raise RuntimeError(
            f"invariant=True cannot serve RoPE of type {kind!r}, whose angles depend on the "
            "longest sequence in the batch"
        )
    for each in parameters.values():  # for each type of layer
        if isinstance(each, dict):
            _need_fixed_rope(each)
