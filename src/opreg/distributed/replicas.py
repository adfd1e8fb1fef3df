"""Shards that several ranks hold: a wrapper's group has more ranks than the table's or experts'.

Ranks with the same place in their own groups are replicas. They talk through the wrapper's group,
since making a group for them would need every process to take part.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn

from opreg.core.torch_private import after_backward
from opreg.distributed.agreement import Call
from opreg.distributed.channel import Channel
from opreg.distributed.layout import Layout, layouts, parameter_shards_of

PIECE = 2**26  # bytes of a shard that travel at once
_NONE, _DENSE = -2, -1  # in place of a sparse gradient's number of rows

_changed: WeakSet[nn.Module] = WeakSet()  # whose gradients may now differ between replicas


def make_equal(channel: Channel, layout: Layout, shard: Tensor, overwrite: bool) -> None:
    """Give each replica the first one's shard, as DDP does, or else check that it has it."""
    places = [place for (place,) in channel.gather([_place(layout)], shard.device)]
    peers = _peers(channel, places)
    data = shard.contiguous().view(-1).view(torch.uint8)
    with Call(channel, "DistributedDataParallel") as call:
        call.extent = len(data)
    equal = True
    for start in range(0, call.extent, PIECE):
        piece = data[start : start + PIECE]
        copies = len(peers) if channel.rank == peers[0] else 0
        send = _splits(channel, peers, [len(piece)] * copies)
        receive = _splits(channel, peers, [len(piece)])
        first = channel.exchange(channel.sendable(piece).repeat(copies), send, receive)
        if overwrite:
            piece.copy_(first)
        else:
            equal &= torch.equal(piece, first.to(piece.device))
    if overwrite and not shard.is_contiguous():
        shard.copy_(data.view(shard.dtype).view(shard.shape))
    with Call(channel, "DistributedDataParallel"):
        if not equal:
            raise ValueError(
                f"an ignored shard of an EngramEmbedding or of ExpertParallel's experts differs "
                f"from its replica on {channel.name_rank(peers[0])}: make them equal, or do not "
                "tell DDP to ignore it"
            )


def average_after_backward(
    channel: Channel, modules: Sequence[ref[nn.Module]], changed: nn.Module
) -> None:
    """Not at once, since one rank may skip an expert that another runs."""
    _changed.add(changed)
    after_backward(partial(_average, channel, modules))


@torch.no_grad()
def _average(channel: Channel, references: Sequence[ref[nn.Module]]) -> None:
    """A mean leaves what earlier passes have accumulated as it is."""
    if not _changed:
        return
    modules = [module for each in references if (module := each()) is not None]
    shards = {shard: module for module in modules for shard in parameter_shards_of(module)}
    own = [
        number
        for shard, module in shards.items()
        for number in (module in _changed, _place(layouts[module]), _rows(shard))
    ]
    if not any(own[::3]):
        return
    _changed.difference_update(modules)
    with Call(channel, "averaging over replicas") as call:
        call.terms = {"the number of shards": len(shards)}
    reports = channel.gather(own)
    for index, shard in enumerate(shards):
        changed, places, rows = zip(*(report[3 * index : 3 * index + 3] for report in reports))
        if any(changed) and max(rows) > _NONE:
            peers = _peers(channel, places)
            counts = [max(rows[peer], 0) for peer in peers]
            if _DENSE in rows:
                mean = _dense_mean(channel, peers, shard)
            else:
                mean = _sparse_mean(channel, peers, shard, counts)
            if any(rows[peer] != _NONE for peer in peers):
                shard.grad = mean.to(shard.device)


def _rows(shard: Tensor) -> int:
    if shard.grad is None or not shard.grad.is_sparse:
        return _NONE if shard.grad is None else _DENSE
    shard.grad = shard.grad.coalesce()
    return len(shard.grad.values())


def _dense_mean(channel: Channel, peers: list[int], shard: Tensor) -> Tensor:
    """Each replica averages one part, and sends it to the others."""
    grad = torch.zeros_like(shard) if shard.grad is None else shard.grad.to_dense()
    flat = channel.sendable(grad.reshape(-1))
    sizes = [len(part) for part in flat.tensor_split(len(peers))]
    size = sizes[peers.index(channel.rank)]
    parts, mine = _splits(channel, peers, sizes), _splits(channel, peers, [size] * len(peers))
    mean = channel.exchange(flat, parts, mine).view(len(peers), size).mean(0)
    return grad.copy_(channel.exchange(mean.repeat(len(peers)), mine, parts).view(shard.shape))


def _sparse_mean(channel: Channel, peers: list[int], shard: Tensor, counts: list[int]) -> Tensor:
    if shard.grad is None:
        entries, values = shard.new_empty(0, dtype=torch.int64), shard[:0]
    else:
        entries, values = shard.grad.indices()[0], shard.grad.values()
    splits = _splits(channel, peers, [len(entries)] * len(peers)), _splits(channel, peers, counts)
    entries, values = (
        channel.exchange(torch.cat([channel.sendable(each)] * len(peers)), *splits)
        for each in (entries, values)
    )
    unique, positions = entries.unique(return_inverse=True)
    sums = values.new_zeros((len(unique), *shard.shape[1:]), dtype=torch.float32)
    # A replica at a time, as each names a row once. So all replicas round alike.
    for where, rows in zip(positions.split(counts), values.split(counts)):
        sums.index_add_(0, where, rows.float())
    with torch.sparse.check_sparse_tensor_invariants(False):
        means = (sums / len(peers)).to(shard.dtype)
        return torch.sparse_coo_tensor(unique[None], means, shard.shape, is_coalesced=True)


def _place(layout: Layout) -> int:
    return layout.channel.ranks << 32 | layout.channel.rank


def _peers(channel: Channel, places: Sequence[int]) -> list[int]:
    return [rank for rank, place in enumerate(places) if place == places[channel.rank]]


def _splits(channel: Channel, peers: list[int], counts: list[int]) -> list[int]:
    by_rank = dict(zip(peers, counts))
    return [by_rank.get(rank, 0) for rank in range(channel.ranks)]
