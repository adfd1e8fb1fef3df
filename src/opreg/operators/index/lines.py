"""Many picks from each *line*, a run of the table along the indexed dim.

The L2 cache serves scattered elements at a third of the memory's speed. So a program holds its
lines in shared memory, and the table is read and written once, in order. Lines lie along memory, or
side by side `ACROSS` it. Lines that are only read go to the kernel in `picking`.
"""

from __future__ import annotations

from typing import NamedTuple

from opreg.blocks import onchip, picking
from opreg.blocks.division import widen
from opreg.core.faults import asserting, require
from opreg.core.geometry import Dim, cdiv, merge_dims, next_power_of_two
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.tasks import as_float
from opreg.operators.index.access import Access, Operand
from opreg.operators.index.draft import Draft, as_words, layout_of, vector_length
from opreg.operators.index.moves import ADD, PUT, copy
from opreg.operators.index.tiles import ADJACENT, ALIGNED, cells, columns_from, down, rows_from

MIN_LINE = 32
MAX_LINE = 2**15  # a written line may be held in parts, but each part's program reads all its picks
MAX_READ_LINE = 2**19  # bytes, of which a program holds what it can
SPARSEST = 8  # elements of a line for each pick
DENSE = 2  # the same where holding costs more: across memory
FEW_PICKS = 2**17  # past which a GPU needs `MIN_PROGRAMS` to keep up with scattered accesses
MIN_PROGRAMS = 256
FEW_CELLS = 4096  # in a program of `num_warps`
ABREAST = 8, 32  # lines that a program holds side by side: at least, and if they fit
PARTS = 2  # of such lines, at most
WARP_BYTES = 1024  # of lines that are only read, for each warp
LANES = 4  # picks that a thread has in flight, and twice as many across memory
ONCE: Dim = 1, (0, 0, 0)


