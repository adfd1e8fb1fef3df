"""Valid maps between slots and rows, for a recorded call that is rebuilt."""

from __future__ import annotations

from types import SimpleNamespace

from torch import Tensor

from opreg.core.values import Rule, spread


def _slots(slots: Tensor, a: SimpleNamespace) -> None:
    """Each slot has a row of its own, or is unrouted if there are too few."""
    rows = a.sources.numel()
    chosen = spread(slots.numel(), max(slots.numel(), rows), slots)
    slots.copy_(chosen.where(chosen < rows, -1).view(slots.shape))


def _sources(sources: Tensor, a: SimpleNamespace) -> None:
    rows = a.slots.flatten().long()
    routed = (rows >= 0).nonzero().flatten()
    sources.fill_(-1)[rows[routed]] = routed.to(sources.dtype)


VALID_MAPS: dict[str, Rule] = {"slots": _slots, "sources": _sources}
