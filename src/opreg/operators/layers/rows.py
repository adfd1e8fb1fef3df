"""What the layers add to `blocks/rows`. They all work on rows that run along the last dim."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from opreg.blocks.row_tiles import KERNEL_FLOATS
from opreg.blocks.rows import layout
from opreg.blocks.rows.fold import Fold, Operand, fold_launches
from opreg.blocks.rows.layout import arrange, dims_of, require, tile
from opreg.blocks.rows.tiles import _pointers
from opreg.core.floats import float_bits
from opreg.core.geometry import VECTOR_BYTES, dense_like, gcd
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Config, Decline, Launch, TensorSpec, extra
from opreg.core.tasks import as_float

# Of a kernel that takes one tile a task. One that sums a weight's gradient has `layout.SETTINGS`.
SETTINGS = {name: layout.SETTINGS[name] for name in ("BLOCK", "WIDTH", "num_warps", "evict_first")}


# fmt: off
@jit
def padded(
    origin: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor, rows: tl.tensor,
    length: tl.tensor, step: tl.tensor, pitch: tl.tensor, RUN: tl.constexpr, EVICT: tl.constexpr,
) -> tl.tensor:
    """A tile in fp32, with zeros past its rows and columns."""
    pointers = _pointers(origin, r, c, start, step, pitch, RUN)
    mask = (r < rows) & (c < length - start)
    return tl.load(pointers, mask, 0.0, eviction_policy=EVICT).to(tl.float32)


@jit
def read_weights(
    weight: tl.tensor, offset: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor,
    length: tl.tensor, RUN: tl.constexpr,
) -> tl.tensor:
    """Short ones are read for every row, or the compiler would lay the tile out to suit them."""
    if (c.shape[1] > 1024) | (RUN == 1):
        r = tl.arange(0, 1)[:, None]
    return padded(weight, r, c, start, r.shape[0], length, 1, 0, RUN, "") + as_float(offset)
# fmt: on


def need_alike(*tensors: TensorSpec) -> None:
    for tensor in tensors:
        if not isinstance(tensor, TensorSpec):
            raise Decline("an argument is not a tensor")
        require(tensor, KERNEL_FLOATS)
        if not tensor.shape or tensor.shape != tensors[0].shape:
            raise Decline("the shapes do not match")


def need_weight(weight: TensorSpec, length: int) -> None:
    need_alike(weight)
    if weight.shape != (length,) or not weight.contiguous:
        raise Decline("the weight is strided, or not as long as a row")


def number_bits(value: float) -> int:
    if not isinstance(value, Real):
        raise Decline("eps or offset is not a number")
    return float_bits(value)


def result_like(tensor: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    return dense_like(tensor, tensor.shape)._replace(dtype=dtype or tensor.dtype)


class Tiled:
    """Tensors of one shape, cut into tiles whose columns are always a row's elements."""

    def __init__(
        self,
        target: Target,
        config: Config,
        tensors: Sequence[TensorSpec],
        working_bytes: int,
        fixed: bool = False,
    ) -> None:
        """The last tensor is one that is written."""
        need_alike(*tensors)
        *kept, along = dims_of(*tensors)
        rows = arrange(along, kept)._replace(outer=False)
        config = {"stages": 1, **config}
        self.tiling = tile(target, rows, config, tensors, working_bytes, False, fixed)
        self._strides = [*zip(tensors, rows.strides)]
        # Vectors of different lengths would have to be dealt out again through shared memory.
        self._vector = VECTOR_BYTES // max(tensor.dtype.itemsize for tensor in tensors)

    def strides(self, tensor: TensorSpec) -> tuple[int, ...]:
        """Of one of the tensors, or else of a dense row such as a weight."""
        return next((strides for each, strides in self._strides if each is tensor), (1, 0))

    def run(self, tensor: TensorSpec | None) -> int | None:
        """The `RUN` of one of the tensors, or else of a dense row such as a weight."""
        if tensor is None:
            return None
        strides = self.strides(tensor)
        return min(self._vector, self.tiling.run(tensor, strides, written=True))

    def constants(self, wide: bool) -> dict[str, Any]:
        constants = self.tiling.constants(wide)
        for unused in ("AXIS", "SKEW", "STAGES"):
            del constants[unused]
        return constants | {"UNIT": gcd(8, self.tiling.layout.length)}


def stages_for(config: Config, tile_bytes: int, tasks_per_core: int) -> int:
    """As many as fit, when each task on a core loads tiles of this size ahead."""
    return min(config["stages"], 1 + layout.MAX_STAGED_BYTES // (tile_bytes * tasks_per_core))


def sum_shares(
    target: Target, config: Config, extras: list[TensorSpec | None], shares: int, total: int
) -> tuple[Launch, ...]:
    """Add up the tasks' shares of a gradient, in a fixed order. Both are numbers of `extras`."""
    source, result = extras[shares], extras[total]
    assert source is not None
    assert result is not None
    length = result.numel
    tasks = source.numel // length
    return fold_launches(
        target,
        config,
        Fold("sum", torch.float32, tasks, layout.is_wide(source)),
        Operand(source, extra(shares)),
        Operand(result, extra(total)),
        [(tasks, (length, 0))],
        [(length, (1, 1))],
        extras,
        first=False,
    )
