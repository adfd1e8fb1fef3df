"""The kernel of `attention_step`. Its grid follows the cache's capacity, and not the lengths.

A *unit* is one key head of one row of the batch, with the query heads that share it. Its keys are
cut into *runs*, one for each program that the length has work for. The program with the last run
first writes the new key and value there. The last program to arrive joins the runs' parts.
"""

from __future__ import annotations

from opreg.blocks.prefetch import prefetch
from opreg.core.chain import signal_if, wait
from opreg.core.language import jit, tl
from opreg.operators.attention.extents import NOWHERE, band, turns
from opreg.operators.attention.softmax import (
    NOTES,
    attend,
    finish,
    joined,
    joined_in_order,
    nothing,
    opened,
    store_part,
)
from opreg.operators.attention.step.turning import turned
from opreg.operators.attention.tiles import UNMASKED, at, kernel, load_rows, store_rows

# At least, in a tile of heads. With fewer a row would span warps, and its sum need barriers.
SPREAD = tl.constexpr(8)


# fmt: off
@jit
def _runs(
    batch: tl.tensor, starts: tl.tensor, lengths: tl.tensor, keys: tl.tensor, before: tl.tensor,
    splits: tl.tensor, least: tl.tensor, KEYS: tl.constexpr, SPLIT: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tensor:
    """The keys that the query sees; where the first run begins, a run's length and their number;
    and whether the new token has a slot. An `EARLY` look leaves nothing stale in the nearest cache.
    """
    length, origin = tl.load(lengths + batch, volatile=EARLY), 0
    if starts is not None:
        origin = tl.load(starts + batch, volatile=EARLY)
        origin = tl.minimum(tl.maximum(origin, -NOWHERE), keys).to(tl.int32)
    end = tl.minimum(tl.maximum(length, 0), keys).to(tl.int32)
    low, _ = band(end - 1, origin, end, before, 0)
    if SPLIT:
        anchor, run = origin + (low - origin) // SPLIT * SPLIT, SPLIT
    else:
        anchor, run = low, tl.maximum(tl.cdiv(tl.cdiv(end - low, KEYS), splits), least) * KEYS
    count = tl.maximum(tl.cdiv(end - anchor, run), 1)
    return low, end, anchor, run, count, (length > 0) & (length <= keys)


@kernel(
    "q", "new_k", "new_v", "k", "v", "out", "parts", "cos", "sin", "cos_batch", "q_weight",
    "k_weight",
)
def attention_step_kernel(
    q: tl.tensor, new_k: tl.tensor, new_v: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor,
    parts: tl.tensor, arrivals: tl.tensor, key_starts: tl.tensor, key_lengths: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, sinks: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor,
    new_k_batch: tl.tensor, new_k_head: tl.tensor, new_v_batch: tl.tensor, new_v_head: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_token: tl.tensor, cos_batch: tl.tensor,
    tasks: tl.tensor, units: tl.tensor, splits: tl.tensor, least: tl.tensor, ahead: tl.tensor,
    heads: tl.tensor, keys: tl.tensor, before: tl.tensor, size: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, scale: tl.tensor, softcap: tl.tensor, boost: tl.tensor,
    GROUP: tl.constexpr, PACK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SPLIT: tl.constexpr, AT_ONCE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    VEC: tl.constexpr, DEFERS: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    """`k` and `v` are the caches. A unit has up to `PACK` of a `GROUP` of query heads. With no
    `arrivals` it does not attend, and `out` takes the queries.
    """
    PACKS: tl.constexpr = (GROUP + PACK - 1) // PACK
    TURNED: tl.constexpr = PACK if PACK > SPREAD else SPREAD
    for turn in range(turns(tasks, LOOPS)):
        task = tl.program_id(0) + turn * tl.num_programs(0)
        split, unit = task // units, task % units
        batch, key_head = unit // PACKS // (heads // GROUP), unit // PACKS % (heads // GROUP)
        leader = key_head * GROUP + unit % PACKS * PACK
        packed = tl.minimum((key_head + 1) * GROUP - leader, PACK)
        own_k = at(k, batch, key_head, 0, k_batch, k_head, k_token, VEC)
        own_v = at(v, batch, key_head, 0, v_batch, v_head, v_token, VEC)
        if ahead is not None:  # only a hint to the cache, so the length may be out of date
            low, end, anchor, run, runs, has_slot = _runs(
                batch, key_starts, key_lengths, keys, before, splits, least, KEYS, SPLIT, True
            )
            begin = tl.maximum(anchor + split * run, low)
            count = tl.minimum(end - begin, tl.minimum(run, ahead))
            prefetch(own_k + begin.to(tl.int64) * SIZE, 0, count * SIZE, count * SIZE)
            prefetch(own_v + begin.to(tl.int64) * V_SIZE, 0, count * V_SIZE, count * V_SIZE)
            wait()
            signal_if(task >= 0)

        low, end, anchor, run, runs, has_slot = _runs(
            batch, key_starts, key_lengths, keys, before, splits, least, KEYS, SPLIT, False
        )
        row, one = tl.arange(0, TURNED), tl.arange(0, SPREAD)
        table_row = batch.to(tl.int64) * cos_batch
        source = at(new_v, batch, key_head + one, 0, new_v_batch, new_v_head, 0, VEC)
        value = load_rows(source, one == 0, V_SIZE, V_WIDTH)
        key = turned(
            at(new_k, batch, key_head + one, 0, new_k_batch, new_k_head, 0, VEC), one == 0,
            k_weight, cos, sin, table_row, size, eps, offset, SIZE, WIDTH, HALF, INTERLEAVED,
            SPLIT > 0, LOOPS,
        )
        query = turned(
            at(q, batch, leader + row, 0, q_batch, q_head, 0, VEC), row < packed,
            q_weight, cos, sin, table_row, size, eps, offset, SIZE, WIDTH, HALF, INTERLEAVED,
            SPLIT > 0, LOOPS,
        )
        slot, programs = (end - 1 + one).to(tl.int64), tl.minimum(runs, splits)
        writes = (one == 0) & has_slot & (split == programs - 1)
        store_rows(own_k + slot * k_token * VEC, key, writes, SIZE)
        store_rows(own_v + slot * v_token * VEC, value, writes, V_SIZE)

        if arrivals is None:
            rows = at(out, batch, leader + row, 0, out_batch, out_head, 0, VEC)
            store_rows(rows, query, row < packed, SIZE)
        elif split < programs:
            tl.debug_barrier()
            copies = tl.broadcast_to(query[None, :, :], [ROWS // TURNED, TURNED, WIDTH])
            tile, lane = tl.reshape(copies, [ROWS, WIDTH]), tl.arange(0, ROWS)
            head, zeros = leader + tl.minimum(lane, packed - 1), tl.zeros([ROWS], tl.int32)
            peak, total, acc = opened(sinks, head, 0.0, split == 0, V_WIDTH)
            for start in range(anchor + split * run, end, splits * run):
                run_peak, run_total, run_acc = nothing(ROWS, V_WIDTH)
                run_peak, run_total, run_acc = attend(
                    run_peak, run_total, run_acc, tile, own_k, k_token * VEC, own_v,
                    v_token * VEC, start + tl.maximum(low - start, 0) // KEYS * KEYS,
                    low if SPLIT else None, tl.minimum(end, start + run), low, end, low + zeros,
                    end + zeros, None, None, None, None, None, scale, softcap, None, None, None,
                    None, UNMASKED, KEYS, 1, SIZE, V_SIZE, DEFERS * (SPLIT == 0), PRECISION,
                    STAGES, LOOPS,
                )
                peak, total, acc = joined(peak, total, acc, run_peak, run_total, run_acc)

            own_out = at(out, batch, leader, 0, out_batch, out_head, 0, VEC)
            if programs == 1:
                result, _log_sum = finish(peak, total, acc, 0.0, boost, 0.0)
                store_rows(own_out + lane * V_SIZE, result, lane < packed, V_SIZE)
            else:
                pitch = splits * (V_WIDTH + NOTES)
                first = parts + (batch * heads + leader) * pitch
                part = first + lane * pitch + split * (V_WIDTH + NOTES)
                store_part(part, peak, total, acc, lane < packed)
                tl.debug_barrier()
                if tl.atomic_add(arrivals + unit, 1, sem="acq_rel") == programs - 1:
                    tl.store(arrivals + unit, 0)
                    each = tl.arange(0, PACK)
                    peaks, totals, accs = joined_in_order(
                        first + each * pitch, each < packed, programs, AT_ONCE, V_WIDTH
                    )
                    results, _log_sums = finish(peaks, totals, accs, 0.0, boost, 0.0)
                    store_rows(own_out + each * V_SIZE, results, each < packed, V_SIZE)
# fmt: on
