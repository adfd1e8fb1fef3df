"""Fetching rows of a sharded table: ask their owners, who gather them and send them back."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opreg.blocks.references import INDICES, rows_or_zeros
from opreg.core.torch_private import is_transforming
from opreg.distributed import blocks
from opreg.distributed.agreement import Call, carries_payload
from opreg.distributed.channel import channel_named, is_capturing
from opreg.distributed.checks import check_device, check_sendable, check_tensor
from opreg.distributed.collective import define, like, size_of
from opreg.distributed.endpoint import endpoints
from opreg.operators.moe.sort import sort_slots
from opreg.operators.table.take_rows import look_up

BAD_INDEX = "an index is out of range"
REQUEST = (
    "Tensor? table, Tensor? indices, str group, int ranks, int max_tokens, bool train, "
    "SymInt key, SymInt rows, SymInt total, bool host, bool strict, bool prompt, bool static, "
    "bool check, bool tracked, str refusal"
)


class PendingFetch:
    """Rows that are on their way."""

    def __init__(
        self, rows: Tensor, slots: Tensor | None = None, work: dist.Work | None = None
    ) -> None:
        self._rows, self._slots, self._work = rows, slots, work
        self.done = False

    def wait(self) -> Tensor:
        """The rows, in the order of the request. Later calls return the same tensor."""
        if self._work is not None:
            self._work.wait()
        if self._slots is not None:
            self._rows = look_up(self._rows, self._slots)
        self._slots, self._work, self.done = None, None, True
        return self._rows


@carries_payload
def start_fetch(
    table: Any,
    indices: Any,
    group: str,
    ranks: int,
    max_tokens: int,
    train: bool,
    key: int,
    rows: int,
    total: int,
    host: bool,
    strict: bool,
    prompt: bool,
    static: bool,
    check: bool,
    tracked: bool,
    refusal: str,
    wait: bool = False,
) -> tuple[PendingFetch, list[Tensor]]:
    """The rows, and with `train` the tensors of their `FetchContext`.

    Each rank owns `rows` of the `total`. `refusal` is what the caller found wrong, if anything.
    """
    channel, endpoint = channel_named(group), endpoints[key]
    capturing = is_capturing(indices)
    static = static or capturing
    checked = not capturing and (check or not static)
    with Call(channel, "fetch", checked, indices) as call:
        if refusal:
            raise RuntimeError(refusal)
        if endpoint.pending and not all(fetch.done for fetch in endpoint.pending):
            raise RuntimeError("an earlier fetch_async is pending: call its wait() first")
        check_tensor("indices", indices, ("tokens",), INDICES)
        check_sendable("indices", indices, channel)
        if not host:
            check_device("indices", indices, table.device)
        elif capturing:
            raise RuntimeError("a graph cannot capture a fetch from host storage")
        _check_length(len(indices), max_tokens, train or (static and bool(group)))
        if strict and prompt and checked and not group and is_transforming():
            # `vmap` reads no value on the host, so PyTorch's own lookup makes the check.
            torch.embedding(indices.new_empty(1, 1).expand(total, 1), indices.clamp(min=0))
            strict = False
        beyond = (indices >= total).sum(0, True, dtype=torch.int32) if strict else None
        if beyond is not None and (not static or (prompt and checked)) and beyond.item():
            raise ValueError(f"{BAD_INDEX}: {int(indices.max())}, in a table of {total} rows")
        if total < ranks * rows:
            indices = indices.masked_fill(indices >= total, -1)
        if group or train:
            perm, slots, tally = sort_slots(indices[:, None], ranks, rows)
        if group:
            call.send = None if static else tally.tolist()[:ranks]
            call.terms = {
                "the buffer's number": endpoint.number,
                "the table's dtype": table.dtype,
                "the device type": indices.device.type,
                "training": train,
                "requires_grad": tracked,
            }
    if not group:
        if beyond is not None and static:
            endpoint.note(beyond[None])
        fetch = PendingFetch(_gather(table, indices, host))
        if not train:
            return fetch, []
        requests = torch.where((indices >= 0) & (indices < total), indices, -1).int()
        entries = _padded(requests[perm], max_tokens)
        return fetch, [perm, tally[:1], tally[:1].clone(), entries, tally[:1].clone(), requests]

    local, send_counts = (indices % rows).int(), tally[:ranks]
    if static:
        sources = blocks.pick(perm, blocks.positions(send_counts, max_tokens))
        slots = blocks.invert(sources, len(indices))
        status = tally.new_zeros(1) if beyond is None else beyond
        asked, faults = blocks.exchange_with_status(channel, blocks.pick(local, sources), status)
        if strict:
            endpoint.note(faults)
    else:
        asked = channel.exchange(local[perm[: sum(call.send or ())]], call.send, call.receive)
    asked = asked.view(-1)
    answer = _gather(table, asked, host)
    arrived, work = channel.start_exchange(answer, call.receive, call.send, wait)
    fetch = PendingFetch(arrived, slots.view(-1), work)
    if not train:
        return fetch, []
    if static:
        recv_counts = (asked.view(ranks, -1) >= 0).sum(1, dtype=torch.int32)
        entries = asked[sort_slots(asked[:, None], 1, rows)[0]]
    else:
        recv_counts = asked.new_tensor(call.receive)
        entries = _padded(asked, ranks * max_tokens)
    num_recv = recv_counts.sum(0, True, dtype=torch.int32)
    receipt = asked.new_full((1,), channel.calls % 2**31)
    return fetch, [perm, send_counts, recv_counts, entries, num_recv, receipt]


def _check_length(tokens: int, max_tokens: int, needs_bound: bool) -> None:
    if needs_bound and not max_tokens:
        raise ValueError("training and graph capture need a buffer with max_tokens")
    if max_tokens and tokens > max_tokens:
        raise ValueError(f"there are {tokens} indices, but max_tokens is {max_tokens}")


def _padded(entries: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(entries, (0, size - len(entries)), value=-1)


def _gather(table: Tensor, index: Tensor, host: bool) -> Tensor:
    """The rows at `index`, on its device. Those outside the table are zero."""
    if is_transforming():  # `look_up` would leave out the derivative
        return rows_or_zeros(table, index.to(table.device)).to(index.device)
    if not host or index.is_cpu:
        return look_up(table, index)
    shape = len(index), table.shape[1]
    if not len(table):
        return table.new_zeros(shape, device=index.device)
    inside = index.clamp(0, len(table) - 1)
    # PyTorch's pool of pinned memory does not reuse a block until its copy has ended.
    staging = torch.empty(shape, dtype=table.dtype, device="cpu", pin_memory=True)
    torch.index_select(table, 0, inside.cpu(), out=staging)
    return staging.to(index.device, non_blocking=True).masked_fill_((inside != index)[:, None], 0)


def fetch(*request: Any) -> list[Tensor]:
    pending, context = start_fetch(*request, wait=True)  # type: ignore[misc]
    return [pending.wait(), *context]


def fake_fetch(
    table: Any, indices: Any, group: str, ranks: int, max_tokens: int, train: bool, *_: object
) -> list[Tensor]:
    tokens = 1 if indices is None else indices.numel()
    dtype = torch.float32 if table is None else table.dtype
    rows = like(table if indices is None else indices, (tokens, size_of(table, -1)), dtype)
    sizes = (tokens, ranks, ranks, ranks * max_tokens, 1, 1 if group else tokens) if train else ()
    return [rows, *(like(rows, (size,), torch.int32) for size in sizes)]


fetch_op = define(f"engram_fetch({REQUEST}) -> Tensor[]", fetch, fake_fetch)
