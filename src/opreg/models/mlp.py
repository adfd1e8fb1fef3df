"""The gated MLP."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opreg.core.torch_private import children_of, parameters_of
from opreg.models.activation import activation_name
from opreg.models.formula import Example, Random
from opreg.models.linear import odd_projections
from opreg.models.recompute import as_in_forward
from opreg.models.steps.chain import Chain
from opreg.models.steps.layers import GATINGS, Gate, Gating
from opreg.models.steps.projections import drop, project
from opreg.models.swap import Swap, is_unary, parts_of, swap_of


@as_in_forward
def _gate_of(module: Any) -> Gating | None:
    name = swap_of(type(module)).activation
    return GATINGS.get(activation_name(children_of(module).get(name)) if name else "silu")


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
            out = getattr(module, self.down)(self.gated(module, *outputs))
            return getattr(module, self.dropout)(out) if self.dropout else out

        return [reference]

    def gated(self, module: Any, *outputs: Any) -> Any:
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
        activate = getattr(module, self.activation) if self.activation else functional.silu
        return activate(gate) * up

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
        if len(args) != 1 or kwargs:
            return self.stock.forward(module, *args, **kwargs)
        self.extend(chain := Chain(*args), module)
        return chain.run()[0]

    def extend(self, chain: Chain, module: Any) -> None:
        """Replace the top value by the MLP's output."""
        gating, children = _gate_of(module), parts_of(module)
        if gating is None or not chain.is_plain:
            chain.call(partial(self.stock.forward, module))
            return
        project(chain, [children[name] for name in self.inputs])
        is_packed = len(self.inputs) == 1
        if chain.is_plain if is_packed else chain.has_pair:
            chain.add(Gate(gating, is_packed))
        else:
            chain.call(partial(self.gated, module), takes=len(self.inputs))
        project(chain, [children[self.down]])
        if self.dropout:
            drop(chain, children[self.dropout])


class PackedMlp(Mlp):
    """One projection gives the gate and then what it multiplies, as in Phi-3."""

    projections = 2
