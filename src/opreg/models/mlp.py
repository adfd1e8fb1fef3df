"""The gated MLP."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import children_of, is_transforming
from opreg.models.activation import activation_name
from opreg.models.recompute import as_in_forward
from opreg.models.swap import Swap, autocast_dtype, linear_terms, odd_projections, parts_of, project
from opreg.operators.layers.glu.ops import geglu_backward, swiglu_backward
from opreg.runtime.custom_op import CustomOp, for_backward


class Gate(NamedTuple):
    product: Callable[[Tensor, Tensor], Tensor]
    backward: CustomOp
    options: tuple[str, ...] = ()  # of `backward`


def _geglu(approximate: str) -> Gate:
    return Gate(partial(fused.geglu, approximate=approximate), geglu_backward, (approximate,))


_GATES: dict[str | None, Gate] = {
    "silu": Gate(fused.swiglu, swiglu_backward),
    "gelu": _geglu("none"),
    "gelu_tanh": _geglu("tanh"),
}


@as_in_forward
def _gate_of(module: Any) -> Gate | None:
    return _GATES.get(activation_name(children_of(module).get("act_fn")))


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
        """The MLP's output, plus `total` if there is one, which is dense and may be overwritten."""
        gated, children = _gate_of(module), parts_of(module)
        if gated is None or type(x) is not Tensor:
            out = self.stock.forward(module, x)
            return out if total is None else total + out
        gate, up = project(children["gate_proj"], x), project(children["up_proj"], x)
        down = children["down_proj"]
        terms = linear_terms(down)
        if not type(gate) is type(up) is Tensor:
            out = down(module.act_fn(gate) * up)
        elif terms is None or terms[1] is not None or is_transforming():
            out = down(gated.product(gate, up))
        elif torch.is_grad_enabled():
            out = _trained_projection(gated, gate, up, terms[0])
        elif total is not None and total.dtype is gate.dtype is up.dtype is terms[0].dtype:
            # The matmul adds as it writes, which saves a pass and a launch.
            product = gated.product(gate, up).flatten(0, -2)
            total.view(-1, total.shape[-1]).addmm_(product, terms[0].T)
            return total
        else:
            out = functional.linear(gated.product(gate, up), terms[0])
        return out if total is None else total + out


def _trained_projection(gated: Gate, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    dtype = autocast_dtype(gate) or weight.dtype
    if weight.requires_grad and gate.dtype is up.dtype is dtype:
        return _GatedProjection.apply(gated, gate, up, weight.to(dtype))
    return functional.linear(gated.product(gate, up), weight)


class _GatedProjection(torch.autograd.Function):
    """Does not keep the product for the weight's gradient: the backward kernel writes it again."""

    @staticmethod
    def forward(ctx: Any, gated: Gate, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.gated = gated
        ctx.save_for_backward(gate, up, weight)
        return functional.linear(gated.product(gate, up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        backward = for_backward(ctx.gated.backward)
        *grads, product = backward(grad @ weight, gate, up, *ctx.gated.options, True)
        return None, *grads, grad.reshape(-1, grad.shape[-1]).T @ product.view(-1, gate.shape[-1])
