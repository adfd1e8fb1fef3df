"""The gated MLP."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import children_of, is_bare
from opreg.models.stock import is_own
from opreg.models.swap import Swap, linear_terms, odd_projections, project

Gate = Callable[[Tensor, Tensor], Tensor]

_GATES: dict[tuple[str, str], Gate] = {
    ("torch.nn.modules.activation", "SiLU"): fused.swiglu,
    ("transformers.activations", "SiLUActivation"): fused.swiglu,
    ("transformers.activations", "GELUTanh"): fused.geglu,
    ("transformers.activations", "GELUActivation"): partial(fused.geglu, approximate="none"),
}


@cache
def _gate_for(kind: type, forward: Any) -> Gate | None:
    name = kind.__module__, kind.__name__
    return _GATES.get(name) if is_own(forward, kind.__module__) else None


def _gate_of(module: Any) -> Gate | None:
    activation = children_of(module).get("act_fn")
    if activation is None or not is_bare(activation):
        return None
    return _gate_for(type(activation), type(activation).forward)


class Mlp(Swap):
    does = "SwiGLU or GeGLU"
    inputs = ("gate_proj", "up_proj")

    def why_not(self, module: Any) -> str | None:
        if _gate_of(module) is None:
            return f"its activation, {type(module.act_fn).__name__}, is not a plain SiLU or GELU"
        return None

    def leaves(self, module: Any) -> dict[str, str]:
        return odd_projections(module)

    def forward(self, module: Any, x: Tensor) -> Tensor:
        return self.apply(module, x, None)

    def apply(self, module: Any, x: Tensor, total: Tensor | None) -> Tensor:
        """The MLP's output, plus `total` if there is one, which may be overwritten."""
        gated, children = _gate_of(module), children_of(module)
        if gated is None or type(x) is not Tensor:
            out = self.stock.forward(module, x)
            return out if total is None else total + out
        gate, up = project(children["gate_proj"], x), project(children["up_proj"], x)
        if type(gate) is type(up) is Tensor:
            product = gated(gate, up)
        else:
            product = module.act_fn(gate) * up
        terms = linear_terms(children["down_proj"])
        if terms is None:
            out = children["down_proj"](product)
        elif total is not None and _can_accumulate(total, product, *terms):
            total.flatten(0, -2).addmm_(product.flatten(0, -2), terms[0].T)
            return total
        else:
            out = functional.linear(product, *terms)
        return out if total is None else total + out


def _can_accumulate(total: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the matmul can add its result to `total` in place, to save a pass and a launch."""
    if torch.is_grad_enabled() or bias is not None or type(x) is not Tensor:
        return False
    return total.dtype is x.dtype is weight.dtype and total.is_contiguous()