# fmt: off
@asserting
@jit
def move_lines(
    table: tl.tensor, input: tl.tensor, values: tl.tensor, index: tl.tensor,
    parts: tl.tensor, bands: tl.tensor, lines: tl.tensor, size: tl.tensor, count: tl.tensor,
    alpha: tl.tensor, table_step: tl.tensor, values_step: tl.tensor, index_step: tl.tensor,
    table_line: tl.tensor, values_line: tl.tensor, index_line: tl.tensor,
    table_batch: tl.tensor, values_batch: tl.tensor, index_batch: tl.tensor,
    ACTION: tl.constexpr, ACROSS: tl.constexpr, BATCHED: tl.constexpr,
    LINES: tl.constexpr, DEPTH: tl.constexpr, PICKS: tl.constexpr,
    VEC: tl.constexpr, TABLE: tl.constexpr, WRAPS: tl.constexpr, WIDE: tl.constexpr,
    faults: tl.tensor,
) -> None:
    # fmt: on
    band = widen(tl.program_id(0), WIDE) // parts
    first = (tl.program_id(0) - band * parts).to(tl.int32) * DEPTH
    batch = band // bands if BATCHED else 0
    band -= batch * bands
    values, index = values + batch * values_batch, index + batch * index_batch
    held = onchip.allocate(LINES * DEPTH)
    slot = down(rows_from(tl.program_id(0) * 0, LINES), LINES)
    line, depth = band * LINES + slot, columns_from(0, LINES, DEPTH)
    if ACROSS:
        inside = (line < lines // VEC * VEC) & (first + depth < size)
        start, offset = batch * table_batch + (first + depth) * table_step, line
    else:
        inside = (line < lines) & (first + depth < size // VEC * VEC)
        start, offset = batch * table_batch + line * table_line + first, depth
    old = tl.load(cells(input, start, offset, 1, TABLE, LINES), inside)
    bits = old.to(tl.float32).to(tl.int32, bitcast=True) if ACTION == ADD else old.to(tl.int32)
    onchip.write(held, slot * DEPTH + depth, bits, depth >= 0)
    tl.debug_barrier()

    # The loop is bound by latency. Kept lean, it has the registers to issue all its loads at once.
    lane = columns_from(0, LINES, PICKS)
    is_sound = (line >= 0) & (lane >= 0)
    for done in range(0, count, PICKS):
        live = (line < lines) & (lane < count - done)
        if ACROSS:
            here = values + (done + lane) * values_step + line
            source = index + (done + lane) * index_step + line
        else:
            here = values + (line * values_line + done) + lane
            source = index + (line * index_line + done) + lane
        picks = tl.load(source, live, 0).to(tl.int64)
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
        if ACTION == ADD:
            onchip.add(held, cell, value.to(tl.float32) * as_float(alpha), is_held)
        else:
            onchip.write(held, cell, value.to(tl.int32), is_held)

    tl.debug_barrier()
    bits = onchip.read(held, slot * DEPTH + depth)
    new = bits.to(tl.float32, bitcast=True) if ACTION == ADD else bits
    tl.store(cells(table, start, offset, 1, TABLE, LINES), new.to(old.dtype), inside)
    require(is_sound, faults, "index out of bounds")


class Lines(NamedTuple):
    access: Access
    # Each with its strides in the table, the values and the index.
    picks: Dim  # from each line
    lines: Dim
    batches: Dim
    height: int  # lines that a program holds
    depth: int  # elements that it holds of each


def as_lines(target: Target, access: Access, writes: bool) -> Lines | None:
    (pick, *others), itemsize = access.picks, access.table.spec.dtype.itemsize
    longest = MAX_LINE if writes else MAX_READ_LINE // itemsize
    if others or not MIN_LINE <= pick.size <= longest or itemsize > 4:
        return None
    dims = merge_dims(access.dims)
    picked, kept = [dim for dim in dims if not dim[1][0]], [dim for dim in dims if dim[1][0]]
    if len(picked) != 1 or len(kept) > 2 or pick.size > SPARSEST * picked[0][0]:
        return None
    picks, lines, batches = [*picked, *kept, ONCE, ONCE][:3]
    cells, length = target.config("add_lines")["CELLS"], next_power_of_two(pick.size)
    if pick.step == 1 and picks[1] == (0, 1, 1):
        depth, fits = min(length, cells), True
        height = max(1, FEW_CELLS // depth)
    elif writes and target.device.runs_ptx and lines[1] == (1, 1, 1):
        depth = min(length, cells // ABREAST[0])
        fits = pick.size <= min(DENSE * picks[0], PARTS * depth)
        height = max(min(cells // depth, ABREAST[1]), FEW_CELLS // depth)
    else:
        return None
    programs = cdiv(lines[0], height) * batches[0] * cdiv(pick.size, depth)
    shares_lines = not writes and target.device.onchip_bytes > 0
    is_crowded = access.numel > FEW_PICKS and programs < MIN_PROGRAMS and not shares_lines
    if not fits or is_crowded or (batches[0] > 1 and lines[0] < height):
        return None
    return Lines(access, picks, lines, batches, height, depth)


def take_by_lines(draft: Draft, of: Lines) -> None:
    table, _, (pick,), _, wraps = of.access
    picks, across, batch = [(n, (x, index, out)) for n, (x, out, index) in of[1:4]]
    along = table.spec, pick.ids.spec.dtype, pick.size, pick.step
    lines = picking.Lines(*along, picks, across, [batch], wraps, draft.wide)
    held = of.height * lines.staged_bytes // WARP_BYTES
    warps = min(32, max(draft.config["num_warps"], held))
    block = 32 * LANES * warps
    draft.launches.append(picking.pick_launch(draft.target, lines, of.height, block, warps, True))


def move_by_lines(
    draft: Draft, action: tl.constexpr, of: Lines, input: Operand, alpha_bits: int = 0
) -> None:
    """The table becomes `input` with the values written or added."""
    (table, values, (pick,), _, wraps), picks, lines, batches, height, depth = of
    is_whole = lines[0] * batches[0] * pick.size == table.spec.numel
    if input is not table and not (is_whole and input.spec.strides == table.spec.strides):
        copy(draft, input, table)
        input = table
    if action is not ADD:
        table, input, values = map(as_words, (table, input, values))

    across, vec = pick.step != 1, vector_length(table)
    width, pitch = (lines[0], pick.step) if across else (pick.size, lines[1][0])
    layout = min(layout_of(each, 1, width, vec, pitch, batches[1][0]) for each in (table, input))
    if across and vec > height:
        layout = ADJACENT.value
    warps = min(32, draft.config["num_warps"] * height * depth // FEW_CELLS)
    parts, bands = cdiv(pick.size, depth), cdiv(lines[0], height)
    sizes = (parts, bands, lines[0], pick.size, picks[0])
    draft.launch(
        move_lines,
        batches[0] * bands * parts,
        (table, input, values, pick.ids),
        (*sizes, alpha_bits, pick.step, *picks[1][1:], *lines[1], *batches[1]),
        {
            "ACTION": action.value,
            "ACROSS": across,
            "BATCHED": batches[0] > 1,
            "LINES": height,
            "DEPTH": depth,
            "PICKS": 32 * LANES * (1 + across) * warps // height,
            "VEC": vec if layout == ALIGNED.value else 1,
            "TABLE": layout,
            "WRAPS": wraps,
            "num_warps": warps,
            "shared_bytes": onchip.bytes_for(height * depth),
        },
        0,
    )
