"""Find the lowest key that top-k or top-p keeps.

A token's *depth* is 12 bits of the float by which its score is under the row's peak. Three passes
each tally the tokens at 16 depths and beyond, and so learn a digit of the floor's depth. A fourth
lists the few tokens that are then in question, and one program bisects that list.

A search *counts* tokens, for top-k, or else weighs them by their probability. One that counts lists
all the tokens down to the floor's depth, so top-p can follow in the same list.
"""

from __future__ import annotations

from opreg.core.language import jit, tl
from opreg.operators.sample.keys import (
    BEYOND,
    BLOCKS,
    ID_MASK,
    blocks_of,
    key_of,
    rank_of,
    row_leader,
    score_of,
)

PASSES, DIGIT_BITS, DIGITS = tl.constexpr(3), tl.constexpr(4), tl.constexpr(16)
SHALLOWEST = tl.constexpr((127 - 12) << 7)  # 2**-12, as a bf16. Depths span 32 octaves from there.
DEEPEST = tl.constexpr(16**3 - 1)
# Weights in the list are integers, so their sums do not follow the order in which it was filled.
UNIT = tl.constexpr(2.0**38)
LONGER = tl.constexpr(8)  # times as many lanes hold a list that the usual ones cannot


# fmt: off
@jit
def _depth(score: tl.tensor, peak: tl.tensor) -> tl.tensor:
    depth = ((peak - score).to(tl.int32, bitcast=True) >> 16) - SHALLOWEST
    return tl.minimum(tl.maximum(depth, 0), DEEPEST)


