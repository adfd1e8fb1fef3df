"""`moe_combine`: a combine with no handle, whose rows each name their token and its owner."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.distributed import blocks
from opreg.distributed.agreement import Call, carries_payload
from opreg.distributed.channel import Channel, Group, channel_named, is_capturing, name_of
from opreg.distributed.checks import (
    INDEX_LIMIT,
    UP_TO_FP32,
    check_choice,
    check_device,
    check_sendable,
    check_shape,
    check_tensor,
)
from opreg.distributed.collective import define, dense, like, runs_directly, size_of, wants_grad
from opreg.distributed.route import Counts, Route, combine_backward, come_home, save_for_combine
from opreg.distributed.transport import TRANSPORTS, check_punctual, put_and_sum, window_for
from opreg.operators.moe.sort import sort_slots
from opreg.operators.moe.unpermute import unpermute_rows

_ARGUMENTS = {
    "expand_x": (("rows", "hidden"), UP_TO_FP32),
    "assist_info": (("rows", "3"), (torch.int32,)),
    "recv_counts": (("1",), (torch.int32,)),
    "expert_scales": (("tokens", "top_k"), (torch.float32,)),
}


def moe_combine(
    expand_x: Tensor,
    assist_info: Tensor,
    recv_counts: Tensor,
    expert_scales: Tensor,
    group: Group = None,
    *,
    transport: str = "collective",
) -> Tensor:
    """Send the experts' outputs to their tokens' ranks, and sum them there in fp32.

    Args:
        expand_x: [A, H] fp16, bf16 or fp32. Rows past the live ones may hold anything.
        assist_info: [A, 3] int32: the rank that owns each row's token, the token there, and k.
        recv_counts: [1] int32: how many leading rows are live.
        expert_scales: [T, K] fp32: the weights of this rank's tokens.
        group: a process group or its name. By default the world, or else one rank.
        transport: "collective" or "one_sided".

    Returns [T, H] in the dtype of `expand_x`. A slot that no rank sends counts as zero.
    """
    name = name_of(group)
    tensors: tuple[Any, ...] = expand_x, assist_info, recv_counts, expert_scales
    tracked = wants_grad(expand_x), wants_grad(expert_scales)
    # Found here, because a compiler may lay an op's arguments out otherwise than the caller did.
    strided = [
        label
        for label, tensor in zip(_ARGUMENTS, tensors)
        if dense(tensor) is not None and not tensor.is_contiguous()
    ]
    settings: tuple[Any, ...] = name, str(transport), " and ".join(strided), *tracked
    if runs_directly(expand_x, name, tracked[0] or tracked[1]):
        return _moe_combine(*tensors, *settings)[0]
    return _moe_combine_op(*[dense(tensor) for tensor in tensors], *settings)[0]


@carries_payload
def _moe_combine(
    rows: Any,
    triples: Any,
    live: Any,
    scales: Any,
    group: str,
    transport: str,
    strided: str,
    rows_tracked: bool,
    scales_tracked: bool,
) -> list[Tensor]:
    """The sum and, for a backward pass, the `Route` and then the rows that came home."""
    channel = channel_named(group)
    if is_capturing(rows):
        raise RuntimeError("moe_combine reads its counts: capture ExpertParallel's static mode")
    with Call(channel, "moe_combine", near=rows) as call:
        _check(channel, rows, triples, live, scales, transport)
        if strided:
            raise ValueError(f"{strided} must be contiguous")
        addresses = _addresses(channel, triples, live, scales.shape[1])
        call.extent = scales.numel()
        if group:
            order, origins, tally = sort_slots(addresses[0, :, None], channel.ranks)
            *call.send, dead = tally.tolist()
            call.terms = {
                "the dtype of expand_x": rows.dtype,
                "the width of expand_x": rows.shape[1],
                "the device type": rows.device.type,
                "top-k": scales.shape[1],
                "transport": transport,
                "expand_x.requires_grad": rows_tracked,
                "expert_scales.requires_grad": scales_tracked,
            }
    keep = rows_tracked or scales_tracked
    if not group:
        sources = addresses[1].clone()
        route = Route(_slots_of(channel, sources, [len(sources)], scales), sources)
        out = unpermute_rows(rows, route.slots, sources, scales)
        return [out, *route[:2]] if keep else [out]

    # A route is named as dispatch sees it, so what is sent here is what it would have received.
    counts = Counts(channel.calls, call.extent, send=call.receive, receive=call.send)
    places = order[: len(order) - dead]
    sources = channel.exchange(addresses[1][places], call.send, call.receive)
    slots = _slots_of(channel, sources, call.receive, scales)
    route = Route(slots, sources, places, origins.view(-1), counts.pack(rows.device))
    if transport == "collective":
        returned = come_home(channel, route, counts, rows)
        out = unpermute_rows(returned, slots, sources, scales)
    else:
        window = window_for(channel, channel.windows, rows, counts.extent)
        out, returned = put_and_sum(window, rows, addresses, route, scales, keep)
        check_punctual(channel, "moe_combine", window)
    return [out, *route, returned] if keep else [out]


def _check(
    channel: Channel, rows: Any, triples: Any, live: Any, scales: Any, transport: str
) -> None:
    check_choice("transport", transport, TRANSPORTS)
    for (name, (axes, dtypes)), tensor in zip(_ARGUMENTS.items(), (rows, triples, live, scales)):
        check_tensor(name, tensor, axes, dtypes)
        check_device(name, tensor, rows.device)
    check_sendable("expand_x", rows, channel)
    check_shape("assist_info", triples, (len(rows), 3))
    check_shape("recv_counts", live, (1,))
    hidden, top_k = rows.shape[1], scales.shape[1]
    if not (hidden and top_k):
        raise ValueError(f"hidden and top_k must be positive, not {hidden} and {top_k}")


def _addresses(channel: Channel, triples: Tensor, live: Tensor, top_k: int) -> Tensor:
    """Each row's owner, and below that its slot there. Both are -1 for a dead row."""
    owners, tokens, ks = triples.unbind(1)
    is_live = torch.arange(len(triples), device=triples.device) < live
    outside = (owners >= channel.ranks) | (tokens >= (INDEX_LIMIT - 1) // top_k) | (ks >= top_k)
    outside = (outside | (triples < 0).any(1)) & is_live
    count, any_outside = torch.cat((live, outside.any()[None])).tolist()
    if not 0 <= count <= len(triples):
        raise ValueError(f"recv_counts is {count}, but expand_x has {len(triples)} rows")
    if any_outside:
        row = int(outside.nonzero()[0])
        raise ValueError(
            f"assist_info[{row}] is {tuple(triples[row].tolist())}, which is out of range "
            f"for {channel.ranks} ranks and top-{top_k}"
        )
    return torch.where(is_live, torch.stack((owners, tokens * top_k + ks)), -1)


def _slots_of(channel: Channel, sources: Tensor, receive: Any, scales: Tensor) -> Tensor:
    """The row that fills each slot. Only its owner can tell that a slot is unknown or repeated."""
    (tokens, top_k), size = scales.shape, scales.numel()
    with Call(channel, "moe_combine") as call:
        known = torch.where(sources < size, sources, -1)
        slots = blocks.invert(known, size)
        if (slots >= 0).sum() != (sources >= 0).sum():
            senders = [rank for rank, count in enumerate(receive) for _ in range(count)]
            owner, first_sender = channel.name_rank(channel.rank), dict[int, int]()
            for call.culprit, slot in zip(senders, sources.tolist()):
                triple = channel.rank, *divmod(slot, top_k)
                if slot >= size:
                    raise ValueError(
                        f"assist_info has {triple}, which is out of range: "
                        f"{owner} has {tokens} tokens"
                    )
                if slot in first_sender:
                    other = channel.name_rank(first_sender[slot])
                    raise ValueError(f"assist_info repeats {triple}, which {other} already sends")
                if slot >= 0:
                    first_sender[slot] = call.culprit
    return slots.view(tokens, top_k)


def _fake(
    rows: Any, triples: Any, live: Any, scales: Any, group: str, *settings: Any
) -> list[Tensor]:
    def indices(*shape: Any) -> Tensor:
        return like(rows, shape, torch.int32)

    held, hidden = size_of(rows, 0), size_of(rows, -1)
    out = like(rows, (size_of(scales, 0), hidden))
    slots = indices(size_of(scales, 0), size_of(scales, -1))
    if not any(settings[-2:]):
        return [out]
    if not group:
        return [out, slots, indices(held)]
    new_size = torch.library.get_ctx().new_dynamic_size
    counts = torch.empty(new_size(min=4), dtype=torch.int64, device="cpu")
    home = new_size()
    route = Route(slots, indices(home), indices(new_size()), indices(held), counts)
    return [out, *route, like(rows, (home, hidden))]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    rows, _, _, scales, group, *_ = inputs
    ctx.mark_non_differentiable(*output[1:])
    returned = output[-1] if group or rows is None else rows
    save_for_combine(ctx, rows, scales, returned, Route(*output[1:6]), group, True)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    grad_rows, grad_scales = combine_backward(ctx, grads[0])
    return grad_rows, None, None, grad_scales, *[None] * 5


_moe_combine_op = define(
    "moe_combine(Tensor? expand_x, Tensor? assist_info, Tensor? recv_counts, "
    "Tensor? expert_scales, str group, str transport, str strided, bool x_tracked, "
    "bool scales_tracked) -> Tensor[]",
    _moe_combine,
    _fake,
    _setup_context,
    _backward,
    capturable=False,
)
