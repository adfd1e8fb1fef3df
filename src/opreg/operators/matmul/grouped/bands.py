"""Cut the groups into *bands*, each of one tile's rows, and list them on the device."""

from __future__ import annotations

from typing import Any

from opreg.blocks.sizes import for_any_size
from opreg.core.geometry import dense_like
from opreg.core.language import jit, tl
from opreg.core.launching import launch
from opreg.core.plan import Launch, TensorSpec
from opreg.operators.matmul.operands import Tiling
from opreg.operators.matmul.tiles import tile_of

BLOCK = tl.constexpr(256)


# fmt: off
@for_any_size
def bands_kernel(
    ends: tl.tensor, bands: tl.tensor, groups: int, rows: int, room: int, shift: int
) -> None:
    """`bands` gets their count, and then the group, first row and group's end of each.

    A band has up to `1 << shift` rows. Only `ends` that are out of order can fill all the `room`.
    """
    lanes = tl.arange(0, BLOCK)
    for group in range(tl.program_id(0), groups, tl.num_programs(0)):
        earlier = 0
        for first in range(0, group, BLOCK):
            starts, stops = span_of(ends, first + lanes, first + lanes < group, rows)
            earlier = tl.minimum(earlier + tl.sum(_count(stops - starts, shift)), room)
        start, end = span_of(ends, group, group < groups, rows)
        count = tl.minimum(_count(end - start, shift), room - earlier)
        for number in range(count):
            entry = bands + (1 + 3 * (earlier + number))
            tl.store(entry, group)
            tl.store(entry + 1, start + (number << shift))
            tl.store(entry + 2, end)
        if group == groups - 1:
            tl.store(bands, earlier + count)


@jit
def _count(rows: tl.tensor, shift: int) -> tl.tensor:
    return (rows + ((1 << shift) - 1)) >> shift


@jit
def span_of(ends: tl.tensor, group: tl.tensor, live: tl.tensor, rows: int) -> tuple[tl.tensor, ...]:
    """Within the rows, whatever `ends` holds."""
    rows = tl.cast(rows, tl.int32)
    start = tl.load(ends + (group - 1), live & (group > 0), 0)
    start = tl.minimum(tl.maximum(start, 0), rows)
    return start, tl.minimum(tl.maximum(tl.load(ends + group, live, 0), start), rows)


@jit
def band_of(
    bands: tl.tensor, task: int, down: int, across: int, COLUMNS: tl.constexpr, STACK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The task's group, its first row, the group's end, and its first column."""
    band, piece = tile_of(task, down, across, STACK)
    entry = bands + (1 + 3 * band)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), piece * COLUMNS
# fmt: on


def banded(
    tiling: Tiling, kernel: Any, ends: TensorSpec, across: int, arguments: dict[str, Any]
) -> tuple[TensorSpec, tuple[Launch, ...]]:
    """The list, and the launches that fill it and then do `across` tasks for each band."""
    groups, rows = ends.shape[0], arguments["rows"]
    room = rows // tiling.rows + groups
    bands = dense_like(ends, (1 + 3 * room,))
    programs = min(groups, tiling.target.device.limits.cores)
    shift = tiling.rows.bit_length() - 1
    listing = launch(bands_kernel, programs, ends, bands, groups, rows, room, shift)
    arguments = arguments | {"bands": bands, "groups": groups, "across": across}
    return bands, (listing, tiling.launch(kernel, room * across, arguments))
