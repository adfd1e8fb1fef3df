"""Cat for chips with a few large cores: 2-D tiles of each input, split evenly over them.

A table holds the inputs' addresses and records, grouped by dtype. Each group is one launch, which
converts as it copies: a kernel here cannot choose between pointers of different types.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, groupby
from typing import Any

from opreg.blocks.division import widen
from opreg.blocks.forks import lanes_for, load_unpadded
from opreg.blocks.lanes import convert
from opreg.core.geometry import WORDS, cdiv
from opreg.core.language import jit, tl
from opreg.core.limits import STRIDED_ELEMENT_BYTES
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, OUT, TABLE, Launch, Plan, PointerTable
from opreg.operators.move.cat.problem import Cat
from opreg.operators.move.cat.records import slots_for

TILE_WIDTHS = (64, 256, 1024)  # or a whole block; few, since each is a compile


@jit
def address_of(table: tl.tensor, input: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.load(table + input).to(tl.pointer_type(like.dtype.element_ty))


@jit
def field(record: tl.tensor, number: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    return widen(tl.load(record + number), WIDE)


@jit
def cat_tiles(
    table: tl.tensor,
    like: tl.tensor,  # has the group's dtype; never read
    out: tl.tensor,
    count: tl.tensor,
    guide: tl.tensor,  # where the table says, for each core, which inputs its share touches
    share: tl.tensor,  # tiles for each core
    RANK: tl.constexpr,
    ADJACENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_LANES: tl.constexpr,
    COLUMN_LANES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A record: first and end tile, offset in out, then size, stride and out stride by dim."""
    row, column = tl.arange(0, ROW_LANES)[:, None], tl.arange(0, COLUMN_LANES)[None, :]
    mine = widen(tl.program_id(0), WIDE) * share
    mine_at = table + guide + 2 * tl.program_id(0)
    for input in range(field(mine_at, 0, False), field(mine_at, 1, False)):
        record = table + count + input * (3 + 3 * RANK)
        base = field(record, 0, WIDE)
        for tile in range(tl.maximum(mine, base), tl.minimum(mine + share, field(record, 1, WIDE))):
            width, height = field(record, 3, WIDE), field(record, 6, WIDE)
            across, down = (width + COLUMNS - 1) // COLUMNS, (height + ROWS - 1) // ROWS
            left, top = (tile - base) % across * COLUMNS, (tile - base) // across % down * ROWS
            rest = (tile - base) // across // down
            x_step, x_stride = field(record, 4, WIDE), field(record, 7, WIDE)
            out_step, out_stride = field(record, 5, WIDE), field(record, 8, WIDE)
            x_offset = left * x_step + top * x_stride
            out_offset = left * out_step + top * out_stride + field(record, 2, WIDE)
            for d in tl.static_range(2, RANK):
                size = field(record, 3 + 3 * d, WIDE)
                x_offset += rest % size * field(record, 4 + 3 * d, WIDE)
                out_offset += rest % size * field(record, 5 + 3 * d, WIDE)
                rest = rest // size
            source = address_of(table, input, like) + x_offset + row * x_stride
            result = out + out_offset + row * out_stride
            in_rows = row < tl.minimum(height - top, ROWS).to(tl.int32)
            mask = in_rows & (column < tl.minimum(width - left, COLUMNS).to(tl.int32))
            if ADJACENT:
                source, result = source + column, result + column
            else:
                source, result = source + column * x_step, result + column * out_step
            tl.store(result, convert(load_unpadded(source, mask), out), mask)


def is_adjacent(cat: Cat) -> bool:
    return set(cat.dims[0][1]) == {1}


def lane_bytes(cat: Cat) -> int:
    """Buffer for each element of a block, doubled to overlap transfers with work."""
    itemsize = cat.result.dtype.itemsize
    if not cat.converts:
        return 2 * itemsize
    return 2 * (itemsize + max(tensor.dtype.itemsize for tensor in cat.inputs)) + 8


