"""How the matmul kernels read, multiply and write tiles. `operands.py` is the host's half.

A matrix is stored as rows that lie `pitch` apart, whose elements lie `step` apart. If it is
`FLIPPED`, the kernel wants its transpose. Its `RUN` says how it is reached: 0 for any step, else
the number of adjacent elements that are aligned together, or one of the kinds of descriptor below.

Every kernel adds a row's products in the order of the inner dim, in fp32, whatever its tiles.
"""

from __future__ import annotations

from opreg.blocks.forks import with_descriptors
from opreg.blocks.ordered import as_stored
from opreg.blocks.sizes import whole_runs
from opreg.core.language import jit, tl

DESCRIBED = tl.constexpr(-1)  # the chip copies whole tiles, and checks their bounds
RAGGED = tl.constexpr(-2)  # the same, but each access says where the rows end
FAR = tl.constexpr(2**30)


# fmt: off
@jit
def source_of(
    base: tl.tensor, batches: int, height: int, width: int, stride: int, pitch: int,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, FLIPPED: tl.constexpr,
) -> tl.tensor:
    """What `read` and `write` take for `[batches, height, width]`, in tiles of one shape."""
    if RUN < 0:
        return _describe(base, batches, height, width, stride, pitch, HEIGHT, WIDTH, RUN, FLIPPED)
    else:
        return base


@with_descriptors
def _describe(
    base: tl.tensor, batches: int, height: int, width: int, stride: int, pitch: int,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, FLIPPED: tl.constexpr,
) -> tl.tensor:
    stride = tl.where(stride == 0, pitch, stride)  # see `_corner`
    if RUN == RAGGED:
        # Matrix `[FAR, n]` is the FAR rows that end just before row `n`: FAR steps of the first
        # stride wrap around to FAR rows back. Moving `base` back would be simpler, but the chip
        # may touch it when a load lies outside the matrix.
        back = 2**64 // FAR - tl.cast(pitch, tl.int64)
        return tl.make_tensor_descriptor(
            base, [FAR + 1, height + 1, FAR, width], [back, pitch, pitch, 1], [1, 1, HEIGHT, WIDTH]
        )
    elif FLIPPED:
        shape = [batches, width, height]
        return tl.make_tensor_descriptor(base, shape, [stride, pitch, 1], [1, WIDTH, HEIGHT])
    else:
        shape = [batches, height, width]
        return tl.make_tensor_descriptor(base, shape, [stride, pitch, 1], [1, HEIGHT, WIDTH])


@jit
def read(
    source: tl.tensor, batch: int, row: int, column: int, height: int, width: int,
    stride: int, pitch: int, step: int,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, FLIPPED: tl.constexpr,
) -> tl.tensor:
    """The tile that begins at `row` and `column`, with zeros past `height` and `width`."""
    if FLIPPED:
        return tl.trans(_read(
            source, batch, column, row, width, height, stride, pitch, step, WIDTH, HEIGHT, RUN
        ))
    else:
        return _read(
            source, batch, row, column, height, width, stride, pitch, step, HEIGHT, WIDTH, RUN
        )


