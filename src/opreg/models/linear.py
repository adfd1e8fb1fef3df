"""What a projection is: a linear layer, alone or under one of PEFT's LoRA adapters."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opreg.core.tensors import PLAIN
from opreg.core.torch_private import children_of, is_bare, parameters_of
from opreg.models.recompute import as_in_forward
from opreg.models.stock import is_own, names_in
from opreg.models.swap import autocast_dtype, is_bare_linear, swap_of, why_not_linear

LORA = "peft.tuners.lora.layer"
# All that its `Linear.forward` mentions. A release that mentions more has a feature unknown here.
_LORA_NAMES = {"VARIANT_KWARG_KEYS", "_cast_input_dtype", "_check_forward_args", "active_adapters"}
_LORA_NAMES |= {"_mixed_batch_forward", "base_layer", "disable_adapters", "dtype", "forward", "to"}
_LORA_NAMES |= {"keys", "lora_A", "lora_B", "lora_dropout", "lora_variant", "merged", "pop"}
_LORA_NAMES |= {"scaling", "unmerge", "weight"}
_DROPOUT, _IDENTITY = nn.Dropout.forward, nn.Identity.forward


class Linear(NamedTuple):
    """`x @ weight.T + bias`, plus `dropout(x) @ down.T @ up.T * scale` if it has an adapter.

    Every factor is rounded to the dtype of the first matmul, as autocast would round it.
    """

    weight: Tensor
    bias: Tensor | None
    down: Tensor | None = None  # LoRA's A
    up: Tensor | None = None  # and its B
    scale: float = 1.0
    dropout: float = 0.0


# The modules that hold those tensors, where a recomputation may find others, and the numbers.
_Parts = tuple[Any, Any, Any, float, float]


def linear_of(module: Any) -> Linear | None:
    """What the module computes, if nobody could tell that its call is skipped."""
    return _terms(_inlined_parts(module))


def adapted_by(module: Any) -> Linear | None:
    """What the `forward` of a LoRA layer computes, if one plain adapter is active."""
    linear = _terms(_own_parts(module))
    return None if linear is None or linear.down is None else linear


def why_not_adapted(module: Any) -> str | None:
    """Why a LoRA layer can be fused with none of its adapters."""
    base = module.base_layer
    if not _is_bare_conv1d(base) and (why := why_not_linear(base)):
        return f"its base layer is not fused: {why}"
    ups = module.lora_B.items()
    if all(name in module.lora_variant or getattr(up, "bias", 0) is not None for name, up in ups):
        return "its adapter has a bias, or is a variant of LoRA such as DoRA"
    return None


def odd_projections(module: Any) -> dict[str, str]:
    """Those of its children that are called as they are, and why. LoRA's speak for themselves."""
    children = [pair for pair in module.named_children() if type(pair[1]).__module__ != LORA]
    reasons = {name: why_not_linear(child) for name, child in children if "_proj" in name}
    return {name: f"{why}, so it is called as it is" for name, why in reasons.items() if why}


def is_lora(kind: Any) -> bool:
    """Whether it is PEFT's class for linear layers, with code that `Linear` describes."""
    return _is_lora(kind, kind.forward)


@lru_cache(256)
def _is_lora(kind: Any, forward: Any) -> bool:
    is_pefts = (kind.__module__, kind.__name__) == (LORA, "Linear") and is_own(forward, LORA)
    return is_pefts and {"lora_variant"} <= {*names_in(forward)} <= _LORA_NAMES


@as_in_forward
def _inlined_parts(module: Any) -> _Parts | None:
    kind = type(module)
    if kind is nn.Linear:
        return (module, None, None, 1.0, 0.0) if is_bare_linear(module) else None
    if (swap := swap_of(kind)) is not None:
        if kind.forward is not swap.entry:
            return None
        kind = swap.stock
    return _lora_parts(module) if is_lora(kind) and is_bare(module) else None


def _lora_parts(module: Any) -> _Parts | None:
    children = children_of(module)
    base, downs = children["base_layer"], children_of(children["lora_A"])
    is_off, is_merged = module.disable_adapters, module.merged
    if (is_off and is_merged) or not (is_bare_linear(base) or _is_bare_conv1d(base)):
        return None  # with both, its call takes the adapter out of the weight
    active = [] if is_off or is_merged else [n for n in module.active_adapters if n in downs]
    if not active:
        return base, None, None, 1.0, 0.0
    name = active[0]
    down, up, scale = downs[name], children_of(children["lora_B"])[name], module.scaling[name]
    dropout = _probability(children_of(children["lora_dropout"])[name])
    if (
        len(active) == 1
        and name not in module.lora_variant
        and is_bare_linear(down)
        and is_bare_linear(up)
        and dropout is not None
        and isinstance(scale, float | int)
        and scale != 0  # a matmul would skip its factors, and so any NaN in them
        and vars(module).get("cast_input_dtype_enabled", True)
    ):
        return base, down, up, scale, dropout
    return None


_own_parts = as_in_forward(_lora_parts)


def _probability(dropout: Any) -> float | None:
    kind = type(dropout)
    if kind is nn.Identity and kind.forward is _IDENTITY and is_bare(dropout):
        return 0.0
    if kind is nn.Dropout and kind.forward is _DROPOUT and is_bare(dropout):
        return None if dropout.inplace or dropout.p >= 1 else dropout.p * dropout.training
    return None


@as_in_forward
def is_idle(dropout: Any) -> bool:
    """Whether the module is a dropout that drops nothing."""
    return _probability(dropout) == 0


def _is_bare_conv1d(module: Any) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    kind, home = type(module), "transformers.pytorch_utils"
    is_conv1d = (kind.__module__, kind.__name__) == (home, "Conv1D")
    return is_conv1d and is_own(kind.forward, home) and is_bare(module)


def _terms(parts: _Parts | None) -> Linear | None:
    if parts is None:
        return None
    base, of_down, of_up, scale, dropout = parts
    own = parameters_of(base)
    weight, bias = own.get("weight"), own.get("bias", False)
    if weight is None or type(weight) not in PLAIN or not (bias is None or type(bias) in PLAIN):
        return None
    weight = weight if isinstance(base, nn.Linear) else weight.T
    if of_down is None:
        return Linear(weight, bias)
    down, up = _factor(of_down), _factor(of_up)
    if down is None or up is None or down.dtype is not up.dtype or not _may_round(down, weight):
        return None
    return Linear(weight, bias, down, up, scale, dropout)


def _factor(module: Any) -> Any:
    own = parameters_of(module)
    weight = own.get("weight")
    return weight if type(weight) in PLAIN and own.get("bias", False) is None else None


def _may_round(factor: Tensor, weight: Tensor) -> bool:
    """bf16 has the range of fp32. fp16 would lose a young adapter, unless autocast asks for it."""
    dtypes = factor.dtype, weight.dtype
    if dtypes[0] is dtypes[1] or dtypes == (torch.float32, torch.bfloat16):
        return True
    return torch.float64 not in dtypes and autocast_dtype(weight) is not None
