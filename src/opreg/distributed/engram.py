"""`EngramBuffer`: a lookup table that is sharded by rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from opreg.distributed.agreement import Call
from opreg.distributed.channel import Group
from opreg.distributed.checks import INDEX_LIMIT, UP_TO_FP32, check_sendable, check_tensor
from opreg.distributed.collective import dense, runs_directly
from opreg.distributed.fetch import PendingFetch, fetch, fetch_op, start_fetch
from opreg.distributed.fetch_grad import FetchContext, fetch_grad
from opreg.distributed.table import Table, pinned

_DESTROYED = "the buffer has been destroyed"


class EngramBuffer:
    """Index i is row `i % N` of rank `i // N`. Indices outside the table give rows of zeros.

    Every method but `check`, `size_hint` and `destroy` is collective, as is making a buffer. An
    idle rank fetches with no indices.

    Args:
        group: a process group or its name. By default the world, or else one rank.
        max_tokens: the most indices of one rank in one call. Training and static mode need it.
        storage: "device" keeps a shard where it is. "host" keeps it in pinned host memory.
        strict: make an index past the end an error.
        static: send blocks of `max_tokens` rows, and read no count. Capture implies it.
    """

    def __init__(
        self,
        group: Group = None,
        max_tokens: int | None = None,
        storage: str = "device",
        *,
        strict: bool = False,
        static: bool = False,
    ) -> None:
        self._table = Table("EngramBuffer", group, max_tokens, storage, strict, static)
        self._table.refusal = "nothing has been written: call write() first"
        self._shard: Tensor | None = None
        self._channel = self._table.endpoint.channel
        self.max_tokens, self.storage = max_tokens, storage
        self.rank, self.world_size = self._channel.rank, self._channel.ranks

    @staticmethod
    def size_hint(num_rows: int, hidden: int, dtype: torch.dtype) -> int:
        """Bytes that hold a shard: rows rounded up to 32 bytes, and the whole to 2 MiB."""
        if num_rows < 0 or hidden < 0:
            raise ValueError(f"size_hint: a shard cannot have shape [{num_rows}, {hidden}]")
        return _round_up(num_rows * _round_up(hidden * dtype.itemsize, 32), 2**21)

    @property
    def shard(self) -> Tensor:
        """This rank's rows. Later fetches see what is written to it in place."""
        if self._shard is None:
            raise RuntimeError(f"shard: {self._table.refusal}")
        return self._shard

    def write(self, shard: Tensor) -> None:
        """Make `shard[N, H]` this rank's rows. All ranks must agree on N, H and the dtype.

        A contiguous shard that is already where `storage` says is kept, not copied.
        """
        channel, table = self._channel, self._table
        with Call(channel, "write", near=shard) as call:
            self._check_alive()
            check_tensor("shard", shard, ("rows", "hidden"), UP_TO_FP32)
            if unpack_dual(shard).tangent is not None:
                raise RuntimeError("a buffer keeps no tangent: use an EngramEmbedding")
            rows, hidden = shard.shape
            if not (rows and hidden):
                raise ValueError(f"shard must have rows and columns, not shape [{rows}, {hidden}]")
            if rows * channel.ranks >= INDEX_LIMIT:
                raise ValueError(f"the table's {rows * channel.ranks} rows must be below 2**31")
            stored = shard.detach().contiguous()
            if self.storage == "host":
                stored = pinned(stored)
            else:
                check_sendable("shard", stored, channel)
            call.terms = {
                "the buffer's number": table.endpoint.number,
                "the shard's shape": [rows, hidden],
                "the shard's dtype": shard.dtype,
            }
        self._shard, table.rows, table.total, table.refusal = stored, rows, rows * channel.ranks, ""

    def fetch(self, indices: Tensor, *, check: bool = True) -> Tensor:
        """The rows at 1-D `indices`, on their device. In static mode `check=False` leaves out the
        header."""
        return self._fetch(indices, False, check)[0]

    def fetch_async(self, indices: Tensor, *, check: bool = True) -> PendingFetch:
        """Start a fetch. Its `wait()` gives the rows, and must come before the next fetch."""
        if not runs_directly(indices):
            return PendingFetch(self.fetch(indices, check=check))
        pending, _ = start_fetch(self._shard, indices, *self._table.request(False, check))
        self._table.endpoint.pending.add(pending)
        return pending

    def fetch_train(self, indices: Tensor, *, check: bool = True) -> tuple[Tensor, FetchContext]:
        """The rows, and the context for their `fetch_grad`."""
        rows, *tensors = self._fetch(indices, True, check)
        settings = (
            self._table.group,
            self._table.rows,
            rows.shape[1],
            rows.dtype,
            self._table.static,
        )
        return rows, FetchContext(*tensors, *settings)  # type: ignore[call-arg, arg-type]

    def fetch_grad(
        self, grad: Tensor, ctx: FetchContext, narrow: bool = False, *, check: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`engram_fetch_grad`. `narrow` trims the results to their count, which it has to read."""
        sums, entries, count = fetch_grad(grad, ctx, self._table.group, check, self._table.refusal)
        if narrow:
            live: Any = count.item()
            return sums.narrow(0, 0, live), entries.narrow(0, 0, live), count
        return sums, entries, count

    def barrier(self, sync_device: bool = False) -> None:
        """Wait for all ranks. `sync_device` also drains the device, before and after."""
        drains = sync_device and torch.accelerator.is_available()
        with Call(self._channel, "barrier"):
            self._check_alive()
            if drains:
                torch.accelerator.synchronize()
        if drains:
            torch.accelerator.synchronize()

    def check(self) -> None:
        """With `strict`, raise if any rank has passed a bad index in static mode since the last
        check. It reads the device, so call it outside a graph."""
        self._check_alive()
        self._table.endpoint.check("fetch")

    def destroy(self) -> None:
        """Let go of the shard. It involves no other rank, and may be repeated."""
        self._shard, self._table.refusal = None, _DESTROYED

    def __enter__(self) -> EngramBuffer:
        self._check_alive()
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def _check_alive(self) -> None:
        if self._table.refusal == _DESTROYED:
            raise RuntimeError(_DESTROYED)

    def _fetch(self, indices: Tensor, train: bool, check: bool) -> list[Tensor]:
        settings = self._table.request(train, check)
        if runs_directly(indices):
            return fetch(self._shard, indices, *settings)
        return fetch_op(self._shard, dense(indices), *settings)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
