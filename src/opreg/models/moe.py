"""The router and the experts of a MoE block."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.models.swap import PLAIN, Swap, swap_of, weight_of

# The ways to run experts that are known to compute what the class's own loop does.
_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm", "opreg")


class Qwen3Router(Swap):
    does = "softmax and top-k"

    def forward(self, module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight = weight_of(module)
        if weight is None or type(hidden_states) is not Tensor:
            return self.stock.forward(module, hidden_states)
        logits = functional.linear(hidden_states.reshape(-1, module.hidden_dim), weight)
        return logits, *self.route(module, logits)

    def route(self, module: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        return fused.moe_route(logits, module.top_k, normalize=bool(module.norm_topk_prob))


class MixtralRouter(Qwen3Router):
    def route(self, module: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        return fused.moe_route(logits, module.top_k, dtype=torch.float32)


class Experts(Swap):
    does = "permute, grouped matmuls, activation and combine"

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.experts = import_module("opreg.models.experts")  # which needs transformers

    def why_not(self, module: Any) -> str | None:
        if (chosen := module.config._experts_implementation) not in _IMPLEMENTATIONS:
            return f"the model has chosen the implementation {chosen!r}"
        return self.experts.why_not(module)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        chosen = module.config._experts_implementation
        if chosen in _IMPLEMENTATIONS and type(module.gate_up_proj) in PLAIN:
            return self.experts.experts_forward(module, *args, **kwargs)
        return self.stock.forward(module, *args, **kwargs)

    compiled = forward


def compiles_only_fused(experts: Any) -> bool:
    """Whether these are swapped experts at whose stock code the compiler would give up."""
    if not isinstance(swap_of(type(experts)), Experts):
        return False
    chosen = experts.config._experts_implementation
    is_grouped = chosen in ("auto", "grouped_mm")
    is_looped = is_grouped and experts.down_proj.dtype is not torch.bfloat16
    return is_looped or chosen in (None, "eager")
