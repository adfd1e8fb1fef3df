"""The router and the experts of a MoE block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.core.tensors import PLAIN
from opreg.core.torch_private import parameters_of
from opreg.models.experts_hook import INTERFACE
from opreg.models.formula import Example, Random
from opreg.models.stock import Unknown, is_own, names_in, need_contained
from opreg.models.swap import Swap, arguments_of, swap_of, weight_of
from opreg.models.tracing import Reads, Tape

# The ways to run experts that are known to compute what the class's own loop does.
_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm", "opreg")


class Router(Swap):
    does = "softmax and top-k"
    rounds_once = True

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        has_weight = parameters_of(module).get("weight") is not None
        if has_weight and hasattr(module, "top_k") and arguments_of(module) == ("hidden_states",):
            yield ()

    def references(self) -> list[Callable[..., Any]]:
        def reference(module: Any, x: Any) -> Any:
            logits = functional.linear(x.reshape(-1, module.hidden_dim), module.weight)
            weights, ids = logits.float().softmax(-1).topk(module.top_k, -1)
            return logits, self.finish(module, weights, logits.dtype), ids

        return [reference]

    def symbols(self, tape: Tape) -> dict[str, Any]:
        return {"top_k": tape.input("top_k")}

    def finish(self, module: Any, weights: Any, dtype: torch.dtype) -> Any:
        if module.norm_topk_prob:
            weights /= weights.sum(-1, True)
        return weights.to(dtype)

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        return {"weight": weights(8, 4), "hidden_dim": 4, "top_k": 2}, (values(2, 3, 4),)

    def forward(self, module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight = weight_of(module)
        if weight is None or type(hidden_states) is not Tensor:
            return self.stock.forward(module, hidden_states)
        logits = functional.linear(hidden_states.reshape(-1, module.hidden_dim), weight)
        return logits, *self.route(module, logits)

    def route(self, module: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        normalize, dtype = self.settings(module)
        return fused.moe_route(logits, module.top_k, normalize=normalize, dtype=dtype)

    def settings(self, module: Any) -> tuple[bool, torch.dtype | None]:
        """Whether its weights add up to one, and their dtype if it is not the logits'."""
        return bool(module.norm_topk_prob), None


class MixtralRouter(Router):
    """Its weights always add up to one, and stay in fp32."""

    def finish(self, module: Any, weights: Any, dtype: torch.dtype) -> Any:
        weights /= weights.sum(-1, True)
        return weights

    def settings(self, module: Any) -> tuple[bool, torch.dtype | None]:
        return True, torch.float32


class Experts(Swap):
    """Any that use transformers' experts interface, through which they declare their layout."""

    does = "permute, grouped matmuls, activation and combine"

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.experts = import_module("opreg.models.experts")  # which needs transformers

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if is_own(type(module).forward, INTERFACE) and hasattr(module, "has_gate"):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        """The class's own loop branches on the routing, so only its numbers can be compared."""
        self.watched = self.watched[:1]
        self.up = "gate_up_proj" if module.has_gate else "up_proj"
        declared = self.experts.moe.batched_mm_experts_forward
        loop = self.stock.forward.__wrapped__
        need_contained(loop)
        if any(name == "training" or "drop" in name for name in names_in(loop)):
            raise Unknown("its loop has dropout, or differs between training and evaluation")
        self.probe(loop, declared, module, reads)

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        parts: dict[str, Any] = {"num_experts": 3, "hidden_size": 4, "hidden_dim": 4}
        for name, shape in ((self.up, (16 if module.has_gate else 8, 4)), ("down_proj", (4, 8))):
            parts[name] = weights(3, *shape[:: -1 if module.is_transposed else 1])
            parts[f"{name}_bias"] = weights(3, shape[0]) if module.has_bias else None
        parts["_apply_post_expert_norm"] = lambda out, *_: out.tanh()
        ids = torch.tensor([[0, 1], [2, 0], [1, 2]], device="cpu")
        # Large enough to reach a clamp.
        sizes = torch.tensor([[1.0], [30.0], [1000.0]], device="cpu")
        return parts, (values(3, 4) * sizes, ids, values(3, 2) / sizes**2)

    def why_not(self, module: Any) -> str | None:
        if (chosen := module.config._experts_implementation) not in _IMPLEMENTATIONS:
            return f"the model has chosen the implementation {chosen!r}"
        return self.experts.why_not(module)

    def is_fused(self, module: Any) -> bool:
        chosen = module.config._experts_implementation
        return chosen in _IMPLEMENTATIONS and type(getattr(module, self.up)) in PLAIN

    def gated(self, module: Any) -> tuple[Tensor, Tensor, str] | None:
        """`gate_up`, `down` and the activation, if its call is `fused.moe_experts` of them."""
        if not self.is_fused(module) or self.experts.has_unknown_option(module):
            return None
        activation = None if module.is_transposed else self.experts.fused_activation(module)
        return activation and (module.gate_up_proj, module.down_proj, activation)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_fused(module):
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
