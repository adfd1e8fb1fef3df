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
from opreg.operators.indexing.moves import ADD, PUT, TAKE, copy
from opreg.operators.indexing.tiles import ALIGNED, cells, columns_from, down, rows_from

MIN_LINE = 32
MAX_PARTS = 4  # of a line that is written. Each part's program reads all of the line's indices.
SPARSEST = 8  # elements of a line for each pick
FEW_PICKS = 2**17  # past which a GPU needs `MIN_PROGRAMS` to keep up with scattered accesses
MIN_PROGRAMS = 256


# fmt: off
@asserting
@triton.jit
def move_lines(
    table: tl.tensor, input: tl.tensor, values: tl.tensor, index: tl.tensor,
    parts: tl.tensor, lines: tl.tensor, size: tl.tensor, count: tl.tensor,
    alpha: tl.tensor, table_line: tl.tensor, values_line: tl.tensor, index_line: tl.tensor,
    ACTION: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr, PICKS: tl.constexpr,
    VEC: tl.constexpr, TABLE: tl.constexpr, WRAPS: tl.constexpr, WIDE: tl.constexpr,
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

    # The loop is bound by latency. Kept lean, it has the registers to issue all its loads at once.
    lane = columns_from(0, LINES, PICKS)
    is_sound = (line >= 0) & (lane >= 0)
    for done in range(0, count, PICKS):
        live = (line < lines) & (lane < count - done)
        here = values + (line * values_line + done) + lane
        picks = tl.load(index + (line * index_line + done) + lane, live, 0).to(tl.int64)
        if ACTION != TAKE:
            value = tl.load(here, live)
        if ACTION == PUT:
            tl.debug_barrier()  # or the assembler waits for each load before it issues the next
        if WRAPS:
            picks = tl.where(picks < 0, picks + size, picks)
        valid = picks.to(tl.uint64) < size.to(tl.uint64)
        is_sound &= valid
        place = picks.to(tl.int32) - first
        is_held = live & valid & (place.to(tl.uint32) < DEPTH)
        cell = slot * DEPTH + (place & DEPTH - 1)
        if ACTION == TAKE:
            tl.store(here, onchip.read(held, cell).to(old.dtype), live)
        elif ACTION == ADD:
            onchip.add(held, cell, value.to(tl.float32) * as_float(alpha), is_held)
        else:
            onchip.write(held, cell, value.to(tl.int32), is_held)

    if ACTION != TAKE:
        tl.debug_barrier()
        bits = onchip.read(held, slot * DEPTH + depth)
        new = bits.to(tl.float32, bitcast=True) if ACTION == ADD else bits
        to = cells(table, line * table_line + first, depth, 1, TABLE, LINES)
        tl.store(to, new.to(old.dtype), inside)
    tl.device_assert(is_sound, "index out of bounds")


class Lines(NamedTuple):
    access: Access
    picks: int  # from each line
    number: int
    strides: tuple[int, ...]  # from line to line, in the table, the values and the index
    height: int  # lines that a program holds
    depth: int  # elements that it holds of each


def as_lines(access: Access, writes: bool) -> Lines | None:
    pick, *others = access.picks
    longest = onchip.MOST_CELLS * (MAX_PARTS if writes else 1)
    if others or pick.step != 1 or not MIN_LINE <= pick.size <= longest:
        return None
    dims = merge_dims(access.dims)
    if not 1 <= len(dims) <= 2 or dims[0][1] != (0, 1, 1) or access.table.spec.dtype.itemsize > 4:
        return None
    picks, (count, strides) = dims[0][0], dims[1] if len(dims) > 1 else (1, (0, 0, 0))
    if pick.size > SPARSEST * picks or (count > 1 and not strides[0]):
        return None
    depth = min(next_power_of_two(pick.size), onchip.MOST_CELLS)
    height = max(1, onchip.FEW_CELLS.value // depth)
    if count * picks > FEW_PICKS and count < MIN_PROGRAMS * height:
        return None
    return Lines(access, picks, count, strides, height, depth)


def move_by_lines(
    draft: Draft, action: tl.constexpr, lines: Lines, input: Operand, alpha_bits: int = 0
) -> None:
    """Unless it is only read, the table becomes `input` with the values written or added."""
    table, values, (pick,), _, wraps = lines.access
    is_whole = lines.number * pick.size == table.spec.numel
    if input is not table and not (is_whole and input.spec.strides == table.spec.strides):
        copy(draft, input, table)
        input = table
    if action is not ADD:
        table, input, values = map(as_words, (table, input, values))

    vec, height, depth = vector_length(table), lines.height, lines.depth
    warps = min(32, draft.config["num_warps"] * height * depth // onchip.FEW_CELLS.value)
    layout = min(layout_of(each, 1, pick.size, vec, lines.strides[0]) for each in (table, input))
    parts = cdiv(pick.size, depth)
    sizes = (parts, lines.number, pick.size, lines.picks)
    draft.launch(
        move_lines,
        cdiv(lines.number, height) * parts,
        (table, input, values, pick.ids),
        (*sizes, alpha_bits, *lines.strides),
        {
            "ACTION": action.value,
            "LINES": height,
            "DEPTH": depth,
            "PICKS": 128 * warps // height,  # four lanes a thread
            "VEC": vec if layout == ALIGNED.value else 1,
            "TABLE": layout,
            "WRAPS": wraps,
            "num_warps": warps,
        },
        0,
    )