@jit
def _read(
    source: tl.tensor, batch: int, row: int, column: int, height: int, width: int,
    stride: int, pitch: int, step: int,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:
    if RUN < 0:
        tile = source.load(_corner(batch, row, column, height, stride, RUN))
        return tl.reshape(tile, [HEIGHT, WIDTH])
    else:
        rows = row + tl.arange(0, HEIGHT)
        starts = _starts(source, batch, rows, stride, pitch, RUN)
        return read_rows(starts, rows < height, column, width, step, WIDTH, RUN)


@jit
def read_rows(
    starts: tl.tensor, live: tl.tensor, column: int, width: int, step: int,
    WIDTH: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:
    """A tile of rows that may start anywhere."""
    places, inside = _places(starts, column, width, step, WIDTH, RUN)
    return tl.load(places, live[:, None] & inside, 0.0)


@jit
def write(
    source: tl.tensor, tile: tl.tensor, batch: int, row: int, column: int, height: int, width: int,
    stride: int, pitch: int, step: int, RUN: tl.constexpr,
) -> None:
    if RUN < 0:
        tile = tl.reshape(tile.to(source.dtype), source.block_shape)
        source.store(_corner(batch, row, column, height, stride, RUN), tile)
    else:
        rows = row + tl.arange(0, tile.shape[0])
        starts = _starts(source, batch, rows, stride, pitch, RUN)
        places, inside = _places(starts, column, width, step, tile.shape[1], RUN)
        tl.store(places, tile.to(source.dtype.element_ty), (rows < height)[:, None] & inside)


@jit
def _corner(
    batch: int, row: int, column: int, end: int, stride: int, RUN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's coordinates in its descriptor."""
    row, column, end = tl.cast(row, tl.int32), tl.cast(column, tl.int32), tl.cast(end, tl.int32)
    if RUN == RAGGED:
        return tl.full([], FAR, tl.int32), end, FAR - end + row, column
    else:
        # A descriptor cannot repeat one matrix, so it is told of a stride that is never used.
        return tl.where(stride == 0, 0, batch).to(tl.int32), row, column


@jit
def _starts(
    base: tl.tensor, batch: int, rows: tl.tensor, stride: int, pitch: int, RUN: tl.constexpr
) -> tl.tensor:
    return base + batch * whole_runs(stride, RUN) + rows * whole_runs(pitch, RUN)


@jit
def _places(
    starts: tl.tensor, column: int, width: int, step: int, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    lanes = tl.arange(0, WIDTH)[None, :]
    inside = lanes < whole_runs(width - column, RUN)
    if RUN == 0:
        column, lanes = column * step, lanes * step
    return starts[:, None] + lanes + whole_runs(column, RUN), inside


@jit
def tile_of(task: int, down: int, across: int, STACK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its place in a grid of tiles. Tasks go down a stack of them before they move right, so that
    those which run together share both factors in the cache.
    """
    above, within = task // (STACK * across) * STACK, task % (STACK * across)
    stacked = tl.minimum(down - above, STACK)
    return above + within % stacked, within // stacked


@jit
def steps_of(depth: int, DEPTH: tl.constexpr) -> tl.tensor:
    """At least one, so that the compiler can join the loop to the one over tasks."""
    steps = tl.maximum(tl.cdiv(depth, DEPTH), 1)
    tl.assume(steps > 0)
    return steps


@jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if TF32:
        return tl.dot(_nearest_tf32(a), _nearest_tf32(b), total, input_precision="tf32")
    else:
        return tl.dot(a, b, total, input_precision="ieee")


@jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low 13 bits, which alone would shrink every product."""
    raised = (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(x == x, raised, x)


@jit
def part_of(tile: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """One of 1, 2, 4 or 8 runs of the tile's columns. Finishing each in turn takes less memory."""
    if PARTS == 8:
        return _half(_half(_half(tile, PART // 4), PART // 2 % 2), PART % 2)
    elif PARTS == 4:
        return _half(_half(tile, PART // 2), PART % 2)
    elif PARTS == 2:
        return _half(tile, PART)
    else:
        return tile


@jit
def _half(tile: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    halves = tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2])
    left, right = tl.split(tl.permute(halves, [0, 2, 1]))
    if RIGHT:
        return right
    else:
        return left


@jit
def scaled(total: tl.tensor, alpha: float, DTYPE: tl.constexpr, FIXED: tl.constexpr) -> tl.tensor:
    """If `FIXED`, `addmm` rounds as `mm`, `mul` and `add` would: `linear` may take either way."""
    return as_stored(as_stored(total, DTYPE, FIXED) * alpha, DTYPE, FIXED)


@jit
def with_bias(result: tl.tensor, bias: tl.tensor, beta: float) -> tl.tensor:
    """With its rounding spelled out, so that no two kernels' compiles can differ."""
    return tl.fma(bias.to(tl.float32), beta, result)
# fmt: on
