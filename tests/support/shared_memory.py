"""NumPy in place of the PTX in `onchip`, so that the interpreter can run its users."""

import ctypes

import numpy as np
import pytest
import triton.language as tl
from rig import CARD
from triton.runtime.interpreter import TensorHandle

from opreg.blocks import grouping, onchip, picking
from opreg.core.device import Device
from opreg.operators.index import lines

WARP = 32


def _like(tensor, values):
    return tl.tensor(
        TensorHandle(values.astype(np.int32), tl.int32), tl.block_type(tl.int32, tensor.shape)
    )


class SharedMemory:
    """An access out of bounds raises, and so does a fetch that is not aligned."""

    bytes_for = staticmethod(onchip.bytes_for)
    programs = 0

    def allocate(self, count):
        self.programs += 1
        self.fetches = []
        return np.full(count, 113, np.int32)

    def read(self, cells, cell):
        assert (cell.handle.data >= 0).all()
        return _like(cell, cells[cell.handle.data])

    def write(self, cells, *operands):
        np.put(cells, *self._unmasked(*operands))

    def add(self, cells, *operands):
        np.add.at(cells.view(np.float32), *self._unmasked(*operands))

    def count(self, cells, cell, mask):
        np.add.at(cells, self._unmasked(cell, cell, mask)[0], 1)

    def take_turns(self, cells, cell):
        turns = []
        for each in cell.handle.data.tolist():
            turns.append(cells[each])
            cells[each] += 1
        return _like(cell, np.array(turns))

    def votes(self, mask):
        warps = mask.handle.data.reshape(-1, WARP)
        before = (warps.cumsum(1) - warps).ravel()
        return _like(mask, before), _like(mask, warps.sum(1).repeat(WARP))

    def fetch(self, cells, byte, address, mask, size):
        size = int(size)
        for to, source in zip(*[each.tolist() for each in self._unmasked(byte, address, mask)]):
            assert to % size == source % size == 0
            assert to + size <= cells.nbytes
            self.fetches.append((cells.ctypes.data + to, source, size))

    def await_fetches(self):
        for fetch in self.fetches:
            ctypes.memmove(*fetch)

    def _unmasked(self, *operands):
        cell, value, mask = np.broadcast_arrays(*[each.handle.data for each in operands])
        assert (cell[mask] >= 0).all()
        return cell[mask], value[mask]


@pytest.fixture
def on_chip(one_rig, monkeypatch, planners):
    """A rig whose plans use shared memory. The stand-in has little, so that tests fill it."""
    if CARD:
        if CARD.backend != "nvidia":
            pytest.skip("needs PTX")
        yield one_rig
        return
    memory = SharedMemory()
    for module in (grouping, lines, picking):
        monkeypatch.setattr(module, "onchip", memory)
    planners.set(Device, runs_ptx=True, onchip_bytes=24 * 1024)
    yield one_rig
    assert memory.programs
