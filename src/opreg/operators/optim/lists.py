"""One launch over lists of dense tensors, which it finds in a table.

The table has a row for each list, with the address of each tensor. Then come a row of their
lengths, and a row of their first tasks with one more entry, for the end. A task takes `CHUNK`
elements of one tensor of each list, `BLOCK` at a time.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from opreg.core.geometry import cdiv, is_dense
from opreg.core.language import jit, tl
from opreg.core.op import WARPS, Target, powers_of_two
from opreg.core.plan import TABLE, Decline, Launch, PointerTable, TensorSpec
from opreg.core.tasks import task_launch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
SETTINGS = {"BLOCK": powers_of_two(128, 2**16), "STEPS": powers_of_two(1, 64), "num_warps": WARPS}
FALLS_BACK_ON = "fp64; mixed dtypes; tensors with gaps or unlike layouts; graph capture"
VECTOR = tl.constexpr(8)  # elements, which fill whole 16-byte words in any of the dtypes


# fmt: off
@jit
def chunk_of(
    task: tl.tensor, lengths: tl.tensor, count: tl.tensor, depth: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The task's tensor, its first element and its number of elements."""
    firsts, tensor = lengths + count, count * 0
    for done in range(depth):
        probe = tl.minimum(tensor + (1 << depth - 1 - done), count)
        tensor = tl.where(tl.load(firsts + probe) <= task, probe, tensor)
    start = (task - tl.load(firsts + tensor)) * CHUNK
    return tensor, start, tl.minimum(tl.load(lengths + tensor) - start, CHUNK).to(tl.int32)


@jit
def is_in_vectors(addresses: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`addresses` are or-ed together."""
    return ((addresses & 15) == 0) & ((size & VECTOR - 1) == 0)


@jit
def block_at(
    address: tl.tensor, first: tl.tensor, TYPE: tl.constexpr, BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tl.tensor:
    pointers = address.to(tl.pointer_type(TYPE)) + first + tl.arange(0, BLOCK)
    if VECTORS:
        pointers = tl.multiple_of(pointers, 16)
    return pointers


@jit
def within(left: tl.tensor, BLOCK: tl.constexpr, VECTORS: tl.constexpr) -> tl.tensor:
    if VECTORS:
        left = left // VECTOR * VECTOR  # so that one comparison masks a whole vector
    return tl.arange(0, BLOCK) < left
# fmt: on


class Chunks(NamedTuple):
    target: Target
    lengths: list[int]
    firsts: list[int]
    block: int
    chunk: int

    @property
    def tasks(self) -> int:
        return self.firsts[-1]

    def table(self, positions: Iterable[int]) -> PointerTable:
        return PointerTable([*positions], array("q", self.lengths + self.firsts).tobytes())

    def launch(
        self,
        kernel: Any,
        pointers: Sequence[tuple[int, torch.dtype]],
        scalars: Sequence[float],
        **constants: Any,
    ) -> Launch:
        """The kernel takes the table, `pointers`, then `tasks, count, depth` and `scalars`."""
        count = len(self.lengths)
        positions, dtypes = zip((TABLE, torch.int64), *pointers)
        shape = {
            "BLOCK": self.block,
            "CHUNK": self.chunk,
            "LOOPS": self.target.device.limits.has_few_cores,
        }
        constants |= shape | {"num_warps": self.target.config("any")["num_warps"]}
        numbers = (self.tasks, count, (count - 1).bit_length(), *scalars)
        return task_launch(
            self.target, kernel, self.tasks, positions, dtypes, numbers, constants, False
        )


def chunks_of(target: Target, lane_bytes: int, *lists: Sequence[TensorSpec]) -> Chunks:
    """The tensors at one place in the lists must be alike in all but their address."""
    first = lists[0]
    if not first or any([len(each) != len(first) for each in lists]):
        raise Decline("the lists are empty, or differ in length")
    dtype = first[0].dtype
    if dtype not in FLOATS or any([tensor.dtype != dtype for each in lists for tensor in each]):
        raise Decline("the tensors are not all fp32, all bf16 or all fp16")
    for tensor, *others in zip(*lists):
        if not all([_is_like(other, tensor) for other in others]) or _has_gaps(tensor):
            raise Decline("a tensor has gaps, or another layout than its partners")
    config = target.config("any")
    block = target.device.limits.lanes_within(config["BLOCK"], lane_bytes)
    lengths, chunk = [int(tensor.numel) for tensor in first], block * config["STEPS"]
    firsts = [0, *accumulate([cdiv(length, chunk) for length in lengths])]
    return Chunks(target, lengths, firsts, block, chunk)


def _is_like(one: TensorSpec, other: TensorSpec) -> bool:
    is_same = (one.contiguous and other.contiguous) or one.strides == other.strides
    return is_same and one.shape == other.shape


def _has_gaps(tensor: TensorSpec) -> bool:
    if tensor.contiguous:
        return False
    dims = sorted([dim for dim in zip(tensor.strides, tensor.shape) if dim[1] > 1])
    return not is_dense([size for _, size in dims], [stride for stride, _ in dims])


def parameters(layers: int, hidden: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Random ones in the shapes of a decoder: matrices, biases and the weights of norms."""
    attention = [(hidden, hidden), (hidden,), (hidden // 4, hidden), (hidden // 4,)] * 2
    layer = [*attention, *[(3 * hidden, hidden)] * 3, (hidden,), (hidden,)]
    shapes = [(16 * hidden + 1, hidden), *layer * layers, (3,)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]
