"""Index arithmetic and casts that kernels share.

A *unit* is what one lane moves: `VEC` adjacent elements on an aligned boundary, or one element.
"""

from __future__ import annotations

from opreg.core.language import jit, tl


@jit
def divide(n: tl.tensor, divider: tl.tuple) -> tl.tensor:
    """`n // size` for `n >= 0`, given `geometry.divider(size)`."""
    UNSIGNED: tl.constexpr = tl.uint64 if n.dtype == tl.int64 else tl.uint32
    bits = n.to(UNSIGNED)
    high = tl.umulhi(bits, divider[1].to(UNSIGNED))
    return ((high + bits) >> divider[2].to(UNSIGNED)).to(n.dtype)


@jit
def unravel(position: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The coordinates of a flat position, innermost first."""
    coordinates: tl.tuple = ()
    for d in tl.static_range(len(shape) - 1):
        outer = divide(position, shape[d])
        coordinates = coordinates + (position - outer * shape[d][0],)
        position = outer
    return coordinates + (position,)


@jit
def dot(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = coordinates[0] * strides[0]
    for d in tl.static_range(1, len(strides)):
        offset += coordinates[d] * strides[d]
    return offset


@jit
def units(start: tl.tensor, BLOCK: tl.constexpr, VEC: tl.constexpr) -> tl.tensor:
    """The positions of a block of units, shaped to broadcast against `elements`."""
    position = start + tl.arange(0, BLOCK)
    if VEC > 1:
        position = position[:, None]
    return position


@jit
def elements(pointer: tl.tensor, unit: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    """Pointers to every element of the units at offsets `unit`."""
    if VEC > 1:
        BYTES: tl.constexpr = VEC * pointer.dtype.element_ty.primitive_bitwidth // 8
        return tl.multiple_of(pointer + unit * VEC + tl.arange(0, VEC)[None, :], [BYTES, BYTES])
    else:
        return pointer + unit


@jit
def locate(
    pointer: tl.tensor,
    position: tl.tensor,
    coordinates: tl.tuple,
    strides: tl.tuple,
    VEC: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    """Pointers to a block's elements. A dense, aligned tensor is vectorised whatever `VEC` is."""
    if not DENSE:
        return elements(pointer, dot(coordinates, strides), VEC)
    elif VEC > 1:
        return elements(pointer, position, VEC)
    else:
        return tl.multiple_of(pointer + position, 16)


@jit
def convert(value: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Cast for storing at `out`. PyTorch reaches the 16-bit floats through fp32, rounding twice."""
    if value.dtype != out.dtype.element_ty:
        if out.dtype.element_ty.is_fp16() | out.dtype.element_ty.is_bf16():
            # By way of the bits, or the compiler would fold the two casts into one.
            bits = value.to(tl.float32).to(tl.int32, bitcast=True) + 0
            value = bits.to(tl.float32, bitcast=True)
    return value.to(out.dtype.element_ty)
