"""The gated MLP."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import children_of, is_transforming, parameters_of
from opreg.models.activation import activation_name
from opreg.models.formula import Example, Random
from opreg.models.recompute import as_in_forward
from opreg.models.swap import (
    Swap,
    autocast_dtype,
    is_unary,
    linear_terms,
    odd_projections,
    parts_of,
    project,
    swap_of,
)
from opreg.operators.layers.glu.ops import geglu_backward, swiglu_backward
from opreg.runtime.custom_op import CustomOp, for_backward


class Gate(NamedTuple):
    product: Callable[..., Tensor]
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
    name = swap_of(type(module)).activation
    return _GATES.get(activation_name(children_of(module).get(name)) if name else "silu")


class Mlp(Swap):
    """Its settings name its children. With no `activation`, its code calls `silu`."""

    does = "SwiGLU or GeGLU"
    projections = 3

    def __init__(
        self, stock: Any, names: tuple[str, ...], activation: str | None, dropout: str | None
    ) -> None:
        super().__init__(stock)
        *self.inputs, self.down = names
        self.activation, self.dropout = activation, dropout

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        children = children_of(module)
        if parameters_of(module) or not 2 <= len(children) <= 5 or not is_unary(module):
            return
        dropout = next((name for name in children if type(children[name]) is nn.Dropout), None)
        others = [name for name in children if name != dropout]
        if 0 <= len(others) - cls.projections <= 1:
            for names in permutations(others, cls.projections):
                yield names, next((name for name in others if name not in names), None), dropout

    def references(self) -> list[Callable[..., Any]]:
        def reference(module: Any, x: Any) -> Any:
            outputs = [getattr(module, name)(x) for name in self.inputs]
            gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
            activate = getattr(module, self.activation) if self.activation else functional.silu
            out = getattr(module, self.down)(activate(gate) * up)
            return getattr(module, self.dropout)(out) if self.dropout else out

        return [reference]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        width = 16 // len(self.inputs)
        shapes = dict.fromkeys(self.inputs, (width, 4)) | {self.down: (4, 8)}
        parts: dict[str, Any] = {name: torch.tanh for name in children_of(module)}
        parts |= {
            name: partial(functional.linear, weight=weights(*shapes[name])) for name in shapes
        }
        return parts, (values(2, 3, 4),)

    def why_not(self, module: Any) -> str | None:
        activate = getattr(module, self.activation) if self.activation else functional.silu
        if activation_name(activate) is None:
            return f"its activation, {type(activate).__name__}, is not a plain SiLU or GELU"
        return None

    def leaves(self, module: Any) -> dict[str, str]:
        return odd_projections(module)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs:
            return self.apply(module, args[0], None)
        return self.stock.forward(module, *args, **kwargs)

    def apply(self, module: Any, x: Tensor, total: Tensor | None) -> Tensor:
        """The MLP's output, plus `total` if there is one, which is dense and may be overwritten."""
        gated, children = _gate_of(module), parts_of(module)
        if gated is None or type(x) is not Tensor:
            out = self.stock.forward(module, x)
        elif self.dropout:
            out = children[self.dropout](self.gated(gated, children, x, None))
        else:
            return self.gated(gated, children, x, total)
        return out if total is None else total + out

    def activate(self, children: Any, gate: Tensor) -> Tensor:
        return children[self.activation](gate) if self.activation else functional.silu(gate)

    def gated(self, gated: Gate, children: Any, x: Tensor, total: Tensor | None) -> Tensor:
        of_gate, of_up = self.inputs
        gate, up = project(children[of_gate], x), project(children[of_up], x)
        down = children[self.down]
        terms = linear_terms(down)
        if not type(gate) is type(up) is Tensor or gate.shape != up.shape:
            out = down(self.activate(children, gate) * up)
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


class PackedMlp(Mlp):
    """One projection gives the gate and then what it multiplies, as in Phi-3."""

    projections = 2

    def gated(self, gated: Gate, children: Any, x: Tensor, total: Tensor | None) -> Tensor:
        both = project(children[self.inputs[0]], x)
        if type(both) is Tensor:
            product = gated.product(both)
        else:
            gate, up = both.chunk(2, -1)
            product = self.activate(children, gate) * up
        out = project(children[self.down], product)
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
