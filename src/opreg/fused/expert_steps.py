"""The experts of an MoE layer, step by step.

The rows of unrouted slots sort last, where the grouped matmul leaves whatever the memory held.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.blocks.references import adjacent, widened
from opreg.fused.grouped import (
    gated,
    grouped_glu,
    grouped_glu_natively,
    grouped_mm,
    matrices_gradient,
)
from opreg.operators.moe.glu_backward import moe_glu_backward
from opreg.operators.moe.permute import permute_rows
from opreg.operators.moe.sort import sort_slots
from opreg.operators.moe.unpermute import unpermute_rows
from opreg.runtime import invariance


def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's row, each row's slot, and where each expert's rows end."""
    sources, slots, tally = sort_slots(ids, experts)
    return slots, sources, tally[:experts].cumsum(0, dtype=torch.int32)


def forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    keeps: bool = True,
) -> tuple[Tensor, ...]:
    """The result, and all that `backward` needs besides the inputs, if it `keeps` that."""
    slots, sources, ends = _sort(ids, down.shape[0])
    # The kernel declines transposed weights. Under `invariant` its steps give the same bits.
    glu: Any = grouped_glu_natively if invariance.is_on and gate_up.stride(2) != 1 else grouped_glu
    rows, projected = glu(adjacent(x), gate_up, ends, slots, sources, activation, keeps)
    rows = grouped_mm(rows, down.mT, ends)
    return unpermute_rows(rows, slots, sources, weights), projected, slots, sources, ends


def backward(
    grad: Tensor,
    saved: tuple[Tensor, ...],
    activation: str,
    needed: tuple[bool, ...],
    widens: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of `forward`'s tensors. Each temporary is dropped as soon as it can be.

    If it `widens`, those of the matrices are in fp32, which spares autocast's pass over them.
    """
    x, _, weights, gate_up, down, projected, slots, sources, ends = saved
    for_x, _, for_weights, for_gate_up, for_down = needed[:5]
    grad_x = grad_gate_up = grad_down = None
    rows = permute_rows(grad, slots, sources)
    grad_projected, weighted, grad_weights = moe_glu_backward(
        grouped_mm(rows, down, ends), projected, slots, sources, weights.contiguous(), activation
    )
    if for_down:
        grad_down = matrices_gradient(weighted, rows, down.mT, ends, widens).mT
    del rows, weighted
    if for_x:
        grad_x = unpermute_rows(grouped_mm(grad_projected, gate_up, ends), slots, sources)
    if for_gate_up:
        rows = permute_rows(x, slots, sources)
        grad_gate_up = matrices_gradient(rows, grad_projected, gate_up.mT, ends, widens).mT
    return grad_x, None, grad_weights if for_weights else None, grad_gate_up, grad_down


def any_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    activate: Callable[[Tensor], Tensor],
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """As `forward`, with biases and any activation, and with autograd through each step.

    `finish` is applied to the experts' outputs, and is also given each row's expert.
    """
    slots, sources, ends = _sort(ids, down.shape[0])
    expert = ids.flatten()[sources]
    live = ((expert >= 0) & (expert < down.shape[0])).unsqueeze(1)
    expert = expert.clamp(0, down.shape[0] - 1)

    def project(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        rows = grouped_mm(rows.to(matrices.dtype), matrices.mT, ends)
        return rows if bias is None else rows + bias[expert].to(rows.dtype)

    # `activate` and `finish` may have parameters, whose gradients take in every row.
    rows = activate(torch.where(live, project(permute_rows(x, slots, sources), up, up_bias), 0))
    if rows.requires_grad:
        rows = torch.where(live, rows, 0)
    rows = project(rows, down, down_bias)
    if finish is not None:
        rows = finish(torch.where(live, rows, 0), expert)
    return unpermute_rows(rows, slots, sources, weights)


def every_expert(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    """`forward`'s result for tensor subclasses: each expert is a linear layer on all the tokens."""
    total = torch.zeros_like(widened(x))
    for number in range(down.shape[0]):
        chosen = ids == number
        share, is_live = torch.where(chosen, weights, 0), chosen.any(1, keepdim=True)
        rows = linear(torch.where(is_live, x, 0).to(gate_up.dtype), gate_up[number])
        rows = linear(gated(activation)(rows), down[number])
        total = total + torch.where(is_live, widened(rows), 0) * widened(share).sum(1, keepdim=True)
    return total.to(x.dtype)
