"""A plan made ready to run from Python. The gate does the same in `gate/launch.cpp`."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from opreg.core.arguments import grid_of, words_of
from opreg.core.device import Device
from opreg.core.plan import TABLE, Decline, Plan, PointerTable, TensorSpec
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
        self.extras = [spec and _layout(spec) for spec in plan.extras]
        self.returned, self.integers = plan.returned, plan.integers
        self.spans = [tensor.span * tensor.dtype.itemsize for tensor in written_with]
        self.twins = [plan.elementwise and t[:3] == written_with[-1][:3] for t in written_with]
        if len(written_with) > 1 and written_with[0] is written_with[-1]:
            self.spans[0] = 0  # in place
        self.launchers = variants_of(device).launchers(plan.launches)
        self.launches = [(grid_of(each), *words_of(each)) for each in plan.launches]

    def run(self, addresses: list[int], out: torch.Tensor | None) -> Any:
        device = self.device
        if not device.is_current():
            with device.guard():
                return self.run(addresses, out)
        if out is None:
            out = self.empty(*self.layout)
            addresses.append(out.data_ptr())
        else:
            self.claim(addresses, out)
            if self.resizes:
                shape, strides, _ = self.layout
                addresses[-1] = out.resize_(shape).as_strided_(shape, strides).data_ptr()
        if self.table is not None:
            if (table := upload(device, self.table, addresses)) is None:
                raise Decline("a table of inputs cannot be uploaded during graph capture")
            addresses.insert(TABLE + 1, table.data_ptr())
        elif self.extras:
            addresses.insert(TABLE + 1, 0)
        if self.extras:
            extras = [layout and self.empty(*layout) for layout in self.extras]
            addresses[TABLE:TABLE] = [0 if t is None else t.data_ptr() for t in reversed(extras)]
        for launcher, (grid, words, pointers) in zip(self.launchers, self.launches):
            words = words.copy()
            for place, position in pointers:
                words[place] = addresses[position]
            if all(grid):
                launcher(grid, words)
        rest = (*extras[: self.returned], *self.integers) if self.returned else self.integers
        return (out, *rest) if rest else out

    def claim(self, addresses: list[int], out: torch.Tensor) -> None:
        """Make `out` writable if it is copy-on-write, and decline if an input overlaps it."""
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


@hide_from_dynamo
def upload(device: Device, table: PointerTable, addresses: list[int]) -> torch.Tensor | None:
    if device.is_capturing():
        return None
    words = array("q", [addresses[position] for position in table.tensors])
    return device.upload(torch.frombuffer(bytearray(words) + table.tail, dtype=torch.uint8))


def _layout(spec: TensorSpec) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The fast allocator takes plain tuples only, and a `torch.Size` is none."""
    return tuple(spec.shape), tuple(spec.strides), spec.dtype
