"""How every kernel here finds, loads and stores a tile of rows.

A *row* runs along the dim that is reduced, wherever that lies in memory. A tile has `ROWS` rows by
`COLS` of their elements, which run along its axis `AXIS`. Each tensor comes with its `step` along a
row, its `pitch` from row to row, and a `RUN` that says what is adjacent in its memory: elements of
a row if positive, rows if negative, nothing if 0. A run of more than 1 is an aligned vector.
"""

from __future__ import annotations

from opreg.blocks.division import widen
from opreg.blocks.forks import load_unpadded
from opreg.core.language import jit, tl

CACHED = tl.constexpr("")  # the ordinary eviction policy


# fmt: off
@jit
def my_tasks(tasks: tl.tensor, LOOPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's range. A loop that is seen to run once vanishes, and costs no registers."""
    first = tl.program_id(0)
    if LOOPS:
        return first, tasks, tl.num_programs(0)
    else:
        return first, first + 1, 1


@jit
def lanes(
    ROWS: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The row and the column of each element of a tile."""
    r = tl.expand_dims(widen(tl.arange(0, ROWS), WIDE), AXIS)
    c = tl.expand_dims(widen(tl.arange(0, COLS), WIDE), 1 - AXIS)
    return r, c


@jit
def locate(
    band: tl.tensor, bands: tl.tensor, batches: tl.tensor, ROWS: tl.constexpr, BATCHED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The first row of a band of `ROWS` rows, and its place in the inner and the outer batch."""
    if BATCHED:
        batch = band // bands
        outer = batch // batches
        return (band - batch * bands) * ROWS, batch - outer * batches, outer
    else:
        return band * ROWS, 0, 0


@jit
def skew_of(origin: tl.tensor, r: tl.tensor, pitch: tl.tensor, SKEW: tl.constexpr) -> tl.tensor:
    """Elements by which each row starts past a vector's boundary. Its tiles start that early."""
    if SKEW > 0:
        address = (origin + r * pitch).to(tl.int64).to(tl.int32)
        return (address & 15) // (16 // SKEW)
    else:
        return 0


@jit
def within(c: tl.tensor, start: tl.tensor, length: tl.tensor, SKEW: tl.constexpr) -> tl.tensor:
    """Which columns of a tile that begins at `start` belong to the row."""
    if SKEW > 0:
        # A lane's place in its vector is a constant, so only vectors need registers.
        lane, vector = c & (SKEW - 1), start + (c & -SKEW)
        return (lane >= -vector) & (lane < length - vector)
    else:
        return c < length - start


@jit
def _pointers(
    origin: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor,
    step: tl.tensor, pitch: tl.tensor, RUN: tl.constexpr,
) -> tl.tensor:
    if RUN > 0:
        pointers = origin + (r * pitch + start) + c
    elif RUN < 0:
        pointers = origin + ((start + c) * step + r)
    else:
        pointers = origin + (r * pitch + (start + c) * step)
    if RUN * RUN > 1:
        BYTES: tl.constexpr = max(RUN, -RUN) * origin.dtype.element_ty.primitive_bitwidth // 8
        pointers = tl.multiple_of(pointers, [BYTES, BYTES])
    return pointers


@jit
def _in_vectors(
    r: tl.tensor, c: tl.tensor, rows: tl.tensor, columns: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """A mask that is rounded up to whole vectors. An aligned vector never leaves its page."""
    if RUN > 1:
        columns = (columns + (RUN - 1)) // RUN * RUN
    elif RUN < -1:
        rows = (rows + (-RUN - 1)) // -RUN * -RUN
    return (r < rows) & (c < columns)


@jit
def load(
    origin: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor, rows: tl.tensor,
    length: tl.tensor, step: tl.tensor, pitch: tl.tensor, RUN: tl.constexpr,
    EVICT: tl.constexpr = CACHED,
) -> tl.tensor:
    """Columns from `start` on. Lanes past `rows`, or not `within` the row, may hold anything."""
    pointers = _pointers(origin, r, c, start, step, pitch, RUN)
    mask = _in_vectors(r, c, rows, length - start, RUN)
    if EVICT == "":
        return load_unpadded(pointers, mask)
    else:
        return tl.load(pointers, mask, eviction_policy=EVICT)


@jit
def load_firsts(
    origin: tl.tensor, r: tl.tensor, rows: tl.tensor, pitch: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """One value a row. Loaded as a column, it would be fetched again for each lane of a vector."""
    row = tl.arange(0, r.shape[1 - AXIS]).to(r.dtype)
    return tl.expand_dims(load_unpadded(origin + row * pitch, row < rows), AXIS)


@jit
def load_row(
    origin: tl.tensor, start: tl.tensor, length: tl.tensor,
    COLS: tl.constexpr, AXIS: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:
    """One value a column. Across memory, a tile's shape would make the whole tile change layout."""
    if AXIS == 0:
        c = start + tl.arange(0, COLS)
        return load_unpadded(origin + c, c < length)[:, None]
    else:
        r, c = lanes(1, COLS, AXIS, False)
        return load(origin, r, c, start, 1, length, 1, 0, RUN)


@jit
def store(
    origin: tl.tensor, values: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor,
    rows: tl.tensor, length: tl.tensor, step: tl.tensor, pitch: tl.tensor,
    RUN: tl.constexpr, SKEW: tl.constexpr,
) -> None:
    """Whole vectors only. Unless rows are skewed, they must be made of nothing else."""
    if SKEW > 0:
        mask = _is_whole(c, start, length, SKEW) & (r < rows)
    else:
        mask = _in_vectors(r, c, rows, length - start, RUN)
    pointers = _pointers(origin, r, c, start, step, pitch, RUN)
    tl.store(pointers, values.to(origin.dtype.element_ty), mask)


@jit
def store_ends(
    origin: tl.tensor, values: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor,
    rows: tl.tensor, length: tl.tensor, pitch: tl.tensor, SKEW: tl.constexpr,
) -> None:
    """What `store` leaves of skewed rows."""
    mask = within(c, start, length, SKEW) & ~_is_whole(c, start, length, SKEW) & (r < rows)
    pointers = _pointers(origin, r, c, start, 1, pitch, SKEW)
    tl.store(pointers, values.to(origin.dtype.element_ty), mask)


@jit
def ends_of(skew: tl.tensor, length: tl.tensor, SKEW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The columns near the ends of one skewed row, and which of them `store` leaves."""
    c = tl.arange(0, 2 * SKEW)[None, :]
    is_end = (c < (-skew & SKEW - 1)) | (c >= 2 * SKEW - ((length + skew) & SKEW - 1))
    return tl.where(c < SKEW, c, length - 2 * SKEW + c), is_end


@jit
def _is_whole(c: tl.tensor, start: tl.tensor, length: tl.tensor, SKEW: tl.constexpr) -> tl.tensor:
    return (c >= (SKEW - 1 - start) // SKEW * SKEW) & (c < (length - start) // SKEW * SKEW)


@jit
def as_term(values: tl.tensor, TERM: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    """Under `dtype=`, PyTorch rounds or wraps each value to that type before it accumulates.

    `None` stands for bools: any value but 0 is true.
    """
    if TERM is None:
        if values.dtype == tl.bfloat16:
            values = values.to(tl.float32)
        values = values != 0
    elif values.dtype != TERM:
        values = values.to(ACC).to(TERM)
    return values.to(ACC)
# fmt: on
