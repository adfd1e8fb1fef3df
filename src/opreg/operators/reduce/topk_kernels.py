"""topk's kernels. All return sorted values, and among equal ones any may be chosen."""

from __future__ import annotations

from opreg.blocks.division import widen
from opreg.blocks.rows.keys import greatest, greatest_key, highest, key_of, lowest
from opreg.blocks.rows.tiles import lanes, load, locate, my_tasks, skew_of, store, within
from opreg.core.language import jit, tl


# fmt: off
@jit
def extract_kernel(
    x: tl.tensor, values: tl.tensor, indices: tl.tensor, tasks: tl.tensor, k: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    K: tl.constexpr, LEAST: tl.constexpr, PACKED: tl.constexpr, ACC: tl.constexpr,
    X_RUN: tl.constexpr, OUT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr, SKEW: tl.constexpr,
    BATCHED: tl.constexpr, WIDE: tl.constexpr, UNIT: tl.constexpr, LOOPS: tl.constexpr,
    EVICT: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    r, c = lanes(ROWS, COLS, AXIS, WIDE)
    rank = tl.expand_dims(widen(tl.arange(0, K), WIDE), 1 - AXIS)
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        row, inner, outer = locate(widen(task, WIDE), bands, batches, ROWS, BATCHED)
        rows = count - row
        origin = x + (row * x_pitch + inner * x_inner + outer * x_outer)
        loaded = load(origin, r, c, 0, rows, length, x_step, x_pitch, X_RUN, EVICT)
        found, places = greatest(loaded, r, c, rank, length, k, LEAST, PACKED, ACC, COLS, AXIS)
        offset = row * out_pitch + inner * out_inner + outer * out_outer
        store(values + offset, found, r, rank, 0, rows, k, out_step, out_pitch, OUT_RUN, 0)
        store(indices + offset, places, r, rank, 0, rows, k, out_step, out_pitch, OUT_RUN, 0)


@jit
def peaks_kernel(
    x: tl.tensor, peaks: tl.tensor, first_band: tl.tensor, tiles: tl.tensor, groups: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    GROUP: tl.constexpr, LEAST: tl.constexpr, ACC: tl.constexpr, X_RUN: tl.constexpr,
    COLS: tl.constexpr, SKEW: tl.constexpr, BATCHED: tl.constexpr, WIDE: tl.constexpr,
    EVICT: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    """The greatest key in each `GROUP` adjacent elements of a row."""
    r, c = lanes(1, COLS, 1, WIDE)
    length = length // UNIT * UNIT
    task = widen(tl.program_id(0), WIDE)
    band, at = task // tiles, task % tiles
    row, inner, outer = locate(first_band + band, bands, batches, 1, BATCHED)
    origin = x + (row * x_pitch + inner * x_inner + outer * x_outer)
    start = at * COLS - skew_of(origin, 0, 0, SKEW)
    loaded = load(origin, r, c, start, 1, length, x_step, 0, X_RUN, EVICT)
    SHAPE: tl.constexpr = (COLS // GROUP, GROUP)
    valid = tl.reshape(within(c, start, length, SKEW), SHAPE)
    peak = greatest_key(tl.reshape(loaded.to(ACC), SHAPE), valid, LEAST)
    group = at * (COLS // GROUP) + tl.arange(0, COLS // GROUP)
    tl.store(peaks + band * groups + group, peak, group < groups)


@jit
def _pick(
    picks: tl.tensor, step: tl.tensor, keys: tl.tensor, valid: tl.tensor,
    first: tl.tensor, stride: tl.tensor, k: tl.tensor, floor: tl.tensor, UNUSED_BITS: tl.constexpr,
) -> tl.tensor:
    """Write the places of the `k` greatest valid keys to `picks`, in no order.

    Each row of `keys` is one thread's: up to 16, whose places lie `stride` apart from its `first`.
    At least `k` keys reach `floor`. They also reach the key that is returned.
    """
    keys = tl.where(valid, keys, lowest(keys)) >> UNUSED_BITS
    # Bisect for the k-th key. It is enough to find any value that exactly `k` keys reach.
    bar, top = floor >> UNUSED_BITS, tl.max(tl.max(keys, 1), 0)
    trial = bar
    while bar < top:
        reached = tl.sum(tl.sum((keys >= trial).to(tl.int32), 1), 0)
        top = tl.where(reached == k, trial, tl.where(reached < k, trial - 1, top))
        bar = tl.where(reached >= k, trial, bar)
        trial = (bar | top) - ((bar ^ top) >> 1)  # their mean, rounded up, without overflow

    # Sums of these have a bit for each key in their low half, and a count in their high one.
    marks = (1 << tl.arange(0, keys.shape[1])[None, :]) + (1 << 16)
    above = tl.sum(tl.where(keys > bar, marks, 0), 1, keep_dims=True)
    tied = tl.sum(tl.where(valid & (keys == bar), marks, 0), 1, keep_dims=True)
    counts = (above >> 16) + (tied >> 16 << 16)
    before = tl.cumsum(counts, 0) - counts
    next_above = before & 0xFFFF
    next_tied = (tl.sum(counts, 0, keep_dims=True) & 0xFFFF) + (before >> 16)
    tl.debug_barrier()  # for whoever still reads the last picks
    for n in range(keys.shape[1]):
        is_above, is_tied = above >> n & 1, tied >> n & 1
        position = tl.where(is_above > 0, next_above, tl.where(is_tied > 0, next_tied, k))
        tl.store(picks + position * step, first + n * stride, position < k)
        next_above, next_tied = next_above + is_above, next_tied + is_tied
    tl.debug_barrier()
    return bar << UNUSED_BITS


@jit
def select_kernel(
    x: tl.tensor, peaks: tl.tensor, values: tl.tensor, indices: tl.tensor,
    first_band: tl.tensor, k: tl.tensor, groups: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    K: tl.constexpr, GROUP: tl.constexpr, THREADS: tl.constexpr,
    PEAKS: tl.constexpr, CANDIDATES: tl.constexpr,  # of each thread
    RIVALS: tl.constexpr, LEAST: tl.constexpr, ACC: tl.constexpr, UNUSED_BITS: tl.constexpr,
    SKEW: tl.constexpr, BATCHED: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """A row's `k` greatest lie in the `k` groups with the highest peaks, so only those are read.

    The row's `indices` serve as scratch: for the groups picked, and then for the elements.
    """
    band = widen(tl.program_id(0), WIDE)
    row, inner, outer = locate(first_band + band, bands, batches, 1, BATCHED)
    origin = x + (row * x_pitch + inner * x_inner + outer * x_outer)
    offset = row * out_pitch + inner * out_inner + outer * out_outer
    picks, thread = indices + offset, widen(tl.arange(0, THREADS), WIDE)[:, None]

    STRIDE: tl.constexpr = GROUP // CANDIDATES if GROUP > 1 else THREADS  # threads take turns
    if GROUP > 1:
        skew = skew_of(origin, 0, 0, SKEW)
        group = tl.arange(0, PEAKS)[None, :] * THREADS + thread
        exists = group < tl.cdiv(length + skew, GROUP)
        peak = tl.load(peaks + band * groups + group, exists)
        floor = tl.min(tl.min(tl.where(exists, peak, highest(peak)), 1), 0)
        floor = _pick(picks, out_step, peak, exists, thread, THREADS, k, floor, UNUSED_BITS)
        picked = tl.load(picks + thread // STRIDE * out_step, thread < k * STRIDE, groups)
        first = widen(picked, WIDE) * GROUP + thread % STRIDE - skew
    else:
        first = thread
    places = tl.arange(0, CANDIDATES)[None, :] * STRIDE + first
    valid = (places >= 0) & (places < length)
    keys = key_of(tl.load(origin + places * x_step, valid).to(ACC), LEAST, False)
    if GROUP == 1:
        floor = lowest(keys)
    _pick(picks, out_step, keys, valid, first, STRIDE, k, floor, UNUSED_BITS)

    # Each goes behind as many as beat it.
    slot = tl.arange(0, K)
    place = tl.load(picks + slot * out_step, slot < k, 0)
    value = tl.load(origin + place * x_step)
    key = key_of(value.to(ACC), LEAST, False)
    key = tl.where(slot < k, key, lowest(key))
    ahead = tl.zeros([RIVALS, K], tl.int32)
    for first_rival in range(0, k, RIVALS):
        rival = first_rival + tl.arange(0, RIVALS)
        its_key, own = tl.gather(key, rival, 0)[:, None], key[None, :]
        wins = (its_key > own) | ((its_key == own) & (rival[:, None] < slot[None, :]))
        ahead += wins.to(tl.int32)
    rank = tl.sum(ahead, 0)
    tl.debug_barrier()
    tl.store(values + offset + rank * out_step, value, slot < k)
    tl.store(picks + rank * out_step, place, slot < k)
# fmt: on
