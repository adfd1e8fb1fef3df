"""The gather of any layout. A bad index never reaches an address, and fails an assertion."""

from __future__ import annotations

from opreg.blocks.lanes import dot, elements, locate, units, unravel
from opreg.blocks.picking import resolve
from opreg.core.faults import asserting, require
from opreg.core.language import jit, tl


@asserting
@jit
def gather_flat(
    x: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    shape: tl.tuple,
    x_strides: tl.tuple,
    index_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK: tl.constexpr,
    VEC: tl.constexpr,
    DENSE_INDEX: tl.constexpr,
    DENSE_OUT: tl.constexpr,
    WRAP: tl.constexpr,
    faults: tl.tensor,
) -> None:
    """Each lane fetches one unit of the result."""
    EVICT: tl.constexpr = "evict_first" if DENSE_INDEX and VEC == 1 else ""
    start = tl.program_id(0).to(total.dtype) * BLOCK
    # A ragged mask rules out vector accesses, so full blocks get a copy of the code without it.
    for RAGGED in tl.static_range(2):
        if (start + BLOCK > total) == RAGGED:
            position = units(start, BLOCK, VEC)
            mask = (position < total) | (RAGGED == 0)
            coordinates = unravel(position, shape)
            source = locate(index, position, coordinates, index_strides, 1, DENSE_INDEX)
            picks, valid = resolve(tl.load(source, mask, 0, eviction_policy=EVICT), size, WRAP)
            offset = dot(coordinates, x_strides) + picks * step
            value = tl.load(elements(x, offset, VEC), mask & valid)
            tl.store(locate(out, position, coordinates, out_strides, VEC, DENSE_OUT), value, mask)
            require(valid, faults, "gather: index out of bounds")
