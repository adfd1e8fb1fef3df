"""The pointwise kernels for GPUs.

Each argument of the function has a pointer, strides, a dtype in `SOURCES` and a way of being read
in `ACCESS`. A number's pointer is unused, and its bits stand in the place of its strides. The
result comes last in `strides` and `ACCESS`.
"""

from __future__ import annotations

from opreg.blocks.casts import number, operand, stored

# ruff: noqa: SIM300 - takes a constexpr for a constant
from opreg.blocks.lanes import dot, elements, units, unravel
from opreg.core.language import jit, tl

NUMBER = tl.constexpr(0)
ADJACENT = tl.constexpr(1)  # along dim 0
SINGLE = tl.constexpr(2)  # one element for each lane: dim 0 is broadcast, or has any stride
DENSE = tl.constexpr(3)  # aligned, and an element's offset is its flat position
DOWN = tl.constexpr(4)  # adjacent down a tile's rows


@jit
def _typed(pointer: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.uint8 if SOURCE == tl.int1 else SOURCE))


@jit
def _locate(
    pointer: tl.tensor,
    position: tl.tensor,
    coordinates: tl.tuple,
    strides: tl.tuple,
    ACCESS: tl.constexpr,
    VEC: tl.constexpr,
) -> tl.tensor:
    if ACCESS == DENSE:
        return tl.multiple_of(pointer + position, 16)
    elif ACCESS == ADJACENT:
        return elements(pointer, dot(coordinates, strides), VEC)
    else:
        return pointer + dot(coordinates, strides)


@jit
def pointwise_flat(
    inputs: tl.tuple,
    out: tl.tensor,
    total: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    FUNCTION: tl.constexpr,
    COMMON: tl.constexpr,
    WORKING: tl.constexpr,
    RESULT: tl.constexpr,
    OUT: tl.constexpr,
    SOURCES: tl.constexpr,
    ACCESS: tl.constexpr,
    BLOCK: tl.constexpr,
    VEC: tl.constexpr,
    BACKWARDS: tl.constexpr,  # start where the last kernel ended, which is still in cache
) -> None:
    """Any layout: each lane computes one unit of the result."""
    LAST: tl.constexpr = len(inputs)
    block = tl.num_programs(0) - 1 - tl.program_id(0) if BACKWARDS else tl.program_id(0)
    start = block.to(total.dtype) * BLOCK
    # Single elements make vectors only where there is no mask, so full blocks get their own code.
    for FULL in tl.static_range(2 if VEC == 1 else 1):
        if (VEC > 1) | ((start + BLOCK <= total) == (FULL == 1)):
            position = units(start, BLOCK, VEC)
            mask = (position < total) | (FULL == 1)
            coordinates = unravel(position, shape)
            values: tl.tuple = ()
            for k in tl.static_range(LAST):
                if ACCESS[k] == NUMBER:
                    values = values + (number(strides[k][0], WORKING),)
                else:
                    typed = _typed(inputs[k], SOURCES[k])
                    source = _locate(typed, position, coordinates, strides[k], ACCESS[k], VEC)
                    # Lanes past the end hold 1, which is safe to divide by.
                    loaded = tl.load(source, mask, 1)
                    values = values + (operand(loaded, SOURCES[k], COMMON, WORKING),)
            result = _locate(out, position, coordinates, strides[LAST], ACCESS[LAST], VEC)
            tl.store(result, stored(FUNCTION(*values), RESULT, OUT), mask)


@jit
def fill_masked(
    chosen: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    ACCESS: tl.constexpr,
    BLOCK: tl.constexpr,
    VEC: tl.constexpr,
) -> None:
    """`masked_fill_`, which writes only units with a chosen element, and reads only mixed ones."""
    position = units(tl.program_id(0).to(total.dtype) * BLOCK, BLOCK, VEC)
    coordinates = unravel(position, shape)
    source = _locate(chosen, position, coordinates, strides[0], ACCESS, VEC)
    fills = tl.load(source, position < total, 0) != 0
    value = strides[1][0].to(out.dtype.element_ty)
    result = elements(out, dot(coordinates, strides[2]), VEC)
    if ACCESS == ADJACENT:
        count = tl.sum(fills.to(tl.int32), 1, keep_dims=True)
        kept = tl.load(result, (count > 0) & (count < VEC))
        tl.store(result, tl.where(fills, value, kept), count > 0)
    else:
        tl.store(result, value, fills)


@jit
def _tile(
    pointer: tl.tensor,
    corner: tl.tuple,
    room: tl.tuple,
    strides: tl.tuple,
    ACCESS: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """A tile's pointers and mask, in forms that show the compiler their alignment."""
    column, row = tl.arange(0, TILE[0])[None, :], tl.arange(0, TILE[1])[:, None]
    mask = (column < room[0] // ALIGN[0] * ALIGN[0]) & (row < room[1] // ALIGN[1] * ALIGN[1])
    pointer += dot(corner, strides)
    ITEM: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
    if ACCESS == ADJACENT:
        BYTES: tl.constexpr = ITEM * ALIGN[0]
        return tl.multiple_of(pointer + (row * strides[1] + column), [BYTES, BYTES]), mask
    elif ACCESS == DOWN:
        BYTES: tl.constexpr = ITEM * ALIGN[1]  # type: ignore[no-redef]
        return tl.multiple_of(pointer + (column * strides[0] + row), [BYTES, BYTES]), mask
    else:
        return pointer + (column * strides[0] + row * strides[1]), mask


@jit
def pointwise_tiles(
    inputs: tl.tuple,
    out: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    grid: tl.tuple,
    strides: tl.tuple,
    FUNCTION: tl.constexpr,
    COMMON: tl.constexpr,
    WORKING: tl.constexpr,
    RESULT: tl.constexpr,
    OUT: tl.constexpr,
    SOURCES: tl.constexpr,
    ACCESS: tl.constexpr,
    TILE: tl.constexpr,  # columns (dim 0) and rows (dim 1)
    ALIGN: tl.constexpr,  # in elements, of the tensors that are adjacent along each
) -> None:
    """Transposed inputs: read them down a tile's rows, and write the result along them."""
    LAST: tl.constexpr = len(inputs)
    place = unravel(tl.program_id(0).to(width.dtype), grid)
    corner: tl.tuple = (place[0] * TILE[0], place[1] * TILE[1])
    for d in tl.static_range(2, len(place)):
        corner = corner + (place[d],)
    room = (width - corner[0], height - corner[1])
    values: tl.tuple = ()
    for k in tl.static_range(LAST):
        if ACCESS[k] == NUMBER:
            values = values + (number(strides[k][0], WORKING),)
        else:
            typed = _typed(inputs[k], SOURCES[k])
            source, mask = _tile(typed, corner, room, strides[k], ACCESS[k], TILE, ALIGN)
            values = values + (operand(tl.load(source, mask, 1), SOURCES[k], COMMON, WORKING),)
    result, mask = _tile(out, corner, room, strides[LAST], ADJACENT, TILE, ALIGN)
    tl.store(result, stored(FUNCTION(*values), RESULT, OUT), mask)
