"""The op beneath `ExpertParallel.dispatch`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.blocks.references import FLOATS, INDICES
from opreg.distributed import blocks
from opreg.distributed.agreement import Call, carries_payload
from opreg.distributed.channel import Channel, channel_named, is_capturing
from opreg.distributed.checks import (
    INDEX_LIMIT,
    check_device,
    check_sendable,
    check_tensor,
)
from opreg.distributed.collective import define, like, size_of
from opreg.distributed.endpoint import endpoints
from opreg.distributed.route import Counts, Route, dispatch_backward, go_out
from opreg.operators.moe.permute import permute_rows
from opreg.operators.moe.sort import sort_slots

BAD_IDS = ("topk_ids has an id that is out of range", "topk_ids repeats an expert within a token")


@carries_payload
def dispatch(
    x: Any,
    ids: Any,
    group: str,
    ranks: int,
    experts: int,
    max_tokens: int,
    key: int,
    check: bool,
    tracked: bool,
) -> list[Tensor]:
    """The experts' rows, their tally by expert, their `Route` and, across ranks, their labels.

    `max_tokens` is 0 in exact mode. Only static mode has an endpoint, and so a `key`.
    """
    channel, local = channel_named(group), experts // ranks
    capturing = is_capturing(x)
    with Call(channel, "dispatch", not capturing and (check or not max_tokens), x) as call:
        _check(channel, x, ids, max_tokens, capturing)
        if tracked and x.dtype not in FLOATS:
            raise TypeError(f"x of {x.dtype} can have no gradient: detach it")
        # One rank sorts straight into the experts' order.
        buckets, width = (ranks, local) if group else (experts, 1)
        order, slots, tally = sort_slots(ids, buckets, width, True)
        if not max_tokens:
            *send, unused, outside, repeated = tally.tolist()
            if outside or repeated:
                raise ValueError(_describe_bad_id(ids, experts))
            sources = order[:-unused] if unused else order
        if group:
            call.send, call.extent = None if max_tokens else send, ids.numel()
            call.terms = {
                "num_experts": experts,
                "max_tokens": max_tokens or None,
                "the object's number": endpoints[key].number if max_tokens else None,
                "the dtype of x": x.dtype,
                "the width of x": x.shape[1],
                "the device type": x.device.type,
                "top-k": ids.shape[1],
                "x.requires_grad": tracked,
            }
    capacity = max_tokens * min(ids.shape[1], local)
    if not group:
        if max_tokens:
            endpoints[key].note(tally[None, -2:])
            spare = capacity - ids.numel()
            sources = pad(order, (0, spare), value=-1) if spare else order
        return [permute_rows(x, slots, sources), tally, slots, sources]

    if max_tokens:
        sources = blocks.pick(order, blocks.positions(tally[:ranks], capacity))
        slots = blocks.invert(sources, ids.numel()).view(ids.shape)
        labels = _label(channel, ids, sources, local)
        labels, faults = blocks.exchange_with_status(channel, labels, tally[-2:])
        endpoints[key].note(faults)
    else:
        labels = channel.exchange(_label(channel, ids, sources, local), call.send, call.receive)
    origins, places, tally = sort_slots(labels[:, :1], local, ranks)
    counts = Counts(channel.calls, call.extent, call.send, call.receive)
    route = Route(slots, sources, places.view(-1), origins, counts.pack(x.device))
    if max_tokens:
        route = route._replace(origins=blocks.invert(route.places, len(origins)))
    return [go_out(channel, route, counts, permute_rows(x, slots, sources)), tally, *route, labels]


def _label(channel: Channel, ids: Tensor, sources: Tensor, local: int) -> Tensor:
    """Two int32 for each row: W * (its expert there) + this rank, and its slot. -1 if unused."""
    addresses = (ids.reshape(-1) % local * channel.ranks + channel.rank).int()
    return torch.stack((blocks.pick(addresses, sources), sources), 1)


def _check(channel: Channel, x: Any, ids: Any, max_tokens: int, capturing: bool) -> None:
    check_tensor("x", x, ("tokens", "hidden"), None)
    check_tensor("topk_ids", ids, ("tokens", "top_k"), INDICES)
    check_sendable("x", x, channel)
    check_device("topk_ids", ids, x.device)
    (tokens, hidden), (rows, top_k) = x.shape, ids.shape
    if rows != tokens:
        raise ValueError(f"x has {tokens} tokens, but topk_ids has {rows}")
    if not (hidden and top_k):
        raise ValueError(f"hidden and top_k must be positive, not {hidden} and {top_k}")
    if max_tokens and tokens > max_tokens:
        raise ValueError(f"x has {tokens} tokens, but max_tokens is {max_tokens}")
    if (max_tokens or tokens) * top_k * channel.ranks >= INDEX_LIMIT:
        raise ValueError("tokens * top_k * ranks must be below 2**31")
    if capturing and not max_tokens:
        raise RuntimeError("a graph can capture only static mode: set max_tokens")


def _describe_bad_id(ids: Tensor, experts: int) -> str:
    outside = ((ids < -1) | (ids >= experts)).nonzero()
    if len(outside):
        token, k = outside[0].tolist()
        return (
            f"{BAD_IDS[0]}: token {token} names expert {int(ids[token, k])}, "
            f"but there are {experts}, and only -1 means none"
        )
    ordered = ids.sort(1).values
    token, k = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).nonzero()[0].tolist()
    return f"{BAD_IDS[1]}: token {token} names expert {int(ordered[token, k])} twice"


def _fake(
    x: Any, ids: Any, group: str, ranks: int, experts: int, max_tokens: int, *_: object
) -> list[Tensor]:
    def indices(*shape: Any) -> Tensor:
        return like(x, shape, torch.int32)

    local, top_k, hidden = experts // ranks, size_of(ids, -1), size_of(x, -1)
    slots = indices(size_of(ids, 0), top_k)
    new_size = torch.library.get_ctx().new_dynamic_size
    sent = ranks * max_tokens * torch.sym_min(top_k, local) if max_tokens else new_size()
    if not group:
        return [like(x, (sent, hidden)), indices(local + 3), slots, indices(sent)]
    if max_tokens:
        held, counts = sent, like(x, (1,), torch.int64)
    else:
        held, counts = new_size(), torch.empty(2 + 2 * ranks, dtype=torch.int64, device="cpu")
    route = Route(slots, indices(sent), indices(held), indices(held), counts)
    return [like(x, (held, hidden)), indices(local + 1), *route, indices(held, 2)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, ctx.group, _, _, max_tokens, _, check, _ = inputs
    ctx.shape, ctx.check = () if x is None else x.shape, check or not max_tokens
    ctx.save_for_backward(*output[2:7])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    return dispatch_backward(ctx, grads[0]) if ctx.needs_input_grad[0] else None, *[None] * 8


dispatch_op = define(
    "ep_dispatch(Tensor? x, Tensor? ids, str group, int ranks, int experts, int max_tokens, "
    "SymInt key, bool check, bool tracked) -> Tensor[]",
    dispatch,
    _fake,
    _setup_context,
    _backward,
)
