"""See a call's tensors as batches of rows, and cut those into the tiles of `tiles.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opreg.blocks.ordered import fixed_columns
from opreg.core.geometry import (
    VECTOR_BYTES,
    Dim,
    cdiv,
    dense_strides,
    gcd,
    merge_dims,
    next_power_of_two,
)
from opreg.core.op import FLAG, WARPS, Target, powers_of_two
from opreg.core.plan import INT32_LIMIT, Config, Decline, TensorSpec

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

CLASSES = ("short", "medium", "long", "outer_short", "outer", "narrow")
SETTINGS = {
    "BLOCK": powers_of_two(64, 2**17),
    "WIDTH": powers_of_two(16, 2**17),
    "TASKS_PER_CORE": range(1, 257),
    "num_warps": WARPS,
    "stages": range(1, 7),
    "evict_first": FLAG,
}

SHORT, MEDIUM, OUTER_SHORT = 512, 16384, 32  # the longest rows of these classes
NARROW = 256  # elements in a batch, under which tiles are mostly empty
SKEW_FROM = 128  # shorter rows would be mostly edges
MAX_RANK = 64  # PyTorch's reductions take no more
MAX_STAGED_BYTES = 192 * 1024  # of shared memory, for tiles that are loaded ahead
MAX_WARPS = 16  # of 64 threads, on some GPUs

# Where a core manages its own buffer: a transfer moves whole blocks of this size.
TRANSFER_BYTES = 32


class Rows(NamedTuple):
    length: int
    rows: int  # in a batch
    batches: tuple[int, int]  # inner and outer
    strides: tuple[tuple[int, ...], ...]  # for each tensor: step, pitch, and those of the batches
    outer: bool  # in some input, rows lie closer together than a row's elements

    @property
    def shape_class(self) -> str:
        return self.class_with(NARROW)

    def class_with(self, narrow: int) -> str:
        if self.length * self.rows < narrow < self.batches[0] * self.batches[1]:
            return "narrow"
        if self.outer:
            return "outer_short" if self.length <= OUTER_SHORT else "outer"
        return "short" if self.length <= SHORT else "medium" if self.length <= MEDIUM else "long"


class Tiling(NamedTuple):
    layout: Rows
    rows: int
    columns: int
    skew: int  # the vector to whose boundary tiles are moved back, or 0
    tiles: int  # along a row
    bands: int  # of `rows` rows, in a batch
    warps: int
    stages: int
    eviction: str
    few_cores: bool
    buffer_bytes: int

    @property
    def all_bands(self) -> int:
        return self.bands * self.layout.batches[0] * self.layout.batches[1]

    @property
    def scalars(self) -> tuple[int, ...]:
        return self.bands, self.layout.batches[0], self.layout.rows, self.layout.length

    def over(self, layout: Rows) -> Tiling:
        """The same tiles, on rows of another length that are not skewed."""
        return self._replace(layout=layout, tiles=cdiv(layout.length, self.columns))

    def constants(self, wide: bool) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "COLS": self.columns,
            "AXIS": 0 if self.layout.outer else 1,
            "SKEW": self.skew,
            "BATCHED": self.layout.batches[0] > 1,
            "WIDE": wide,
            # What the length is a multiple of, so that one comparison masks a whole vector.
            "UNIT": 1 if self.layout.outer or self.layout.length % 8 else 8,
            "LOOPS": self.few_cores,
            "EVICT": self.eviction,
            "STAGES": self.stages,
            "num_warps": self.warps,
        }

    def run(self, tensor: TensorSpec, strides: Sequence[int], written: bool = False) -> int:
        """The tensor's `RUN`. A load may read on to the end of a vector, but a store may not."""
        if self.skew and strides[0] == 1:
            return self.skew
        step, pitch, *batches = strides
        if step == 1:
            sign, lanes, extent, other = 1, self.columns, self.layout.length, pitch
        elif pitch == 1 and self.layout.outer:
            sign, lanes, extent, other = -1, self.rows, self.layout.rows, step
        else:
            return 0
        size = tensor.dtype.itemsize
        widest = 1 if self.few_cores else min(lanes, VECTOR_BYTES // size)
        return sign * gcd(widest, tensor.misalignment // size, other, *batches, extent * written)

    def run_of_results(self, tensor: TensorSpec, strides: Sequence[int]) -> int:
        """The `RUN` of a tensor that is written one value a row."""
        if strides[1] != 1:
            return 0
        if not self.layout.outer:
            return -1
        # The step leads to another part's results, so only its alignment counts.
        return self.run(tensor, (strides[0] * (strides[0] != 1), *strides[1:]), written=True)


def require(tensor: TensorSpec, dtypes: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        raise Decline(f"no kernel for {tensor.dtype}")
    if 0 in tensor.shape:
        raise Decline("the input is empty")
    if len(tensor.shape) > MAX_RANK:
        raise Decline(f"the input has over {MAX_RANK} dims")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Narrow integers wrap to the same result from 32 bits as from 64."""
    if dtype.itemsize == 8:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def summed_type(input: TensorSpec, dtype: torch.dtype | None) -> torch.dtype:
    """The type of a sum, and of its terms."""
    floating = input.dtype.is_floating_point
    if dtype is None:
        return input.dtype if floating else torch.int64
    if dtype not in (FLOATS if floating else FLOATS + INTEGERS[1:]):
        raise Decline(f"no kernel sums {input.dtype} as {dtype}")
    return dtype


def term_for(tensor: TensorSpec, term: torch.dtype) -> torch.dtype | None:
    """The `TERM` of `tiles.as_term`."""
    return None if torch.bool in (tensor.dtype, term) else term


def is_wide(*tensors: TensorSpec) -> bool:
    return any(max(tensor.span, tensor.numel) >= INT32_LIMIT for tensor in tensors)


def scratch(like: TensorSpec, count: int, dtype: torch.dtype) -> TensorSpec:
    return TensorSpec((count,), (1,), dtype, like.device, 0, True)


def dims_of(*tensors: TensorSpec) -> list[Dim]:
    """Outermost first. A 0-dim tensor has one element along dim 0."""
    dims = list(zip(tensors[0].shape, zip(*[tensor.strides for tensor in tensors])))
    return dims or [(1, (1,) * len(tensors))]


def arrange(along: Dim, kept: Sequence[Dim]) -> Rows:
    """Rows that run `along` one dim. The last tensor is the one written."""
    length, steps = along
    if length == 1:
        steps = (0,) * len(steps)  # PyTorch allows any stride here, however large
    dims = merge_dims(sorted(kept, key=lambda dim: dim[1][-1]))
    if len(dims) > 3:
        raise Decline("the rows lie along more than three dims that do not merge")
    # An input that repeats one value along the row has a say only if it is alone.
    inputs = [(tensor, step) for tensor, step in enumerate(steps[:-1]) if step] or [(0, 2)]
    closer = [
        (tensor, dim[1][tensor], n)
        for tensor, step in inputs
        for n, dim in enumerate(dims)
        if dim[1][tensor] and (length == 1 or dim[1][tensor] < step)
    ]
    if closer:
        dims.insert(0, dims.pop(min(closer)[2]))
    elif len(dims) > 1:
        dims.sort(key=lambda dim: -min(dim[0], 32))  # enough rows to fill a tile
    dims += [(1, (0,) * len(steps))] * (3 - len(dims))
    strides = tuple(zip(steps, *[dim[1] for dim in dims]))
    return Rows(length, dims[0][0], (dims[1][0], dims[2][0]), strides, bool(closer))


def tile(
    target: Target,
    layout: Rows,
    config: Config,
    tensors: Sequence[TensorSpec],
    working_bytes: int,
    may_skew: bool = True,
    fixed: bool = False,
) -> Tiling:
    """`BLOCK` elements a tile, at most `WIDTH` of them along memory. Where `WIDTH` is the larger,
    a row of up to that length gets one tile, and more warps.

    `tensors` are those that move in whole tiles. The kernel holds `working_bytes` more an element.
    If `fixed`, only a row's length decides how it is cut.
    """
    limits = target.device.limits
    block, width = config["BLOCK"], config["WIDTH"]
    element = skew = 0
    least = 1
    if limits.has_few_cores:
        element = working_bytes
        for tensor, strides in zip(tensors, layout.strides):
            adjacent = strides[layout.outer] == 1
            element += 2 * (tensor.dtype.itemsize if adjacent else TRANSFER_BYTES)  # two buffers
        room = 1 << (limits.buffer_bytes // element).bit_length() - 1
        block, width, least = min(block, room), min(width, room), TRANSFER_BYTES
    elif may_skew and not fixed and not layout.outer and layout.length >= SKEW_FROM:
        skew = _shared_skew(layout, tensors)

    reach = layout.length + max(skew - 1, 0)
    columns = next_power_of_two(reach)
    if fixed:
        columns = max(least, fixed_columns(target, layout.length))
        rows = max(1, block // columns)
    elif layout.outer:
        most_rows = max(next_power_of_two(layout.rows), least)
        columns = min(columns, max(1, block // min(most_rows, width)))
        rows = min(most_rows, block // columns)
    else:
        columns = max(least, columns if columns <= width else min(width, block))
        rows = max(1, block // columns)
    warps = min(max(1, config["num_warps"] * rows * columns // block), MAX_WARPS)
    tiles, bands = cdiv(reach, columns), cdiv(layout.rows, rows)
    staged = rows * columns * 2 * tensors[0].dtype.itemsize
    return Tiling(
        *(layout, rows, columns, skew, tiles, bands, warps),
        stages=min(config["stages"], 1 + MAX_STAGED_BYTES // staged),
        eviction="evict_first" if config["evict_first"] else "",
        few_cores=limits.has_few_cores,
        buffer_bytes=rows * columns * element,
    )


def _shared_skew(layout: Rows, tensors: Sequence[TensorSpec]) -> int:
    """Rows that are off the 16-byte grid still move in vectors, if every tensor's are off alike."""
    size = tensors[0].dtype.itemsize
    vector = VECTOR_BYTES // size
    phases = []
    for tensor, (step, *others) in zip(tensors, layout.strides):
        if step != 1 or tensor.dtype.itemsize != size:
            return 0
        phases.append((tensor.misalignment, *[stride % vector for stride in others]))
    return (
        vector
        if phases.count(phases[0]) == len(phases) and (any(phases[0]) or layout.length % vector)
        else 0
    )


def tiles_ahead(
    target: Target, tiling: Tiling, config: Config, inputs: Sequence[TensorSpec]
) -> tuple[int, int]:
    """How many tiles ahead of its own a task prefetches, or 0, and the elements of a mean tile.

    It takes the inputs as flat, so tiles must walk each from one end to the other.
    """
    layout, tiles = tiling.layout, tiling.all_bands * tiling.tiles
    sizes, share = (layout.length, layout.rows, *layout.batches), cdiv(inputs[0].numel, tiles)
    reach = config["ahead"] // sum([tensor.dtype.itemsize for tensor in inputs])
    if not target.device.looks_ahead or (layout.outer and 2 * layout.length * layout.rows > reach):
        return 0, share
    dense = dense_strides(sizes, (1, 0, 2, 3) if layout.outer else range(4))
    for strides in layout.strides[: len(inputs)]:
        if any(size > 1 and found != due for size, found, due in zip(sizes, strides, dense)):
            return 0, share
    return reach // share, share


def wanted_parts(target: Target, tiling: Tiling, config: Config) -> int:
    """Of each row, so that every core has work."""
    tasks: int = target.device.limits.cores * config["TASKS_PER_CORE"]
    return tasks // tiling.all_bands


def split(target: Target, tiling: Tiling, config: Config, most: int) -> tuple[int, int]:
    """Into how many parts to cut each row, and the tiles in a part."""
    steps = cdiv(tiling.tiles, max(1, min(wanted_parts(target, tiling, config), most)))
    return cdiv(tiling.tiles, steps), steps
