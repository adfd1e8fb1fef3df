"""One-sided transport: a rank stores rows straight into memory that its peers have mapped.

Exchanges are numbered on the device, so that a graph can replay them, and alternate between two
halves of the window. A sender stores a row, and then stamps it with the exchange's number. The
owner takes only rows with that stamp, so one that is left from before never enters a sum.

A half is free once its owner has finished *sending* in the next exchange, since the owner's stream
read the half before that. So an exchange begins by waiting for that word from each peer.
"""

from __future__ import annotations

from datetime import timedelta
from socket import gethostname
from tempfile import NamedTemporaryFile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opreg.blocks.references import adjacent
from opreg.blocks.row_tiles import vector_of
from opreg.core import torch_private
from opreg.core.describe import specs_of
from opreg.core.device import Device
from opreg.core.geometry import WORDS, cdiv, next_power_of_two
from opreg.core.plan import Launch
from opreg.distributed import window_kernels as kernels
from opreg.distributed.peer_access import check_atomics
from opreg.runtime.detect import detect, known_backends
from opreg.runtime.profile import profile_for
from opreg.runtime.variants import variants_of

ALIGNMENT = 256
COLUMNS = 2048
COLLECTED = 256  # slots that one program waits for


class Window:
    """Every rank of the group makes one, with the same arguments."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        rows: int,
        row_bytes: int,
        device: torch.device,
        timeout: timedelta,
    ) -> None:
        self._device = _kernel_device(device)
        self.rows, self.row_bytes = rows, row_bytes
        self._ranks, self._rank = group.size(), group.rank()
        self._patience = int(timeout.total_seconds() * 1e9)
        self._header_bytes = cdiv(8 * (self._ranks + 2 * rows), ALIGNMENT) * ALIGNMENT
        size = self._header_bytes + 2 * rows * row_bytes
        with torch.inference_mode(False), self._device.guard():
            share = _share_on_host if device.type == "cpu" else _share_on_device
            self._memory, addresses, self._mappings = share(size, device, group)
            self._finished = self._memory[: self._header_bytes].view(torch.int64)
            self._peers = torch.tensor(addresses, dtype=torch.int64, device=device)
            self._state = torch.zeros(2, dtype=torch.int64, device=device)
            self._late = torch.zeros(self._ranks, dtype=torch.int32, device=device)

    @property
    def late(self) -> Tensor:
        """1 for each peer that missed a deadline. It stays so, and nothing is waited for again."""
        return (self._late == kernels.MISSED.value).int()

    def exchange(
        self,
        x: Tensor,
        owners: Tensor,
        places: Tensor,
        expected: Tensor | None,
        shape: tuple[int, ...] = (),
    ) -> tuple[Tensor, Tensor]:
        """Send `x[i]` to slot `places[i]` of rank `owners[i]`, unless that is -1.

        Waits for this rank's `expected` slots, or else for every peer, with slots of `shape`.
        Returns the window's rows, which hold until the next exchange, and each slot's row or -1.
        """
        slots = self._late.new_empty(shape if expected is None else expected.shape)
        if slots.numel() > self.rows or x.shape[1] * x.itemsize != self.row_bytes:
            raise ValueError(f"the window holds {self.rows} rows of {self.row_bytes} bytes")
        words = adjacent(x.detach()).view(WORDS[x.itemsize])
        vec = vector_of(*specs_of([words], []))
        layout = (self.rows, self._header_bytes, x.shape[1] // vec, words.stride(0) // vec)
        ranks, sent = self._ranks, (words, owners.contiguous(), places.contiguous())
        own = (self._finished, self._state, self._late)
        remote = (self._peers, self._state, self._late)
        one_warp = {"RANKS": next_power_of_two(ranks), "num_warps": 1}
        with self._device.guard():
            self._launch(kernels.begin, 1, own, (ranks, self._patience), one_warp)
            tile = {"COLUMNS": COLUMNS, "VEC": vec}
            self._launch(kernels.put, len(x), (*sent, *remote), (len(x), ranks, *layout), tile)
            self._launch(kernels.finish, 1, remote, (ranks, self._rank), one_warp)
            self._launch(
                kernels.collect,
                cdiv(slots.numel(), COLLECTED),
                (*own, slots if expected is None else expected.contiguous(), slots),
                (slots.numel(), ranks, self.rows),
                {"EXPECTS": expected is not None, "BLOCK": COLLECTED, **one_warp},
            )
        return self._memory[self._header_bytes :].view(x.dtype).view(-1, x.shape[1]), slots

    def close(self) -> None:
        """Unmap the peers' windows. Each keeps its own mapping of this one."""
        if not self._memory.is_cpu:
            self._device.synchronize()
        del self._memory, self._finished, self._peers, self._mappings

    def _launch(
        self,
        kernel: Any,
        programs: int,
        tensors: tuple[Tensor, ...],
        scalars: tuple[int, ...],
        constants: dict[str, Any],
    ) -> None:
        pointers, dtypes = tuple(range(len(tensors))), tuple(each.dtype for each in tensors)
        launch = Launch(kernel, programs, pointers, dtypes, scalars, constants, wide=True)
        (launcher,) = variants_of(self._device).launchers([launch])
        # At least one program, so that an idle rank has compiled what a graph may need later.
        launcher((max(programs, 1), 1, 1), [*[each.data_ptr() for each in tensors], *scalars])


def _kernel_device(device: torch.device) -> Device:
    simulate = device.type == "cpu"
    backend = known_backends()["portable"] if simulate else detect()
    if backend is None or not (simulate or backend.name == "nvidia"):
        raise RuntimeError(
            f'transport="one_sided" runs on NVIDIA GPUs, and slowly on the CPU, but not on {device}'
        )
    return profile_for(backend, simulate, False, None).device(device)


def _share_on_device(
    size: int, device: torch.device, group: dist.ProcessGroup
) -> tuple[Tensor, list[int], object]:
    check_atomics(device, group)
    memory = torch_private.symmetric_empty(size, device).zero_()
    torch.accelerator.synchronize(device)  # so that no peer can write before the zeros
    return memory, *torch_private.symmetric_addresses(memory, group)


def _share_on_host(
    size: int, device: torch.device, group: dist.ProcessGroup
) -> tuple[Tensor, list[int], object]:
    with NamedTemporaryFile(prefix="opreg-window-") as file:
        file.truncate(size)
        places: list[Any] = [None] * group.size()
        dist.all_gather_object(places, (gethostname(), file.name), group)
        if len({host for host, _ in places}) > 1:
            raise RuntimeError('on the CPU, transport="one_sided" needs all ranks on one machine')
        mappings = [torch.from_file(path, True, size, dtype=torch.uint8) for _, path in places]
        dist.barrier(group)  # the files may go once everyone has mapped them
    return mappings[group.rank()], [each.data_ptr() for each in mappings], mappings
