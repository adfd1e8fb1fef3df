"""The experts implementation that `transformers` knows as "opreg"."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from transformers.integrations import moe

from opreg.blocks.references import matmul_dtype
from opreg.fused.expert_steps import any_experts
from opreg.fused.experts import moe_experts
from opreg.models.activation import activation_name
from opreg.models.recompute import as_in_forward

_KNOWN_OPTIONS = {"experts_class", "experts_interface", "is_concatenated", "is_transposed"}
_KNOWN_OPTIONS |= {"has_bias", "has_gate", "has_post_expert_norm"}
# Those of a newer transformers, with their defaults. A module that sets one runs the stock code.
UNKNOWN_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in _KNOWN_OPTIONS
}


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For any module that is decorated with `use_experts_implementation`."""
    if has_unknown_option(module):
        return moe.grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, name), module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT
    if activation := fused_activation(module):
        return moe_experts(
            hidden_states, top_k_index, top_k_weights, up, down, activation=activation
        )
    biases = (None, None)
    if module.has_bias:
        biases = (getattr(module, f"{name}_bias"), module.down_proj_bias)
    activate = module._apply_gate if module.has_gate else module.act_fn
    dtype = matmul_dtype(down)
    x, up, down = hidden_states.to(dtype), up.to(dtype), down.to(dtype)
    routing = (top_k_index, top_k_weights)
    result = any_experts(x, *routing, up, down, activate, *biases, _post_norm(module))
    return result.to(hidden_states.dtype)


def has_unknown_option(module: Any) -> bool:
    for option, default in UNKNOWN_OPTIONS.items():
        if getattr(module, option, default) != default:
            return True
    return False


def _post_norm(module: Any) -> Any:
    """Older releases of transformers have no such option."""
    return module._apply_post_expert_norm if vars(module).get("has_post_expert_norm") else None


@as_in_forward
def fused_activation(module: Any) -> str | None:
    """Its name, if the module's experts are those of `moe_experts`."""
    gate = getattr(module._apply_gate, "__func__", None)
    if module.has_bias or not module.has_gate or gate is not moe._default_apply_gate:
        return None
    return None if _post_norm(module) else activation_name(module.act_fn)


def why_not(module: Any) -> str | None:
    """Why `experts_forward` cannot stand in for the module's own."""
    flags = ("has_gate", "has_bias", "is_transposed", "_apply_gate")
    if not all(hasattr(module, flag) for flag in flags):
        return "it does not use the experts interface of transformers"
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        weight = getattr(module, name, None)
        if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.itemsize < 2:
            return "its weights are quantized"
    return None
