"""Walk tensors of any layout line by line, for kernels that put reach before speed.

A *line* runs along one dim, and a task takes one tile of it. A kernel gets `Lines.shape` as its
`length, rows, batches`, and for each tensor a `step` along a line and the three strides that
`start_of` takes.
"""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

import torch

from opreg.blocks.rows.layout import arrange, dims_of
from opreg.core.geometry import Dim, cdiv, dense_strides, memory_order, merge_dims
from opreg.core.language import jit, tl
from opreg.core.launching import launch
from opreg.core.op import Target, powers_of_two
from opreg.core.plan import Decline, Launch, TensorSpec

SETTINGS = {"BLOCK": powers_of_two(32, 2**16)}
MANY_DIMS = "over four dims that do not merge"
SHORT = 32
LANE_BYTES = 160  # of a core's buffer, with room for strided loads and 64-bit values


class Lines(NamedTuple):
    shape: tuple[int, int, int]
    count: int  # type: ignore[assignment]
    strides: tuple[tuple[int, ...], ...]  # for each tensor

    @property
    def length(self) -> int:
        return self.shape[0]

    def tasks(self, block: int) -> tuple[int, int]:
        """All the tasks, and those of one line."""
        tiles = cdiv(self.length, block)
        return self.count * tiles, tiles


def lines_along(dim: int, *tensors: TensorSpec) -> Lines:
    """The tensors' shapes may differ in that dim. The first one's counts."""
    dims = dims_of(*tensors)
    return _lines(dims.pop(dim), dims)


def lines_through(*tensors: TensorSpec) -> Lines:
    """Lines along the last tensor's memory, unless they would be short."""
    dims = merge_dims(sorted(dims_of(*tensors), key=lambda dim: dim[1][-1]))
    dims.sort(key=lambda dim: -min(dim[0], SHORT))
    along, *others = dims or [(1, (1,) * len(tensors))]
    return _lines(along, others)


def _lines(along: Dim, others: list[Dim]) -> Lines:
    rows = arrange(along, others)
    inner, outer = rows.batches
    return Lines((rows.length, rows.rows, inner), rows.rows * inner * outer, rows.strides)


def new(like: TensorSpec, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(shape, dense_strides(shape), dtype, like.device, 0, True)


def new_like(tensor: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """As `torch.empty_like` lays it out."""
    if tensor.contiguous:
        return new(tensor, tensor.shape, dtype)
    strides = dense_strides(tensor.shape, memory_order(tensor.shape, [tensor.strides]))
    return TensorSpec(tensor.shape, strides, dtype, tensor.device)


def need_dtype(tensor: TensorSpec, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise Decline(f"no kernel for {tensor.dtype}")


def block_of(target: Target, lane_bytes: int = LANE_BYTES) -> int:
    return target.device.limits.lanes_within(target.config("any")["BLOCK"], lane_bytes)


def spread(target: Target, kernel: Any, tasks: int, /, *args: Any, **kwargs: Any) -> Launch:
    """`launch`, with one program for each task, or for each core where cores are few."""
    limits = target.device.limits
    programs = min(tasks, limits.cores if limits.has_few_cores else limits.max_programs)
    return launch(kernel, programs, *args, **kwargs)


def strided_kernel(function: Callable[..., None]) -> Any:
    """`jit`, for a kernel that is compiled apart only for its steps."""
    names = signature(function).parameters
    general = [name for name in names if not (name.isupper() or name.endswith("_step"))]
    return jit(function, do_not_specialize=general)


# fmt: off
@jit
def tile_of(task: tl.tensor, tiles: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The task's line, and its places in that."""
    line = task // tiles
    return line, (task - line * tiles) * BLOCK + tl.arange(0, BLOCK)


@jit
def start_of(
    line: tl.tensor, rows: tl.tensor, batches: tl.tensor,
    pitch: tl.tensor, inner: tl.tensor, outer: tl.tensor,
) -> tl.tensor:
    batch = line // rows
    return line % rows * pitch + batch % batches * inner + batch // batches * outer
# fmt: on
