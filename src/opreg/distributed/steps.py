"""An MoE layer's steps on one device: sort the slots by expert, permute the tokens, and back."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from opreg.blocks.references import (
    INDICES,
    need_tensor,
)
from opreg.operators.moe.permute import permute_rows
from opreg.operators.moe.sort import sort_slots
from opreg.operators.moe.unpermute import unpermute_rows


class Routing(NamedTuple):
    """What `moe_sort` finds. All are int32."""

    order: Tensor  # [tokens * top_k]: each row's slot, as `token * top_k + k`; unrouted ones last
    slots: Tensor  # [tokens, top_k]: each slot's row, or -1 if it is unrouted
    tokens_per_expert: Tensor  # [num_experts]


def moe_sort(topk_ids: Tensor, num_experts: int) -> Routing:
    """Sort the slots by expert, then token, then k. An id outside the experts is unrouted."""
    need_tensor("moe_sort", "topk_ids", topk_ids, ("tokens", "top_k"), INDICES)
    if isinstance(num_experts, bool) or not isinstance(num_experts, int | torch.SymInt):
        raise TypeError(f"moe_sort: num_experts must be an int, not {type(num_experts).__name__}")
    order, slots, tally = sort_slots(topk_ids, num_experts)
    return Routing(order, slots, tally[:num_experts])


def moe_permute(x: Tensor, routing: Routing) -> Tensor:
    """Each slot's token in sorted order: `[tokens * top_k, hidden]`. Unrouted rows are zero."""
    need_tensor("moe_permute", "x", x, ("tokens", "hidden"))
    _need_routing("moe_permute", routing)
    return permute_rows(x, routing.slots, routing.order)


def moe_unpermute(rows: Tensor, routing: Routing, weights: Tensor | None = None) -> Tensor:
    """Sum each token's rows, times `weights[tokens, top_k]` if given, in fp32 with one rounding.

    Unrouted slots are skipped, whatever their rows and weights hold.
    """
    need_tensor("moe_unpermute", "rows", rows, ("tokens * top_k", "hidden"))
    _need_routing("moe_unpermute", routing)
    if weights is not None:
        need_tensor("moe_unpermute", "weights", weights, ("tokens", "top_k"))
    return unpermute_rows(rows, routing.slots, routing.order, weights)


def _need_routing(op: str, routing: Routing) -> None:
    if not isinstance(routing, Routing):
        raise TypeError(f"{op}: routing must come from moe_sort, not be a {type(routing).__name__}")
