"""Which modules hold only this rank's part of their tensors, and how the parts make a whole."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opreg.distributed.channel import Channel


class Layout(NamedTuple):
    """A whole tensor is the ranks' shards laid end to end, cut as `torch.chunk` would."""

    channel: Channel
    table_rows: int | None = None  # otherwise all of a module's tensors are shards, and even

    @property
    def global_ranks(self) -> list[int]:
        return [dist.get_rank()] if self.channel.alone else self.channel.global_ranks

    def whole_shape(self, shard: Tensor) -> torch.Size:
        rows, *rest = shard.shape or (1,)
        return torch.Size((self.table_rows or rows * self.channel.ranks, *rest))

    def spread(self, shard: Tensor) -> Tensor:
        """`shard` as part of a `DTensor`, on the same memory unless it is sparse."""
        if self.channel.ranks == 1 or is_spread(shard):
            return shard
        from torch.distributed.device_mesh import DeviceMesh  # these take a second to import
        from torch.distributed.tensor import DTensor, Shard

        device = self.channel.header_device if shard.is_meta else shard.device
        mesh = DeviceMesh.from_group(self.channel.group, device.type)
        shape, local = self.whole_shape(shard), torch.atleast_1d(shard.to_dense())
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=strides)

    def own_part(self, name: str, saved: Tensor, like: Tensor) -> Tensor:
        """This rank's shard of what was saved whole or spread. It may not be another rank's."""
        channel, whole = self.channel, self.whole_shape(like)
        if is_spread(saved):
            local = self._local_part(name, saved)
            if local is not None and saved.shape == whole:
                return local.view(like.shape)
            saved = saved.to_local() if local is None else saved  # type: ignore[attr-defined]
        if channel.ranks == 1 and saved.shape == like.shape:
            return saved
        if saved.shape != whole:
            wanted = (
                f"the whole table's {whole[0]} rows" if self.table_rows else "all ranks' experts"
            )
            raise ValueError(
                f"{name} must have {wanted}, in shape {list(whole)}, not {list(saved.shape)}. "
                + _HOW_TO_SAVE
            )
        rows = -(-whole[0] // channel.ranks)
        # A copy, or `assign=True` and optimizers would keep all of it.
        return saved[channel.rank * rows :][:rows].reshape(like.shape).clone()

    def _local_part(self, name: str, saved: Tensor) -> Tensor | None:
        """None if `saved` is whole on every rank. A pickled mesh keeps its writer's place."""
        mesh, placements = saved.device_mesh, saved.placements  # type: ignore[attr-defined]
        if mesh.size() == 1 or all(each.is_replicate() for each in placements):
            return None
        channel, place = self.channel, mesh.get_coordinate()
        cuts = [axis for axis, each in enumerate(placements) if not each.is_replicate()]
        if place is None or len(cuts) > 1 or not placements[cuts[0]].is_shard(0):
            raise ValueError(f"{name} is placed as {placements}, not by rows. {_HOW_TO_SAVE}")
        rank, ranks = place[cuts[0]], mesh.size(cuts[0])
        if (rank, ranks) != (channel.rank, channel.ranks):
            raise ValueError(
                f"{name} holds only the shard of rank {rank} of {ranks}, and this is rank "
                f"{channel.rank} of {channel.ranks}. {_HOW_TO_SAVE}"
            )
        return saved.to_local()  # type: ignore[attr-defined]


_HOW_TO_SAVE = (
    "Each rank has its own part of an EngramEmbedding and of ExpertParallel's experts. Save with "
    "torch.distributed.checkpoint, or call its get_state_dict(model, optimizer, "
    "options=StateDictOptions(full_state_dict=True)) on every rank and save that on one."
)

# By module, since casts, copies and loads may replace a module's tensors.
layouts: WeakKeyDictionary[nn.Module, Layout] = WeakKeyDictionary()


def is_spread(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own parameters and buffers, under each of their names."""
    options = {"recurse": False, "remove_duplicate": False}
    return chain(module.named_parameters("", **options), module.named_buffers("", **options))


def shards_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Whatever a subclass adds to a table is an ordinary replica."""
    everything = not layouts[module].table_rows
    return [(name, each) for name, each in tensors_of(module) if everything or name == "weight"]


def parameter_shards_of(module: nn.Module) -> list[nn.Parameter]:
    return [each for _, each in shards_of(module) if isinstance(each, nn.Parameter)]


def check_known(module: nn.Module) -> None:
    layout = layouts.get(module)
    if layout and layout.table_rows and layout.channel.ranks > 1 and not shards_of(module):
        raise RuntimeError(
            "across ranks an EngramEmbedding's weight must stay its parameter: "
            "it cannot be parametrized or pruned"
        )


def owners() -> dict[Tensor, nn.Module]:
    """The module of every shard."""
    return {tensor: module for module in list(layouts) for _, tensor in shards_of(module)}
