"""What kernels that move whole rows share. Each task is a tile of some rows by some columns.

They keep to the forks' subset of Triton, so the same kernels serve every vendor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opreg.blocks.division import divide, magic, widen
from opreg.core.geometry import VECTOR_BYTES, cdiv, is_aligned, next_power_of_two
from opreg.core.language import jit, tl
from opreg.core.op import WARPS, Target, powers_of_two
from opreg.core.plan import INT32_LIMIT, Config, Decline, Launch, TensorSpec
from opreg.core.tasks import task_launch

KERNEL_FLOATS = (torch.float16, torch.bfloat16, torch.float32)

CLASSES = ("short_rows", "long_rows", "unaligned")
SHORT_ROW_BYTES = 1024
SETTINGS = {
    "BLOCK": powers_of_two(64, 2**18),  # elements in a tile
    "ROWS": powers_of_two(1, 2**10),  # at most, where rows are shorter than a block
    "num_warps": WARPS,
}
LANE_BYTES = 20  # of a core's buffer: a value in and out, both double-buffered, and a sum


@jit
def tile(
    task: tl.tensor,
    pieces: tl.tensor,
    multiplier: tl.tensor,
    code: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The task's rows and columns, given `magic(pieces)` of the pieces in a row."""
    band = divide(task, pieces, multiplier, code, False, False)
    piece = tl.cast(task, tl.int32) - band * pieces.to(tl.int32)
    return band_rows(band, ROWS), piece * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@jit
def band_rows(band: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A lone row is a scalar, which an NPU can turn into one transfer."""
    row = tl.cast(band, tl.int32) * ROWS
    if ROWS > 1:
        row = row + tl.arange(0, ROWS)
    return row


@jit
def down(per_row: tl.tensor) -> tl.tensor:
    """A value for each row, shaped to broadcast against a tile."""
    if len(per_row.shape) > 0:
        per_row = per_row[:, None]
    return per_row


@jit
def at(
    base: tl.tensor,
    row: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    VEC: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """Pointers to those columns of those rows. `stride` counts vectors of `VEC` elements."""
    pointers = base + down(widen(row, WIDE) * (stride * VEC)) + column
    if VEC > 1:
        pointers = tl.multiple_of(pointers, [16, 16])
    return pointers


class Tiling(NamedTuple):
    """How an op cuts rows of `width` elements into tasks."""

    target: Target
    shape_class: str
    config: Config
    width: int
    vec: int
    rows: int
    columns: int
    wide: bool

    @property
    def pieces(self) -> int:
        return cdiv(self.width, self.columns) or 1

    def tasks(self, rows: int) -> int:
        return cdiv(rows, self.rows) * self.pieces

    def stride(self, tensor: TensorSpec, dim: int = 0) -> int:
        return tensor.strides[dim] // self.vec

    def launch(
        self,
        kernel: Any,
        tasks: int,
        pointers: dict[int, torch.dtype] | Sequence[tuple[int, torch.dtype]],
        scalars: Sequence[int],
        **constants: Any,
    ) -> Launch:
        """The kernel's scalars begin `tasks, width, pieces, multiplier, code`."""
        if tasks >= INT32_LIMIT:
            raise Decline("there are too many rows")
        positions, dtypes = zip(*(pointers.items() if isinstance(pointers, dict) else pointers))
        constants |= {"ROWS": self.rows, "COLUMNS": self.columns, "VEC": self.vec}
        constants |= {"WIDE": self.wide, "num_warps": self.config["num_warps"]}
        scalars = (tasks, self.width // self.vec, *magic(self.pieces), *scalars)
        buffer_bytes = self.rows * self.columns * LANE_BYTES
        return task_launch(
            self.target,
            kernel,
            tasks,
            positions,
            dtypes,
            scalars,
            constants,
            self.wide,
            buffer_bytes,
        )


def tiling(target: Target, *tensors: TensorSpec) -> Tiling:
    """For tensors of one dtype, whose last dims are the rows."""
    vec = vector_of(*tensors)
    is_short = tensors[0].shape[-1] * tensors[0].dtype.itemsize <= SHORT_ROW_BYTES
    shape_class = "unaligned" if vec == 1 else "short_rows" if is_short else "long_rows"
    return cut(target, shape_class, target.config(shape_class), vec, *tensors)


def vector_of(*tensors: TensorSpec) -> int:
    """The elements in 16 bytes if every row of every tensor is made of such vectors, or else 1."""
    vec = VECTOR_BYTES // tensors[0].dtype.itemsize
    for each in tensors:
        if each.strides[-1] != 1 or not is_aligned(each, vec, each.shape[-1], *each.strides[:-1]):
            return 1
    return vec


def cut(target: Target, shape_class: str, config: Config, vec: int, *tensors: TensorSpec) -> Tiling:
    width = tensors[0].shape[-1]
    columns = min(config["BLOCK"], next_power_of_two(max(width, 16)))
    rows = min(config["BLOCK"] // columns, config["ROWS"])
    wide = any(max(tensor.span, *tensor.strides) >= INT32_LIMIT for tensor in tensors)
    return Tiling(target, shape_class, config, width, vec, rows, columns, wide)


def need_rows(tensor: TensorSpec, dtypes: Sequence[torch.dtype] | None = KERNEL_FLOATS) -> None:
    if len(tensor.shape) != 2 or (dtypes is not None and tensor.dtype not in dtypes):
        raise Decline("the rows are not a matrix of a dtype that the kernel takes")
    if tensor.shape[1] > 1 and tensor.strides[1] != 1 and tensor.numel:
        raise Decline("a row's elements are not adjacent")


def need_dense(tensor: TensorSpec, rank: int, dtypes: Sequence[torch.dtype]) -> None:
    if len(tensor.shape) != rank or tensor.dtype not in dtypes or not tensor.contiguous:
        raise Decline("the ids or weights are not dense, or of another rank or dtype")
    if tensor.numel >= INT32_LIMIT:
        raise Decline("there are too many ids")
