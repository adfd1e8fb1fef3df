"""A plan's scratch memory, and the bound on it.

The bound is fixed, and not what the card has free, so that a call's bits depend on its metadata
alone.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from opreg.core.plan import Decline, TensorSpec, extra

MAX_SCRATCH = 2**25  # bytes, for a call of an op that PyTorch has


class Scratch(list[TensorSpec]):
    """A plan's extras, as they are asked for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free: list[int] = []

    def vector(self, length: int, dtype: torch.dtype = torch.int32) -> int:
        spec = TensorSpec((length,), (1,), dtype, self.device, 0, True)
        for number in self._free:
            if self[number].dtype == dtype:
                self._free.remove(number)
                if self[number].numel < length:
                    self[number] = spec
                return extra(number)
        return self.add(spec)

    def add(self, spec: TensorSpec) -> int:
        self.append(spec)
        return extra(len(self) - 1)

    def reuse_from(self, first: int) -> None:
        """Let later launches have the vectors from the `first` on."""
        self._free = list(range(first, len(self)))


def need_room(extras: Sequence[TensorSpec | None]) -> None:
    if sum([each.numel * each.dtype.itemsize for each in extras if each]) > MAX_SCRATCH:
        raise Decline("the kernels would need too much scratch memory")
