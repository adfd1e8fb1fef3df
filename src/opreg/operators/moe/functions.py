"""An MoE layer's steps on one device: sort the tokens by expert, permute them, and bring them back.

A *slot* is one of a token's top-k choices. `slots[token, k]` is the row that it was sorted to, and
`sources[row]` is the slot, counted flat, that the row came from.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.blocks.references import INDICES, adjacent, need_tensor
from opreg.operators.moe import reference
from opreg.runtime.direct.library import define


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


def sort_slots(
    ids: Tensor, buckets: int, width: int = 1, checked: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`Routing`'s order and slots for the key `id // width`, and the count in each bucket.

    One more count follows, of the ids outside the buckets. If `checked` there are three: ids of -1,
    other ids outside, and ids that repeat one of their token's, which are left unrouted too.
    """
    return _sort(ids.contiguous(), buckets, width, checked)


def permute_rows(x: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    """One row for each source: its token if that slot points back to the row, or else zeros."""
    return _permute(adjacent(x), slots.contiguous(), sources.contiguous())


def unpermute_rows(
    rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor | None = None
) -> Tensor:
    weights = None if weights is None else weights.contiguous()
    return _unpermute(adjacent(rows), slots.contiguous(), sources.contiguous(), weights)


def unpermute_backward(
    grad: Tensor, rows: Tensor, slots: Tensor, sources: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `unpermute_rows` for its rows and its weights, in one pass."""
    maps = (slots.contiguous(), sources.contiguous(), weights.contiguous())
    return _unpermute_backward(adjacent(grad), adjacent(rows), *maps)


def _save_all(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _save_maps(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _permute_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return unpermute_rows(grad, *ctx.saved_tensors), None, None


def _save_for_unpermute(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    rows, *maps, weights = inputs
    ctx.save_for_backward(None if weights is None else rows, *maps, weights)


def _unpermute_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, slots, sources, weights = ctx.saved_tensors
    if weights is None:
        return permute_rows(grad, slots, sources), None, None, None
    grad_rows, grad_weights = unpermute_backward(grad, rows, slots, sources, weights)
    return grad_rows, None, None, grad_weights


def _second_gradient(ctx: Any, of_rows: Tensor, of_weights: Tensor) -> tuple[Tensor | None, ...]:
    grad, rows, slots, sources, weights = ctx.saved_tensors
    through_rows = unpermute_rows(of_rows, slots, sources, weights)
    through_weights = unpermute_rows(rows, slots, sources, of_weights)
    grad_rows, grad_weights = unpermute_backward(grad, of_rows, slots, sources, of_weights)
    return through_rows + through_weights, grad_rows, None, None, grad_weights


_MAPS = "Tensor slots, Tensor sources"
_sort = define(
    "moe_sort(Tensor ids, SymInt buckets, SymInt width, bool checked) -> (Tensor, Tensor, Tensor)",
    reference.sort,
    reference.sort_fake,
)
_permute = define(
    f"moe_permute(Tensor x, {_MAPS}) -> Tensor",
    reference.permute,
    reference.permute_fake,
    _save_maps,
    _permute_gradient,
    "_h -> _h",
)
_unpermute = define(
    f"moe_unpermute(Tensor rows, {_MAPS}, Tensor? weights) -> Tensor",
    reference.unpermute,
    reference.unpermute_fake,
    _save_for_unpermute,
    _unpermute_gradient,
)
_unpermute_backward = define(
    f"moe_unpermute_backward(Tensor grad, Tensor rows, {_MAPS}, Tensor weights)"
    " -> (Tensor, Tensor)",
    reference.unpermute_backward,
    reference.unpermute_backward_fake,
    _save_all,
    _second_gradient,
)
