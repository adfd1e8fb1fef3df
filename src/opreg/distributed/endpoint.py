"""What an `ExpertParallel` or an `EngramBuffer` keeps from one call to the next."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from opreg.distributed.channel import Channel, is_capturing

# An op cannot take an object, so it takes a key to this.
endpoints: WeakValueDictionary[int, Endpoint] = WeakValueDictionary()
_keys = itertools.count(2)  # torch.compile specialises on 0 and 1


class Endpoint:
    """Made just after the constructor's header, whose number names it on all ranks."""

    def __init__(self, channel: Channel, causes: Sequence[str]) -> None:
        """`causes` are the kinds of bad value that a call may count in place of raising."""
        self.channel = channel
        self.number = channel.calls
        self.key = next(_keys)
        self.windows: dict[Any, Any] = {}
        self.pending: WeakSet[Any] = WeakSet()
        self._causes = causes
        self._faults: dict[torch.device, Tensor] = {}
        endpoints[self.key] = self
        if causes and (accelerator := torch.accelerator.current_accelerator(check_available=True)):
            # Now, because memory that is allocated while a graph warms up belongs to the graph.
            self._add_faults(accelerator)

    def __deepcopy__(self, memo: object) -> Endpoint:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("what is tied to a process group cannot be pickled: save its state_dict()")

    def _add_faults(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            shape = self.channel.ranks, len(self._causes)
            faults = torch.zeros(shape, dtype=torch.int64, device=device)
        self._faults[faults.device] = faults

    def note(self, faults: Tensor) -> None:
        """Add `faults[W, causes]` to the counts that `check` reads."""
        if faults.device not in self._faults:
            if is_capturing(faults):
                raise RuntimeError(f"make one eager call on {faults.device} before capture")
            self._add_faults(faults.device)
        self._faults[faults.device].add_(faults)

    def check(self, name: str) -> None:
        """Raise for what has been noted since the last time, and forget it."""
        lines = []
        for faults in self._faults.values():
            for rank, counts in enumerate(faults.tolist()):
                culprit = self.channel.name_rank(rank)
                lines += [
                    f"{name}: {culprit}: {cause} ({count} so far)"
                    for cause, count in zip(self._causes, counts)
                    if count
                ]
            faults.zero_()
        if lines:
            raise ValueError("\n".join(lines))
