"""A process group, reduced to the one collective that this package uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor

from opreg.core.device import is_capturing_on
from opreg.core.torch_private import constant_for_dynamo, group_named

Group: TypeAlias = "dist.ProcessGroup | str | None"
Splits: TypeAlias = "Sequence[int] | None"  # rows for each rank; None for equal blocks

LONGEST_GROUP_NAME = 127


class Channel:
    """One for each group. That of no group is `alone`: one rank, which sends nothing."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.alone = group is None
        self.calls = 0  # headers exchanged, and so equal on all ranks
        self.failure = ""  # of a call that left the peers waiting
        self.windows: dict[Any, Any] = {}
        self.ranks, self.rank, self.global_ranks = 1, 0, [0]
        self.device_types: list[str] = []
        self._device: torch.device | None = None  # of the latest tensors
        if group is not None:
            self._group = ref(group)  # a strong one would keep a destroyed group's sockets open
            self.ranks, self.rank = group.size(), group.rank()
            self.global_ranks = dist.get_process_group_ranks(group)
            backends = dist.get_backend_config(group).split(",")
            self.device_types = [backend.partition(":")[0] for backend in backends]

    def __deepcopy__(self, memo: object) -> Channel:
        return self

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    @property
    def header_device(self) -> torch.device:
        """The CPU if the group serves it, and otherwise the card of this rank's tensors."""
        if "cpu" in self.device_types:
            return torch.device("cpu")
        return self._device or self.group.bound_device_id or torch.device(self.device_types[0])

    def follow(self, near: object) -> None:
        """Send headers from the card of `near`, if that is a tensor or device of the group's."""
        device = near.device if isinstance(near, Tensor) else near
        if isinstance(device, torch.device) and device.type in self.device_types:
            self._device = self._device if device.index is None else device

    def sendable(self, tensor: Tensor) -> Tensor:
        """`tensor`, on a device that the group serves."""
        served = self.alone or tensor.device.type in self.device_types
        return tensor if served else tensor.to(self.header_device)

    def gather(self, numbers: Sequence[int], near: object = None) -> list[list[int]]:
        """Every rank's `numbers`, of which all have as many."""
        self.follow(near)
        copies = torch.tensor([numbers] * self.ranks, dtype=torch.int64, device=self.header_device)
        return self.exchange(copies).tolist()

    def name_rank(self, rank: int) -> str:
        overall = self.global_ranks[rank]
        return f"rank {rank}" if overall == rank else f"rank {rank} (global rank {overall})"

    def exchange(self, rows: Tensor, send: Splits = None, receive: Splits = None) -> Tensor:
        """Send each rank its run of `rows`, and return what arrives, in the order of the ranks."""
        return self.start_exchange(rows, send, receive, wait=True)[0]

    def start_exchange(
        self, rows: Tensor, send: Splits, receive: Splits, wait: bool
    ) -> tuple[Tensor, dist.Work | None]:
        if self.alone:
            return rows, None
        arrived = rows.new_empty((len(rows) if receive is None else sum(receive), *rows.shape[1:]))
        # Back ends know no fp8.
        wire = torch.uint8 if rows.dtype.itemsize == 1 else rows.dtype
        work = dist.all_to_all_single(
            arrived.view(wire),
            rows.contiguous().view(wire),
            receive,
            send,
            group=self.group,
            async_op=not wait,
        )
        return arrived, work


_ALONE = Channel(None)
_channels: WeakKeyDictionary[dist.ProcessGroup, Channel] = WeakKeyDictionary()


def name_of(group: Group) -> str:
    """What stands for `group` in a graph: its name, or "" for one rank. None is the default."""
    if isinstance(group, str):
        if not 1 <= len(group) <= LONGEST_GROUP_NAME:
            raise ValueError(
                f"a group's name has 1 to {LONGEST_GROUP_NAME} characters, not {len(group)}"
            )
        return group
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return ""
        group = dist.group.WORLD
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of the group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or its name, not {type(group).__name__}")
    return group.group_name if group.size() > 1 else ""


def channel_named(name: str) -> Channel:
    if not name:
        return _ALONE
    group = group_named(name)
    if group not in _channels:
        _channels[group] = Channel(group)
    return _channels[group]


@constant_for_dynamo
def is_one_rank(name: str) -> bool:
    return channel_named(name).ranks == 1


def is_capturing(tensor: object) -> bool:
    """Whether work on the tensor's device is being recorded into a graph."""
    if not isinstance(tensor, Tensor) or tensor.is_cpu or tensor.is_meta:
        return False
    return is_capturing_on(tensor.device)
