"""Many picks from each *line*, a run of the table along the indexed dim.

The L2 cache serves scattered elements at a third of the memory's speed. So a program holds its
lines in shared memory, and the table is read and written once, in order.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from opreg.core import onchip
from opreg.core.compiler import asserting
from opreg.core.division import widen
from opreg.core.geometry import cdiv, merge_dims, next_power_of_two
from opreg.core.tasks import as_float
from opreg.operators.indexing.access import Access, Operand
from opreg.operators.indexing.draft import Draft, as_words, layout_of, vector_length
from opreg.operators.indexing.moves import ADD, TAKE, copy
from opreg.operators.indexing.tiles import ALIGNED, cells, columns_from, down, resolve, rows_from

MIN_LINE = 32
MAX_PARTS = 4  # of a line that is written. Each part's program reads all of the line's indices.
SPARSEST = 8  # elements of a line for each pick
DENSEST = 16  # picks for each element, past which too few programs would share the work


# fmt: off
@asserting
@triton.jit
def move_lines(
    table: tl.tensor, input: tl.tensor, values: tl.tensor, index: tl.tensor,
    parts: tl.tensor, lines: tl.tensor, size: tl.tensor, count: tl.tensor,
    wrap: tl.tensor, alpha: tl.tensor,
    table_line: tl.tensor, values_line: tl.tensor, index_line: tl.tensor,
    ACTION: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr, PICKS: tl.constexpr,
    VEC: tl.constexpr, TABLE: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    # fmt: on
    band = widen(tl.program_id(0), WIDE) // parts
    first = (tl.program_id(0) - band * parts).to(tl.int32) * DEPTH
    held = onchip.allocate(LINES * DEPTH)
    slot = down(rows_from(tl.program_id(0) * 0, LINES), LINES)
    line, depth = band * LINES + slot, columns_from(0, LINES, DEPTH)
    inside = (line < lines) & (first + depth < size // VEC * VEC)
    old = tl.load(cells(input, line * table_line + first, depth, 1, TABLE, LINES), inside)
    bits = old.to(tl.float32).to(tl.int32, bitcast=True) if ACTION == ADD else old.to(tl.int32)
    onchip.write(held, slot * DEPTH + depth, bits, depth >= 0)
    tl.debug_barrier()

    for done in range(0, count, PICKS):
        column = columns_from(done, LINES, PICKS)
        live = (line < lines) & (column < count)
        picks, valid = resolve(tl.load(index + line * index_line + column, live, 0), size, wrap)
        place = picks.to(tl.int32) - first
        cell, here = slot * DEPTH + place, values + line * values_line + column
        is_held = live & valid & (place >= 0) & (place < DEPTH)
        if ACTION == TAKE:
            tl.store(here, onchip.read(held, cell).to(old.dtype), live)
        elif ACTION == ADD:
            onchip.add(held, cell, tl.load(here, live).to(tl.float32) * as_float(alpha), is_held)
        else:
            onchip.write(held, cell, tl.load(here, live).to(tl.int32), is_held)
        tl.device_assert(valid, "index out of bounds")

    if ACTION != TAKE:
        tl.debug_barrier()
        bits = onchip.read(held, slot * DEPTH + depth)
        new = bits.to(tl.float32, bitcast=True) if ACTION == ADD else bits
        to = cells(table, line * table_line + first, depth, 1, TABLE, LINES)
        tl.store(to, new.to(old.dtype), inside)


class Lines(NamedTuple):
    access: Access
    picks: int  # from each line
    count: int
    strides: tuple[int, ...]  # from line to line, in the table, the values and the index


def as_lines(access: Access, writes: bool) -> Lines | None:
    pick, *others = access.picks
    longest = onchip.MOST_CELLS * (MAX_PARTS if writes else 1)
    if others or pick.step != 1 or not MIN_LINE <= pick.size <= longest:
        return None
    dims = merge_dims(access.dims)
    if not 1 <= len(dims) <= 2 or dims[0][1] != (0, 1, 1) or access.table.spec.dtype.itemsize > 4:
        return None
    picks, (count, strides) = dims[0][0], dims[1] if len(dims) > 1 else (1, (0, 0, 0))
    is_dense = pick.size <= SPARSEST * picks and picks <= DENSEST * pick.size
    return Lines(access, picks, count, strides) if is_dense and (strides[0] or count == 1) else None


def move_by_lines(
    draft: Draft, action: tl.constexpr, lines: Lines, input: Operand, alpha_bits: int = 0
) -> None:
    """Unless it is only read, the table becomes `input` with the values written or added."""
    table, values, (pick,), _, wraps = lines.access
    is_whole = lines.count * pick.size == table.spec.numel
    if input is not table and not (is_whole and input.spec.strides == table.spec.strides):
        copy(draft, input, table)
        input = table
    if action is not ADD:
        table, input, values = map(as_words, (table, input, values))

    vec, warps = vector_length(table), draft.config["num_warps"]
    layout = min(layout_of(each, 1, pick.size, vec, lines.strides[0]) for each in (table, input))
    depth = min(next_power_of_two(pick.size), onchip.MOST_CELLS)
    height, parts = max(1, onchip.FEW_CELLS.value // depth), cdiv(pick.size, depth)
    draft.launch(
        move_lines,
        cdiv(lines.count, height) * parts,
        (table, input, values, pick.index),
        (parts, lines.count, pick.size, lines.picks, pick.size * wraps, alpha_bits, *lines.strides),
        {
            "ACTION": action.value,
            "LINES": height,
            "DEPTH": depth,
            "PICKS": 128 * warps // height,  # four lanes a thread
            "VEC": vec if layout == ALIGNED.value else 1,
            "TABLE": layout,
            "num_warps": warps,
        },
        0,
    )
