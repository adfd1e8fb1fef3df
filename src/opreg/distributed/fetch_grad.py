"""A fetch's backward pass: a stateless op, whose outputs have fixed sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.torch_private import is_transforming
from opreg.distributed import blocks
from opreg.distributed.agreement import Call, carries_payload
from opreg.distributed.channel import Group, channel_named, is_capturing, is_one_rank, name_of
from opreg.distributed.checks import check_device, check_shape, check_tensor
from opreg.distributed.collective import define, dense, like, runs_directly, size_of
from opreg.operators.table.merge_rows.ops import sum_by_id
from opreg.operators.table.take_rows import look_up


class FetchContext(NamedTuple):
    """All that the backward pass needs of one `fetch_train`. The tensors are int32."""

    perm: Tensor  # [T]: the position of each request, once they are bucketed by owner
    send_counts: Tensor  # [W]: requests to each rank
    recv_counts: Tensor  # [W]: requests from each rank
    recv_local_entry: Tensor  # [W * C]: the rows asked of this rank, and then -1
    num_recv: Tensor  # [1]: how many those are
    receipt: Tensor  # across ranks the fetch's number, and on one rank the requests themselves
    group: str
    rows: int
    hidden: int
    dtype: torch.dtype
    static: bool


def engram_fetch_grad(
    grad: Tensor, ctx: FetchContext, group: Group = None, *, check: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Send `grad[T, H]` to the rows' owners, who sum the gradients of each row in fp32.

    Returns `grad_unique[W * C, H]`, the ascending rows `unique_local_entry[W * C]` and
    `num_unique[1]`. Past that count, gradients are 0 and rows are -1. `check=False` leaves out the
    header.
    """
    name = name_of(group)
    if isinstance(ctx, FetchContext) and ctx.group != name:
        # One rank's group is "" when it comes as an object, and keeps its name otherwise.
        name = ctx.group if is_one_rank(name) and is_one_rank(ctx.group) else name
    return fetch_grad(grad, ctx, name, check, "")


def fetch_grad(
    grad: Any, ctx: Any, group: str, check: bool, refusal: str
) -> tuple[Tensor, Tensor, Tensor]:
    context: tuple[Any, ...]
    if isinstance(ctx, FetchContext) and ctx.group == group:
        context = ctx.perm, ctx.send_counts, ctx.recv_counts, ctx.recv_local_entry
        context += ctx.receipt, ctx.rows, ctx.hidden, ctx.dtype, ctx.static
    else:
        context = None, None, None, None, None, 0, 0, torch.float32, False
    rest: tuple[Any, ...] = *context, group, bool(check), refusal
    if runs_directly(grad):
        return _fetch_grad(grad, *rest)
    grad = None if dense(grad) is None else grad.detach()
    return _fetch_grad_op(grad, *rest)


@carries_payload
def _fetch_grad(
    grad: Any,
    perm: Any,
    send_counts: Any,
    recv_counts: Any,
    entries: Any,
    receipt: Any,
    rows: int,
    hidden: int,
    dtype: torch.dtype,
    static: bool,
    group: str,
    check: bool,
    refusal: str,
) -> tuple[Tensor, Tensor, Tensor]:
    channel = channel_named(group)
    capturing = bool(group) and is_capturing(grad)
    with Call(channel, "fetch_grad", check and not capturing, grad) as call:
        if refusal:
            raise RuntimeError(refusal)
        if perm is None:
            raise TypeError("ctx must come from a fetch_train on this group")
        check_tensor("grad", grad, ("tokens", "hidden"), (dtype,))
        check_shape("grad", grad, (perm.shape[0], hidden))
        check_device("grad", grad, perm.device)
        if grad.requires_grad and is_transforming():
            raise RuntimeError("it has no derivative with respect to grad: detach that")
        if call.exchanges:
            call.terms = {"the number of the context's fetch": int(receipt)}
    size = entries.shape[0]
    if not group:
        return sum_by_id(grad, receipt, rows, size)
    if static or capturing:
        capacity = size // channel.ranks
        sources = blocks.pick(perm, blocks.positions(send_counts, capacity))
        arrived = channel.exchange(look_up(grad, sources))
        entries = blocks.pick(entries, blocks.positions(recv_counts, capacity))
    else:
        send, receive = torch.stack((send_counts, recv_counts)).tolist()
        arrived = channel.exchange(look_up(grad, perm[: sum(send)]), send, receive)
    return sum_by_id(arrived, entries[: len(arrived)], rows, size)


def _fake(grad: Any, *context: Any) -> tuple[Tensor, Tensor, Tensor]:
    size = size_of(context[3], 0)
    sums = like(grad, (size, size_of(grad, -1)))
    return sums, like(grad, (size,), torch.int32), like(grad, (1,), torch.int32)


_fetch_grad_op = define(
    "engram_fetch_grad(Tensor? grad, Tensor? perm, Tensor? send_counts, Tensor? recv_counts, "
    "Tensor? recv_local_entry, Tensor? receipt, SymInt rows, SymInt hidden, ScalarType dtype, "
    "bool static, str group, bool check, str refusal) -> (Tensor, Tensor, Tensor)",
    _fetch_grad,
    _fake,
)