def plan(target: Target, cat: Cat) -> Plan:
    shape_class, each = "converted" if cat.converts else "aligned", lane_bytes(cat)
    if not is_adjacent(cat):
        shape_class, each = "unaligned", each + 4 * STRIDED_ELEMENT_BYTES
    block = target.device.limits.lanes_within(target.config(shape_class)["BLOCK"], each)
    return plan_tiles(target, cat, shape_class, block, each, {})


def plan_groups(
    cat: Cat,
    shape_class: str,
    kernel: Any,
    # From a group's inputs, by number: their records, and how much work falls to each core.
    # A record starts with where the input's work begins and ends among the group's.
    lay_out: Callable[[list[int]], tuple[list[Sequence[int]], int]],
    constants: dict[str, Any],
    buffer_bytes: int,
) -> Plan:
    def dtype_of(input: int) -> str:
        return str(cat.inputs[input].dtype)

    count, wide = len(cat.inputs), cat.reach >= INT32_LIMIT
    word = cat.result.dtype if cat.converts else WORDS[cat.result.dtype.itemsize]
    order = sorted(range(count), key=dtype_of)
    launches: list[Launch] = []
    records: list[Sequence[int]] = []
    guides: list[int] = []
    for _, members in groupby(order, dtype_of):
        group = list(members)
        laid_out, share = lay_out(group)
        guide = count * (1 + len(laid_out[0])) + len(guides)
        begins, ends = [r[0] for r in laid_out], [r[1] for r in laid_out]
        for mine in range(0, ends[-1], share):
            touched = bisect_right(ends, mine), bisect_left(begins, mine + share)
            guides += [len(records) + input for input in touched]
        records += laid_out
        dtypes = (WORDS[8], cat.inputs[group[0]].dtype if cat.converts else word, word)
        arguments = ((TABLE, OUT, OUT), dtypes, (count, guide, share), {"WIDE": wide, **constants})
        launches.append(Launch(kernel, cdiv(ends[-1], share), *arguments, wide, buffer_bytes))
    tail = array("q", chain(*records, guides)).tobytes()
    table = PointerTable([cat.positions[input] for input in order], tail)
    size = cat.result.numel * cat.result.dtype.itemsize // count
    size = size if slots_for(count) else cat.size_of_long_list
    return Plan(cat.result, tuple(launches), shape_class, size, table)


def plan_tiles(
    target: Target, cat: Cat, shape_class: str, block: int, each: int, options: dict[str, Any]
) -> Plan:
    """Tiles of `block` elements, `each` of which takes that many bytes of buffer."""
    dims = cat.dims if len(cat.dims) > 1 else [*cat.dims, (1, (0,) * (len(cat.inputs) + 1))]
    widest = max(cat.lengths) if cat.axis == 0 else dims[0][0]
    narrow = (width for width in TILE_WIDTHS if widest <= width < block and dims[1][0] > 1)
    columns = next(narrow, block)
    rows = block // columns
    starts = list(accumulate(cat.lengths, initial=0))

    def lay_out(group: list[int]) -> tuple[list[Sequence[int]], int]:
        records: list[Sequence[int]] = []
        total = 0
        for input in group:
            geometry, tiles = [], 1
            for d, (size, strides) in enumerate(dims):
                size = cat.lengths[input] if d == cat.axis else size
                geometry += [size, strides[input], strides[-1]]
                tiles *= cdiv(size, (columns, rows, 1)[min(d, 2)])
            records.append((total, total + tiles, starts[input] * dims[cat.axis][1][-1], *geometry))
            total += tiles
        return records, cdiv(total, target.device.limits.cores)

    constants = {
        "RANK": len(dims),
        "ADJACENT": is_adjacent(cat),
        "ROWS": rows,
        "COLUMNS": columns,
        "ROW_LANES": lanes_for(rows),
        "COLUMN_LANES": lanes_for(columns),
        **options,
    }
    return plan_groups(cat, shape_class, cat_tiles, lay_out, constants, block * each)
