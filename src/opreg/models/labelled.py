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
    """How many of a call's labels count at most, however the model shifts or packs them."""

    def __init__(self, labels: Tensor, shifted: Tensor | None, ignore_index: int) -> None:
        self.labels, self.ignore_index = labels, ignore_index
        count = (labels != ignore_index).sum()
        if shifted is not None:
            count = count.maximum((shifted != ignore_index).sum().to(count.device))
        self.count = count.to("cpu", non_blocking=count.is_cuda)
        self.arrival = (
            torch.cuda.current_stream(count.device).record_event() if count.is_cuda else None
        )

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
    shifted, ignore_index = keywords.get("shift_labels"), keywords.get("ignore_index", -100)
    for each in (labels,) if shifted is None else (labels, shifted):
        if type(each) is not Tensor or each.is_meta or is_capturing_on(each.device):
            return None
    return Labelled(labels, shifted, ignore_index)
