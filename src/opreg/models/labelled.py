"""Leave the rows that have no label out of the head's matmuls.

The host has to know how many remain. The count is asked for before the layers run and read after
them, by when it has long arrived, so the device never idles for it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from opreg.core.device import is_capturing_on


class Labelled:
    """How many of a call's labels count at most, once they are shifted or packed."""

    def __init__(self, labels: Tensor, ignore_index: int) -> None:
        self.labels, self.ignore_index = labels, ignore_index
        count = (labels != ignore_index).sum()
        self.count = count.to("cpu", non_blocking=count.is_cuda)
        self.arrival = (
            torch.cuda.current_stream(count.device).record_event() if count.is_cuda else None
        )

    def describes(self, labels: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Whether a call of the loss takes its targets from these. A model may make its own."""
        given = keywords.get("packed_from", _targets_in(labels, keywords))
        return given is self.labels and len(args) < 4  # the fourth would be `shift_labels`

    def select(self, hidden: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """These rows and their targets, without most of those that are ignored."""
        if ignore_index != self.ignore_index or type(self.count) is not Tensor:
            return hidden, target
        if self.arrival is not None:
            self.arrival.synchronize()
        count = max(int(self.count), 1)
        if count >= len(target) or len(target) != len(hidden):
            return hidden, target
        rows = (target == ignore_index).view(torch.uint8).argsort(stable=True)[:count]
        return hidden.index_select(0, rows), target.index_select(0, rows)


def count_labels(labels: Any, keywords: dict[str, Any]) -> Labelled | None:
    """`None` where shapes cannot follow values, as in a graph."""
    if is_compiling():
        return None
    given = _targets_in(labels, keywords)
    if type(given) is not Tensor or given.is_meta or is_capturing_on(given.device):
        return None
    return Labelled(given, keywords.get("ignore_index", -100))


def _targets_in(labels: Any, keywords: dict[str, Any]) -> Any:
    shifted = keywords.get("shift_labels")
    return labels if shifted is None else shifted
