"""Static mode's layout: a fixed block of rows for each rank. Nothing here reads a value."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.distributed.channel import Channel
from opreg.operators.table.take_rows import look_up


def positions(counts: Tensor, capacity: int) -> Tensor:
    """For each place in the blocks, its position among runs of `counts` laid end to end, or -1."""
    within = torch.arange(capacity, dtype=torch.int32, device=counts.device)
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    return torch.where(within < counts[:, None], starts[:, None] + within, -1).view(-1)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]` of a 1-D tensor, and -1 where the index is."""
    return look_up(values[:, None], index).view(-1).masked_fill_(index < 0, -1)


def invert(index: Tensor, size: int) -> Tensor:
    """Where each of `range(size)` occurs in `index`, or -1. Entries of -1 are passed over."""
    places = torch.arange(len(index), dtype=torch.int32, device=index.device)
    return places.new_full((size + 1,), -1).scatter_(0, index.long() % (size + 1), places)[:size]


def exchange_with_status(channel: Channel, labels: Tensor, status: Tensor) -> tuple[Tensor, Tensor]:
    """Exchange blocks of `labels[W * capacity, n]`, each with `status[n]` as one more row.

    Returns the labels that arrived, and every rank's status.
    """
    width = len(status)
    blocks = labels.view(channel.ranks, -1, width), status.expand(channel.ranks, 1, width)
    arrived = channel.exchange(torch.cat(blocks, 1))
    return arrived[:, :-1].reshape(-1, width).contiguous(), arrived[:, -1]
