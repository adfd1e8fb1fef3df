"""A decoding step's MoE block: the norm with the router, then the experts with the residual."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opreg.blocks.references import matmul_dtype
from opreg.core.torch_private import is_bare
from opreg.models.generation.layers_linear import folded
from opreg.models.linear import Linear
from opreg.models.moe import Experts, Router
from opreg.models.stock import Unknown, undecorated
from opreg.models.swap import Swap, inlined, is_unary, parts_of, weight_of
from opreg.models.tracing import Call, Tape
from opreg.operators.moe.routed import routed_experts
from opreg.runtime.direct.dispatch import has_kernel


class Block(Swap):
    """Only connects its router to its experts. It is recognised, but never swapped in."""

    def calls(self, tape: Tape) -> list[Call]:
        return [((tape.input("x", rank=3),), {})]

    def symbols(self, tape: Tape) -> dict[str, Any]:
        """A symbol unpacks only as a pair."""
        return {"gate": lambda x: [tape.step("gate", x, result) for result in range(3)]}

    def references(self) -> list[Callable[..., Any]]:
        def reference(module: Any, x: Any) -> Any:
            rows = x.view(-1, x.shape[2])
            _, shares, ids = module.gate(rows)
            return module.experts(rows, ids, shares).reshape(x.shape)

        return [reference]


_blocks: dict[type, Block | None] = {}


def through_experts(module: Any, x: Tensor, norm: Any) -> Tensor | None:
    """`x + module(norm(x))`, or `None` if nothing has run."""
    children = parts_of(module)
    if children.keys() != {"gate", "experts"}:
        return None
    gate, rows = children["gate"], x.flatten(0, 1)
    router, experts = inlined(gate, Router), inlined(children["experts"], Experts)
    matrices, weight = experts and experts.gated(children["experts"]), weight_of(gate)
    if not (router and matrices and weight is not None and _is_block(module)):
        return None
    rest = gate.top_k, *router.settings(gate), *matrices, rows
    logits = rows.new_empty(len(rows), len(weight))
    if matmul_dtype(x) is not x.dtype or not has_kernel("routed_experts", rows, logits, *rest):
        return None
    if (both := folded(x, [Linear(weight, None)], norm)) is None:
        return None
    logits, normed = (each.flatten(0, 1) for each in both)
    return routed_experts(normed, logits, *rest)[:, None]


def _is_block(module: Any) -> bool:
    kind = type(module)
    if kind not in _blocks:
        try:
            undecorated(kind.forward)
            (block := Block(kind)).confirm(module, {})
            _blocks[kind] = block
        except Unknown:
            _blocks[kind] = None
    found = _blocks[kind]
    return found is not None and is_unary(module) and is_bare(module) and found.holds(module)
