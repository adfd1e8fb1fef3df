"""The way between tokens and experts, and the two journeys along it.

Rows leave home sorted by rank, and are put in the experts' order once they have arrived. Dispatch
and combine's gradient go out. Combine and dispatch's gradient come home.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.distributed.agreement import Call, carries_payload
from opreg.distributed.channel import Channel, Splits, channel_named, is_capturing
from opreg.distributed.collective import define, runs_directly
from opreg.operators.moe.unpermute import unpermute_backward, unpermute_rows
from opreg.operators.table.take_rows import look_up

ROUTE = "Tensor? slots, Tensor? sources, Tensor? places, Tensor? origins, Tensor? counts"


class Counts(NamedTuple):
    """What the ranks settled in a route's header. Static mode has no splits."""

    number: int  # of the call that made the route
    extent: int  # the most slots, T * K, of any rank
    send: Splits = None
    receive: Splits = None

    def pack(self, device: torch.device) -> Tensor:
        """A graph carries only tensors. This one is on the host, unless that would bar capture."""
        if self.send is None or self.receive is None:
            return torch.full((1,), self.number, device=device)
        return torch.tensor([self.number, self.extent, *self.send, *self.receive], device="cpu")

    @staticmethod
    def unpack(counts: Tensor | None, checked: bool) -> Counts:
        if counts is None or len(counts) == 1:
            return Counts(int(counts) if checked and counts is not None else 0, 0)
        number, extent, *splits = counts.tolist()
        return Counts(number, extent, splits[: len(splits) // 2], splits[len(splits) // 2 :])


class Route(NamedTuple):
    """-1 marks what is unused. One rank needs only the first two: its rows go nowhere."""

    slots: Tensor  # [T, K]: the row in which each slot leaves
    sources: Tensor  # the slot, K * token + k, of each row that leaves
    places: Any = None  # the experts' row of each row that arrives
    origins: Any = None  # the row that arrives of each of the experts' rows
    counts: Any = None  # packed `Counts`


def go_out(channel: Channel, route: Route, counts: Counts, rows: Tensor) -> Tensor:
    """From the order of `sources` to the experts' order."""
    if route.origins is None:
        return rows
    return look_up(channel.exchange(rows, counts.send, counts.receive), route.origins)


def come_home(channel: Channel, route: Route, counts: Counts, rows: Tensor) -> Tensor:
    """From the experts' order to that of `sources`."""
    if route.places is None:
        return rows
    return channel.exchange(look_up(rows, route.places), counts.receive, counts.send)


def _agree(channel: Channel, name: str, route: Route, grad: Tensor, check: bool) -> Counts:
    """A rank that leaves out a backward pass must not pair its next call with this one."""
    checked = check and not channel.alone and not is_capturing(grad)
    counts = Counts.unpack(route.counts, checked)
    with Call(channel, name, checked, grad) as call:
        call.terms = {"the forward call's number": counts.number, "the dtype": grad.dtype}
    return counts


@carries_payload
def _dispatch_backward(
    grad: Tensor, shape: Sequence[int], group: str, check: bool, *tensors: Tensor
) -> Tensor:
    channel, route = channel_named(group), Route(*tensors)
    counts = _agree(channel, "dispatch's backward", route, grad, check)
    returned = come_home(channel, route, counts, grad)
    return unpermute_rows(returned, route.slots, route.sources, None)


@carries_payload
def _combine_backward(
    grad: Tensor,
    returned: Tensor,
    weights: Tensor,
    shape: Sequence[int],
    sends: bool,
    group: str,
    check: bool,
    *tensors: Tensor,
) -> tuple[Tensor, Tensor]:
    channel, route = channel_named(group), Route(*tensors)
    rows, grad_weights = unpermute_backward(grad, returned, route.slots, route.sources, weights)
    if not sends:
        return grad.new_empty(0), grad_weights
    counts = _agree(channel, "combine's backward", route, grad, check)
    return go_out(channel, route, counts, rows), grad_weights


def _fake_combine_backward(
    grad: Tensor, returned: Tensor, weights: Tensor, shape: Sequence[int], sends: bool, *_: object
) -> tuple[Tensor, Tensor]:
    return grad.new_empty(shape if sends else 0), weights.new_empty(weights.shape)


_dispatch_backward_op = define(
    f"ep_dispatch_backward(Tensor grad, SymInt[] shape, str group, bool check, {ROUTE}) -> Tensor",
    _dispatch_backward,
    lambda grad, shape, *_: grad.new_empty(shape),
)
_combine_backward_op = define(
    "ep_combine_backward(Tensor grad, Tensor returned, Tensor weights, SymInt[] shape, "
    f"bool sends, str group, bool check, {ROUTE}) -> (Tensor, Tensor)",
    _combine_backward,
    _fake_combine_backward,
)


def dispatch_backward(ctx: Any, grad: Tensor) -> Tensor:
    """`ctx` has saved a route, and has the `shape` of x, `group` and `check`."""
    run = _dispatch_backward if runs_directly(grad) else _dispatch_backward_op
    return run(grad, ctx.shape, ctx.group, ctx.check, *Route(*ctx.saved_tensors))


def save_for_combine(
    ctx: Any, rows: Any, weights: Any, returned: Tensor, route: Route, group: str, check: bool
) -> None:
    ctx.save_for_backward(returned, weights, *route)
    ctx.shape, ctx.group, ctx.check = () if rows is None else rows.shape, group, check
    ctx.sends = rows is not None and rows.requires_grad
    ctx.set_materialize_grads(False)  # or zeros as large as `returned` would be made for it


def combine_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the experts' rows and of the weights."""
    returned, weights, *route = ctx.saved_tensors
    if weights is None:  # only in tracing, of a call that will be refused
        return returned.new_zeros(ctx.shape), None
    if grad is None:
        grad = returned.new_zeros((len(weights), returned.shape[1]))
    run = _combine_backward if runs_directly(grad) else _combine_backward_op
    grads = run(grad, returned, weights, ctx.shape, ctx.sends, ctx.group, ctx.check, *route)
    return grads[0] if ctx.sends else None, grads[1]
