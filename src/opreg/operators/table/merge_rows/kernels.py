"""Number the runs of equal keys, and sum their rows."""

from __future__ import annotations

from opreg.blocks.row_tiles import at, down, tile
from opreg.core.language import jit, tl


# fmt: off
@jit
def _run_starts(
    keys: tl.tensor, position: tl.tensor, count: tl.tensor, dead: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The keys, and where they change. Dead keys, or else the end, start one more run."""
    key = tl.where(position < count, tl.load(keys + position, position < count, 0), dead)
    previous = tl.load(keys + position - 1, (position > 0) & (position <= count), -1)
    return key, (key != previous) & (position <= count)


@jit
def count_runs(
    keys: tl.tensor, counts: tl.tensor,
    tasks: tl.tensor, count: tl.tensor, dead: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        key, starts = _run_starts(keys, task * BLOCK + tl.arange(0, BLOCK), count, dead)
        tl.store(counts + task, tl.sum((starts & (key < dead)).to(tl.int32)))


@jit
def number_runs(
    keys: tl.tensor, counts: tl.tensor, firsts: tl.tensor, unique: tl.tensor, runs: tl.tensor,
    tasks: tl.tensor, blocks: tl.tensor, count: tl.tensor, dead: tl.tensor, size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each run's key and first position, with one more position where the last run ends."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        position = task * BLOCK + tl.arange(0, BLOCK)
        key, starts = _run_starts(keys, position, count, dead)
        earlier, everywhere = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, blocks, BLOCK):
            block = start + tl.arange(0, BLOCK)
            found = tl.load(counts + block, block < blocks, 0)
            earlier += tl.where(block < task, found, 0)
            everywhere += found
        number = tl.sum(earlier) + tl.cumsum(starts.to(tl.int32), 0) - 1
        tl.store(firsts + number, position, starts)
        tl.store(unique + number, key, starts & (key < dead))
        total = tl.sum(everywhere)
        tl.store(unique + position, -1, (position >= total) & (position < size))
        if task == 0:
            tl.store(runs, total)


@jit
def _load_row(
    source: tl.tensor, order: tl.tensor, row: tl.tensor, end: tl.tensor,
    stride: tl.tensor, column: tl.tensor, inside: tl.tensor,
    ORDERED: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:
    live = row < end
    if ORDERED:
        row = tl.load(order + row, live, 0)
    return tl.load(at(source, row, stride, column, VEC, WIDE), down(live) & inside, 0.0)


@jit
def _add_span(
    total: tl.tensor, source: tl.tensor, order: tl.tensor, first: tl.tensor, end: tl.tensor,
    stride: tl.tensor, column: tl.tensor, inside: tl.tensor,
    ORDERED: tl.constexpr, UNROLL: tl.constexpr,
    ROWS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:
    """Add rows `first` to `end` of `source`, looked up in `order` if `ORDERED`."""
    longest = end - first
    if ROWS > 1:
        longest = tl.max(longest)
    for start in range(0, longest, UNROLL):
        for step in tl.static_range(0, UNROLL, 4):
            # Written out, as the compiler would else wait for each row before asking for the next.
            row = first + (start + step)
            a = _load_row(source, order, row, end, stride, column, inside, ORDERED, VEC, WIDE)
            b = _load_row(source, order, row + 1, end, stride, column, inside, ORDERED, VEC, WIDE)
            c = _load_row(source, order, row + 2, end, stride, column, inside, ORDERED, VEC, WIDE)
            d = _load_row(source, order, row + 3, end, stride, column, inside, ORDERED, VEC, WIDE)
            total += (a.to(tl.float32) + d.to(tl.float32)) + (b.to(tl.float32) + c.to(tl.float32))
    return total


@jit
def sum_continuations(
    source: tl.tensor, keys: tl.tensor, order: tl.tensor, sums: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    items: tl.tensor, count: tl.tensor, dead: tl.tensor, stride: tl.tensor,
    EVERY: tl.constexpr, SHIFT: tl.constexpr, UNROLL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """Sum the start of each chunk that continues a run. An item stands for `EVERY` sorted rows."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        chunk, column = tile(task, pieces, multiplier, code, ROWS, COLUMNS)
        inside = column < width.to(tl.int32) * VEC
        first = chunk << SHIFT
        before = first * EVERY - 1
        key = tl.load(keys + before, (before >= 0) & (before < count), -1)
        last = tl.where(key < dead, tl.minimum(items.to(tl.int32), first + (1 << SHIFT)), 0)
        end = first
        for done in tl.static_range(SHIFT + 1):  # a binary search for the run's end
            probe = end + (1 << SHIFT - done)
            found = tl.load(keys + (probe - 1) * EVERY, probe <= last, -2)
            end = tl.where(found == key, probe, end)
        total = _add_span(
            tl.zeros([ROWS, COLUMNS], tl.float32), source, order, first, end, stride, column,
            inside, EVERY == 1, UNROLL, ROWS, VEC, WIDE,
        )
        tl.store(at(sums, chunk, width, column, VEC, WIDE), total, down(end > first) & inside)


@jit
def sum_runs(
    source: tl.tensor, order: tl.tensor, firsts: tl.tensor, runs: tl.tensor,
    near_sums: tl.tensor, far_sums: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, width: tl.tensor, pieces: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    size: tl.tensor, far_shift: tl.tensor, stride: tl.tensor,
    SHIFT: tl.constexpr, UNROLL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        run, column = tile(task, pieces, multiplier, code, ROWS, COLUMNS)
        inside = column < width.to(tl.int32) * VEC
        live = run < tl.load(runs)
        first, end = tl.load(firsts + run, live, 0), tl.load(firsts + run + 1, live, 0)
        row = tl.load(order + first, live, 0)
        total = tl.load(at(source, row, stride, column, VEC, WIDE), down(live) & inside, 0.0)
        total = total.to(tl.float32) + 0.0  # from +0, like any sum
        longest = end - first
        if ROWS > 1:
            longest = tl.max(longest)
        if longest > 1:
            far = far_shift.to(tl.int32)
            near_first, far_first = (first >> SHIFT) + 1, (first >> far) + 1
            near_end = tl.minimum((end - 1 >> SHIFT) + 1, far_first << far - SHIFT)
            total = _add_span(
                total, source, order, first + 1, tl.minimum(end, near_first << SHIFT), stride,
                column, inside, True, UNROLL, ROWS, VEC, WIDE,
            )
            total = _add_span(
                total, near_sums, order, near_first, near_end, width,
                column, inside, False, UNROLL, ROWS, VEC, WIDE,
            )
            total = _add_span(
                total, far_sums, order, far_first, (end - 1 >> far) + 1, width,
                column, inside, False, UNROLL, ROWS, VEC, WIDE,
            )
        result = at(out, run, width, column, VEC, WIDE)
        tl.store(result, total.to(out.dtype.element_ty), down(run < size) & inside)
# fmt: on
