"""What the indexing kernels share. They keep to what every vendor's Triton accepts.

A *tile* is `ROWS` rows of `COLUMNS` elements. With one row, whatever belongs to a row is a scalar,
which chips with a few large cores need in order to move the row in one transfer.
"""

from __future__ import annotations

from opreg.core.language import jit, tl
from opreg.core.tasks import as_float

# How the elements of a row lie in memory.
STRIDED = tl.constexpr(0)
ADJACENT = tl.constexpr(1)
ALIGNED = tl.constexpr(2)  # and each row starts on a 16-byte boundary


@jit
def rows_from(first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        return first
    else:
        return first + tl.arange(0, ROWS)


@jit
def down(per_row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Shaped to broadcast over a tile. Loaded in that shape, it would be once for each column."""
    if ROWS == 1:
        return per_row
    else:
        return per_row[:, None]


@jit
def columns_from(first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        return first + tl.arange(0, COLUMNS)
    else:
        return first + tl.arange(0, COLUMNS)[None, :]


@jit
def most(per_row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        return per_row
    else:
        return tl.max(per_row)


@jit
def cells(
    pointer: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Pointers to a tile, given the offset of each row."""
    if LAYOUT == STRIDED:
        return pointer + row + column * stride
    elif LAYOUT == ADJACENT:
        return pointer + row + column
    elif ROWS == 1:
        return tl.multiple_of(pointer + row + column, 16)
    else:
        return tl.multiple_of(pointer + row + column, [16, 16])


@jit
def resolve(picks: tl.tensor, size: tl.tensor, wrap: tl.tensor) -> tl.tensor:
    """The indices, with `wrap` added to negative ones, and which of them are in range.

    The others become 0, as some chips carry out a scattered access even under a mask.
    """
    picks = tl.where(picks < 0, picks + wrap, picks)
    valid = (picks >= 0) & (picks < size)
    return tl.where(valid, picks, 0).to(size.dtype), valid


@jit
def number(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The value that `draft.halves` took apart."""
    if dtype == tl.float32:
        return as_float(low)
    elif dtype == tl.float64:
        return ((high.to(tl.int64) << 32) + low).to(tl.float64, bitcast=True)
    elif dtype == tl.int64:
        return (high.to(tl.int64) << 32) + low
    else:
        return low.to(dtype)