@jit
def _records(tallies: tl.tensor, row: tl.tensor, done: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """A pass leaves one for each block, and a last with its first depth and the row's total."""
    return tallies + (row * PASSES + done) * (blocks + 1) * DIGITS


@jit
def _narrowed(
    tallies: tl.tensor, row: tl.tensor, done: tl.tensor, blocks: tl.tensor, count: tl.tensor,
    share: tl.tensor,
) -> tl.tensor:
    """After pass `done`: the least depth that the floor may have, the row's total, and by how much
    the tally from that depth on exceeds what is to be dropped.
    """
    records = _records(tallies, row, done, blocks)
    block, digit = tl.arange(0, BLOCKS)[:, None], tl.arange(0, DIGITS)
    depth = tl.load(records + blocks * DIGITS).to(tl.int32)
    total = tl.load(records + blocks * DIGITS + 1)
    parts = tl.zeros([BLOCKS, DIGITS], tl.float32)
    for start in range(0, blocks, BLOCKS):
        parts += tl.load(records + (start + block) * DIGITS + digit, block < blocks - start, 0.0)
    tails = tl.sum(parts, 0)
    total = tl.where(done == 0, tl.max(tails, 0), total)
    excess = tails - tl.where(count > 0, total - count, total * share)
    chosen = tl.max(tl.where(excess > 0, digit, 0), 0)
    depth += chosen << (PASSES - 1 - done) * DIGIT_BITS
    return depth, total, tl.sum(tl.where(digit == chosen, excess, 0.0), 0)


@jit(do_not_specialize=["tasks", "blocks", "span", "tallied", "done", "count"])
def sample_tally_kernel(
    source: tl.tensor, leaders: tl.tensor, tallies: tl.tensor, lengths: tl.tensor, tasks: int,
    blocks: int, span: int, tallied: int, width: int, done: int, count: int, share: float,
    BLOCK: tl.constexpr,
) -> None:
    """`source` has rows of `width`, in `tallied` blocks. `done` passes have gone before.

    With a `count` that many are kept, and else `share` of the weight is dropped.
    """
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, first, stop = blocks_of(task, tallied, span)
        lane, digit = tl.arange(0, BLOCK)[None, :], tl.arange(0, DIGITS)
        own = source + row * width + lane
        score = tl.load(own + first * BLOCK, first * BLOCK + lane < width, -float("inf"))
        peak, depth, total = score_of(row_leader(leaders, row, blocks)), 0, 0.0
        if done > 0:
            depth, total, _excess = _narrowed(tallies, row, done - 1, tallied, count, share)
        records = _records(tallies, row, done, tallied)
        marks = depth + (digit << (PASSES - 1 - done) * DIGIT_BITS)
        for block in range(first, stop):
            weight = tl.where(count > 0, 1.0, tl.exp(score - peak))
            depths, start = _depth(score, peak), (block + 1) * BLOCK
            score = tl.load(own + start, (start + lane < width) & (block + 1 < stop), -float("inf"))
            tails = tl.sum(tl.where(depths >= marks[:, None], weight, 0.0), 1)
            tl.store(records + block * DIGITS + digit, tails)
        if first == 0:
            tl.store(records + tallied * DIGITS, tl.cast(depth, tl.float32))
            tl.store(records + tallied * DIGITS + 1, total)
            tl.store(lengths + row, 0)


@jit(do_not_specialize=["tasks", "blocks", "span", "tallied", "count"])
def sample_list_kernel(
    scores: tl.tensor, leaders: tl.tensor, tallies: tl.tensor, lengths: tl.tensor,
    lists: tl.tensor, tasks: int, blocks: int, span: int, tallied: int, count: int, share: float,
    BLOCK: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, first, stop = blocks_of(task, blocks, span)
        lane, start = tl.arange(0, BLOCK), row * blocks * BLOCK
        score = tl.load(scores + start + first * BLOCK + lane)
        peak = score_of(row_leader(leaders, row, blocks))
        floor, _total, _excess = _narrowed(tallies, row, PASSES - 1, tallied, count, share)
        for block in range(first, stop):
            depth, token = _depth(score, peak), block * BLOCK + lane
            is_listed = tl.where(count > 0, depth <= floor, depth == floor)
            is_listed &= score > -float("inf")
            score = tl.load(scores + start + BLOCK + token, block + 1 < stop, 0.0)
            found = tl.sum(is_listed.to(tl.int32), 0)
            if found > 0:
                place = tl.atomic_add(lengths + row, found, sem="relaxed")
                places = place + tl.cumsum(is_listed.to(tl.int32), 0) - 1
                tl.store(lists + start + places, token, is_listed)


@jit
def _entries(
    row: tl.tuple, start: tl.tensor, WEIGHS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Keys and weights from the list. Past its end are keys below any other, that weigh nothing."""
    listed, length, scores, peak = row
    lane = start + tl.arange(0, LANES)
    token = tl.load(listed + lane, lane < length, 0)
    score = tl.load(scores + token)
    key = tl.where(lane < length, key_of(rank_of(score), token), -BEYOND)
    if WEIGHS:
        weight = tl.where(lane < length, tl.exp(score - peak) * UNIT, 0.0).to(tl.int64)
    else:
        weight = (lane < length).to(tl.int32)
    return key, weight


@jit
def _parted(
    row: tl.tuple, first: tl.tuple, mark: tl.tensor, WEIGHS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The weight of the keys from `mark` up. Then in each lane the lowest of them, and the highest
    of the others. The `first` entries are at hand, and are mostly all that there are.
    """
    key, weight = first
    weights = tl.where(key >= mark, weight, 0)
    above, below = tl.where(key >= mark, key, BEYOND), tl.where(key >= mark, -BEYOND, key)
    for start in range(LANES, row[1], LANES):
        later, its_weight = _entries(row, start, WEIGHS, LANES)
        weights += tl.where(later >= mark, its_weight, 0)
        above = tl.minimum(above, tl.where(later >= mark, later, BEYOND))
        below = tl.maximum(below, tl.where(later >= mark, -BEYOND, later))
    return tl.sum(weights, 0), above, below


@jit
def _bisect(
    row: tl.tuple, first: tl.tuple, low: tl.tensor, need: tl.tensor, WEIGHS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The highest key from which on the weight is at least `need`; or else `low`."""
    high = key_of(rank_of(row[3]), ID_MASK)
    while low < high:
        weight, above, below = _parted(row, first, (low + high + 1) >> 1, WEIGHS, LANES)
        nearest = tl.max(tl.where(weight >= need, -above, below), 0)
        low, high = tl.where(weight >= need, -nearest, low), tl.where(weight >= need, high, nearest)
        high = tl.where(weight == need, low, high)  # any higher key would fall short
    return low


@jit
def _floor_of(
    row: tl.tuple, count: tl.tensor, keeps_ties: tl.tensor, share: tl.tensor, excess: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    floor = tl.full([], 1 - BEYOND, tl.int64)
    if count > 0:
        floor = _bisect(row, _entries(row, 0, False, LANES), floor, count, False, LANES)
        floor = tl.maximum(tl.where(keeps_ties != 0, floor & ~ID_MASK, floor), 1 - BEYOND)
    if share > 0:
        first = _entries(row, 0, True, LANES)
        total, above, _below = _parted(row, first, floor, True, LANES)
        need = total - (total.to(tl.float32) * share).to(tl.int64)
        need = tl.where(count > 0, need, (excess * UNIT).to(tl.int64))
        floor = _bisect(row, first, tl.min(above, 0), tl.maximum(need, 1), True, LANES)
    return floor


@jit(do_not_specialize=["tasks", "blocks", "tallied", "count", "keeps_ties"])
def sample_floor_kernel(
    scores: tl.tensor, leaders: tl.tensor, tallies: tl.tensor, lengths: tl.tensor,
    lists: tl.tensor, floors: tl.tensor, tasks: int, blocks: int, tallied: int, count: int,
    keeps_ties: int, share: float, BLOCK: tl.constexpr, LANES: tl.constexpr,
) -> None:
    """Keep `count` tokens, if that is given, and drop `share` of the weight of those kept."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, length = tl.cast(task, tl.int64) * blocks * BLOCK, tl.load(lengths + task)
        peak, excess = score_of(row_leader(leaders, task, blocks)), tl.zeros([], tl.float32)
        if count == 0:
            _at, _total, excess = _narrowed(tallies, task, PASSES - 1, tallied, count, share)
        row = (lists + start, length, scores + start, peak)
        if length <= LANES:
            floor = _floor_of(row, count, keeps_ties, share, excess, LANES)
        else:
            floor = _floor_of(row, count, keeps_ties, share, excess, LONGER * LANES)
        tl.store(floors + task, floor)
# fmt: on
