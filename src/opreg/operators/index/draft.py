"""A plan in the making: its launches, its scratch memory, and the shapes of its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opreg.blocks.scratch import Scratch
from opreg.core.chain import chained
from opreg.core.geometry import VECTOR_BYTES, WORDS, gcd, next_power_of_two
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, Decline, Launch, Plan, TensorSpec
from opreg.core.tasks import task_launch
from opreg.operators.index.access import Access, Operand
from opreg.operators.index.tiles import ADJACENT, ALIGNED, STRIDED

# Where a core manages its own buffer, it holds offsets and masks for each lane of a tile that is
# not one run of memory, and moves 32 bytes for each.
SCATTERED_LANE_BYTES = 128
SCATTERED_LANES = 512


class Draft:
    def __init__(self, target: Target, shape_class: str, access: Access, *others: Operand) -> None:
        self.target = target
        self.shape_class = shape_class
        self.config = target.config(shape_class)
        self.has_few_cores = target.device.limits.has_few_cores
        tensors = (access.table, access.values, *[pick.ids for pick in access.picks], *others)
        reach = [max((each.spec.span, *each.spec.shape, *each.spec.strides)) for each in tensors]
        self.wide = max(access.numel, *reach) >= INT32_LIMIT
        self.offset_type = torch.int64 if self.wide else torch.int32
        self.launches: list[Launch] = []
        self.extras = Scratch(target.device.device)

    def scratch(self, count: int, dtype: torch.dtype | None = None) -> Operand:
        """A new vector, of offsets unless `dtype` says otherwise."""
        dtype = dtype or self.offset_type
        return self.vector_at(self.extras.vector(count, dtype), count, dtype)

    def vector_at(self, position: int, count: int, dtype: torch.dtype) -> Operand:
        return Operand(position, TensorSpec((count,), (1,), dtype, self.extras.device, 0, True))

    def launch(
        self,
        kernel: Any,
        tasks: int,
        tensors: Sequence[Operand],
        scalars: tuple[int, ...],
        constants: dict[str, Any],
        buffer_bytes: int,
    ) -> None:
        pointers = tuple([each.position for each in tensors])
        dtypes = tuple([each.spec.dtype for each in tensors])
        constants["WIDE"] = self.wide
        self.launches.append(
            task_launch(
                self.target,
                kernel,
                tasks,
                pointers,
                dtypes,
                scalars,
                constants,
                self.wide,
                buffer_bytes,
            )
        )

    def tile(self, width: int, lanes: int, longest: int) -> tuple[int, int]:
        """The rows and columns of a tile of `lanes` elements, with at most `longest` in a row."""
        columns = min(next_power_of_two(width), longest, lanes)
        return lanes // columns, columns

    def plan(self, result: TensorSpec, size: int) -> Plan:
        launches = chained(self.target, self.launches)
        return Plan(result, launches, self.shape_class, size, extras=tuple(self.extras))


def layout_of(tensor: Operand, stride: int, width: int, vec: int, *row_strides: int) -> int:
    """How rows of `width` elements, `stride` apart, lie for accesses of `vec` elements."""
    if stride != 1:
        return int(STRIDED.value)
    aligned = not tensor.spec.misalignment and gcd(vec, width, tensor.start, *row_strides) == vec
    return int((ALIGNED if aligned and vec > 1 else ADJACENT).value)


def vector_length(*tensors: Operand) -> int:
    return VECTOR_BYTES // min([each.spec.dtype.itemsize for each in tensors])


def as_words(tensor: Operand) -> Operand:
    """The tensor as integers of the same width, for a kernel that only moves it."""
    shape, strides, dtype, *rest = tensor.spec
    if dtype.itemsize not in WORDS:
        raise Decline(f"{dtype} is wider than a word")
    spec = TensorSpec._make((shape, strides, WORDS[dtype.itemsize], *rest))
    return Operand(tensor.position, spec, tensor.start)


def halves(value: complex, dtype: torch.dtype) -> tuple[int, int]:
    """The bits of `value` as a `dtype`, in the two signed 32-bit scalars of `tiles.number`."""
    try:
        scalar = torch.scalar_tensor(value, dtype=dtype, device="cpu")
    except RuntimeError:
        raise Decline(f"the scalar does not fit {dtype}") from None
    bits = int(scalar.view(WORDS[dtype.itemsize]).tolist())  # type: ignore[call-overload]
    low = _signed(bits)
    return low, _signed((bits - low) >> 32)


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31
