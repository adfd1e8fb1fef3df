"""A plan made ready to run from Python. The gate does the same in `gate/launch.cpp`."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from opreg.core.arguments import grid_of, words_of
from opreg.core.device import Device
from opreg.core.plan import OUT, TABLE, Decline, Plan, TensorSpec
from opreg.core.torch_private import hide_from_dynamo
from opreg.runtime.variants import variants_of


class Prepared:
    """All that is left to do for each call: allocate, and launch."""

    def __init__(
        self, plan: Plan, device: Device, written_with: Sequence[TensorSpec], resizes: bool = False
    ) -> None:
        """`written_with` is empty for a new result. Else it is the call's tensors, and last the
        one that is written: `out=`, or for an in-place call the first again. If it `resizes`, that
        tensor arrives empty.
        """
        device.admit(plan)
        self.device = device
        self.empty = device.empty
        self.layout = _layout(plan.result)
        self.resizes = resizes
        self.table = plan.table
        self.extras = plan.extras
        self.returned, self.integers = plan.returned, plan.integers
        self.seed, self.updates, self.counts_versions = (
            plan.seed,
            plan.updates,
            plan.counts_versions,
        )
        self.spans = [tensor.span * tensor.dtype.itemsize for tensor in written_with]
        self.twins = [plan.elementwise and t[:3] == written_with[-1][:3] for t in written_with]
        if len(written_with) > 1 and written_with[0] is written_with[-1] and not plan.updates:
            self.spans[0] = 0  # in place
        self.launchers = variants_of(device).launchers(plan.launches)
        self.launches = [(grid_of(each), *words_of(each)) for each in plan.launches]

    def run(self, addresses: list[int], out: Any, generator: torch.Generator | None = None) -> Any:
        """`out` is `None`, the tensor to write, or a list that starts with those to update."""
        device = self.device
        if not device.is_current():
            with device.guard():
                return self.run(addresses, out, generator)
        if out is None:
            out = self.empty(*self.layout)
            addresses.append(out.data_ptr())
        else:
            self.claim(addresses, out)
            if self.resizes:
                shape, strides, _ = self.layout
                addresses[-1] = out.resize_(shape).as_strided_(shape, strides).data_ptr()
        extras: list[Any] = [spec and self._allocate(spec) for spec in self.extras]
        addresses[OUT:OUT] = [0 if t is None else t.data_ptr() for t in (*reversed(extras), None)]
        if self.table is not None:
            listed = array("q", [addresses[position] for position in self.table.tensors])
            if (table := upload(device, bytearray(listed) + self.table.tail)) is None:
                raise Decline("a table of inputs cannot be uploaded during graph capture")
            addresses[TABLE] = table.data_ptr()
        if self.seed is not None:
            device.draw(extras[self.seed], generator)
        for launcher, (grid, words, pointers) in zip(self.launchers, self.launches):
            words = words.copy()
            for place, position in pointers:
                words[place] = addresses[position]
            if all(grid):
                launcher(grid, words)
        if self.counts_versions:
            torch.autograd.graph.increment_version(out[: self.updates])
        rest = (*extras[: self.returned], *self.integers) if self.returned else self.integers
        return (out, *rest) if rest else out

    def _allocate(self, spec: TensorSpec) -> torch.Tensor:
        if spec.device.type != self.device.device.type and not self.device.is_capturing():
            return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="cpu")
        return self.empty(*_layout(spec))

    def claim(self, addresses: list[int], out: Any) -> None:
        """Make `out` writable if it is copy-on-write, and decline if an input overlaps it."""
        if self.updates:
            return self._claim_all(addresses, out[: self.updates])
        if self.resizes:
            if out.untyped_storage().nbytes() or out.storage_offset():
                raise Decline("out is empty, but has memory that others may share")
            return
        addresses[-1] = out.data_ptr()
        start, end = addresses[-1], addresses[-1] + self.spans[-1]
        for address, span, twin in zip(addresses[:-1], self.spans, self.twins):
            if (
                span
                and address < end
                and start < address + span
                and not (twin and address == start)
            ):
                raise Decline("out may overlap an input")

    def _claim_all(self, addresses: list[int], updated: list[torch.Tensor]) -> None:
        addresses[: len(updated)] = [tensor.data_ptr() for tensor in updated]
        end = written_end = 0
        for start, span, position in sorted(zip(addresses[:OUT], self.spans, count())):
            is_written = position < self.updates
            if span and start < (end if is_written else written_end):
                raise Decline("a tensor that is updated may overlap another")
            end = max(end, start + span)
            written_end = max(written_end, (start + span) * is_written)


@hide_from_dynamo
def upload(device: Device, table: bytearray) -> torch.Tensor | None:
    if device.is_capturing():
        return None
    return device.upload(torch.frombuffer(table, dtype=torch.uint8))


def _layout(spec: TensorSpec) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The fast allocator takes plain tuples only, and a `torch.Size` is none."""
    return tuple(spec.shape), tuple(spec.strides), spec.dtype
