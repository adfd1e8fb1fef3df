"""A plan made ready to run, or the reason that a call goes to the native kernel."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from opreg.core.device import Device
from opreg.core.plan import TABLE, Config, Decline, Plan, PointerTable, TensorSpec


class Step(NamedTuple):
    run: Callable[[list[int], torch.Tensor | None], torch.Tensor] | None
    reason: str
    shape_class: str = ""
    config: Config | None = None
    holds: bool = True  # for later calls with the same metadata


class Runner:
    """All that is left to do for each call: allocate, and launch."""

    __slots__ = ("device", "launches", "layout", "spans", "table")

    def __init__(self, plan: Plan, device: Device, written_with: Sequence[TensorSpec]) -> None:
        """`written_with` holds the call's tensors if the last of them is an `out=`."""
        device.admit(plan)
        self.device = device
        self.layout = plan.result[:3]
        self.table = plan.table
        self.spans = [tensor.span * tensor.dtype.itemsize for tensor in written_with]
        self.launches = []
        for launch in plan.launches:
            launcher = device.launcher(launch)
            self.launches.append((launcher, launch.programs, launch.pointers, launch.scalars))

    def run(self, addresses: list[int], out: torch.Tensor | None) -> torch.Tensor:
        device = self.device
        if not device.is_current():
            with device.guard():
                return self.run(addresses, out)
        if out is None:
            out = device.empty(*self.layout)
            addresses.append(out.data_ptr())
        else:
            addresses[-1] = out.data_ptr()  # makes a copy-on-write tensor writable
            self._refuse_overlap(addresses)
        if self.table is not None:
            table = self._upload(self.table, addresses)
            addresses.insert(TABLE + 1, table.data_ptr())
        for launcher, programs, pointers, scalars in self.launches:
            launcher(programs, pointers, scalars, addresses)
        return out

    def _refuse_overlap(self, addresses: list[int]) -> None:
        start, end = addresses[-1], addresses[-1] + self.spans[-1]
        for address, span in zip(addresses[:-1], self.spans):
            if span and address < end and start < address + span:
                raise Decline("out may overlap an input")

    def _upload(self, table: PointerTable, addresses: list[int]) -> torch.Tensor:
        if self.device.is_capturing():
            raise Decline("a table of inputs cannot be uploaded during graph capture")
        words = array("q", [addresses[position] for position in table.tensors])
        return self.device.upload(
            torch.frombuffer(bytearray(words) + table.tail, dtype=torch.uint8)
        )
