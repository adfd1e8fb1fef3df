"""The forward kernels."""

from __future__ import annotations

from opreg.core.language import jit, tl
from opreg.operators.attention.extents import (
    NOWHERE,
    extents,
    next_run,
    outline,
    place,
    real_keys,
    seen_chunks,
    segment_of,
    span_of,
    turns,
)
from opreg.operators.attention.softmax import (
    NOTES,
    attend,
    finish,
    finite,
    joined,
    joined_in_order,
    load_part,
    nothing,
    opened,
    store_part,
)
from opreg.operators.attention.tiles import (
    ALIGNED,
    RAGGED,
    UNMASKED,
    at,
    kernel,
    load_rows,
    loop_for,
    store_rows,
)


# fmt: off
@jit
def _count_distinct(values: tl.tensor) -> tl.tensor:
    n = tl.arange(0, values.shape[0])
    repeats = (values[:, None] == values[None, :]) & (n[:, None] > n[None, :])
    return tl.sum(1 - tl.max(repeats.to(tl.int32), 1), 0)


@kernel("q", "k", "v", "out", "parts", "mask", "mask_key")
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor, parts: tl.tensor,
    mask: tl.tensor, survey: tl.tensor, sinks: tl.tensor, seed: tl.tensor,
    cu_queries: tl.tensor, cu_keys: tl.tensor, key_starts: tl.tensor, key_lengths: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_token: tl.tensor,
    out_batch: tl.tensor, out_head: tl.tensor, out_token: tl.tensor,
    lse_batch: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor, padding: tl.tensor,
    mask_batch: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor, mask_key: tl.tensor,
    slab_batch: tl.tensor, slab_head: tl.tensor, chunk: tl.tensor,
    tasks: tl.tensor, blocks: tl.tensor, splits: tl.tensor, gang: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    sequences: tl.tensor, before: tl.tensor, after: tl.tensor, from_end: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, cutoff: tl.tensor, boost: tl.tensor,
    with_top: tl.tensor, blank: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FEWER: tl.constexpr, PACK: tl.constexpr,
    SPLIT: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, V_SIZE: tl.constexpr,
    V_WIDTH: tl.constexpr, VEC: tl.constexpr, GRAIN: tl.constexpr, KINDS: tl.constexpr,
    DEFERS: tl.constexpr, HOLES: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    """A tile's rows are tokens of `PACK` heads, which share their keys.

    With `parts`, `splits` programs share a block's keys. With a `SPLIT`, each row sums that many
    keys at a time, from its sequence's first, and joins the sums in order: here, or in the merge.
    """
    for turn in range(turns(tasks, LOOPS)):
        task, split, packs = tl.program_id(0) + turn * tl.num_programs(0), 0, heads // PACK
        if parts is not None:
            task, split = task // splits, task % splits
        rank, unit = place(task, blocks, batches * packs, gang)
        batch, leader = unit // packs, unit % packs * PACK
        # Later blocks see more keys, so they start first.
        segment, block = segment_of(blocks - 1 - rank, cu_queries, sequences, queries, ROWS)
        begin, end = span_of(segment, cu_queries, sequences, queries)
        row = block * ROWS + tl.arange(0, ROWS)
        token, head = begin + row // PACK, leader + row % PACK
        is_real, slab = token < end, batch * slab_batch + head * slab_head
        origin, last = real_keys(batch, segment, cu_keys, key_starts, key_lengths, sequences, keys)
        first, stop, top, is_general = extents(
            token, is_real, from_end * (last - end), origin, last, before, after,
            survey, slab, queries, LOOPS,
        )
        rows = at(q, batch, head, token, q_batch, q_head, q_token, VEC)
        query, flat_head = load_rows(rows, is_real, SIZE, WIDTH), batch * heads + head
        own_k = at(k, batch, leader // group, 0, k_batch, k_head, k_token, VEC)
        own_v = at(v, batch, leader // group, 0, v_batch, v_head, v_token, VEC)
        mask_row = at(0, batch, head, token, mask_batch, mask_head, mask_token, 1)[:, None]

        peak, total, acc = opened(sinks, head, top, split == 0, V_WIDTH)
        if SPLIT == 0:
            low, high, common_low, common_high = outline(first, stop, is_real)
            start = low - is_general * (low % KEYS)
            if parts is not None:
                share = tl.cdiv(tl.cdiv(high - start, KEYS), splits) * KEYS
                start += split * share
                high = tl.minimum(high, start + share)
            loop = loop_for(is_general, mask_batch | mask_head | mask_token, GRAIN)
            chunks, runs = seen_chunks(token, is_real, is_general, survey, slab, queries, HOLES)
            for LOOP in tl.static_range(KINDS):
                for _ in range((loop == LOOP) * (1 if LOOP == UNMASKED else runs)):
                    chunks, run, run_end = next_run(chunks, chunk, start, high, HOLES * LOOP)
                    peak, total, acc = attend(
                        peak, total, acc, query, own_k, k_token * VEC, own_v, v_token * VEC,
                        run, None if LOOP == UNMASKED else low, run_end,
                        common_low, common_high, first, stop, top,
                        mask, mask_row, mask_key, is_real,
                        scale, softcap, seed, flat_head, token, cutoff,
                        LOOP, FEWER if LOOP == RAGGED else KEYS, GRAIN if LOOP == ALIGNED else 1,
                        SIZE, V_SIZE, DEFERS, PRECISION, STAGES, LOOPS,
                    )
        else:
            anchors, passes = origin + tl.zeros_like(first), 1
            if mask is not None:  # which does not say where a sequence begins: its first key does
                if key_starts is None:
                    anchors, passes = first, _count_distinct(first)
            anchor = tl.min(anchors, 0)
            for _ in range(passes):
                own_first = tl.where(anchors == anchor, first, NOWHERE)
                own_stop = tl.where(anchors == anchor, stop, 0)
                low, high, common_low, common_high = outline(own_first, own_stop, is_real)
                start = anchor + ((low - anchor) // SPLIT + split) * SPLIT
                for run in range(start, high, splits * SPLIT):
                    run_peak, run_total, run_acc = nothing(ROWS, V_WIDTH)
                    for LOOP in tl.static_range(KINDS):
                        for _chosen in range((is_general == LOOP) * 1):
                            run_peak, run_total, run_acc = attend(
                                run_peak, run_total, run_acc, query, own_k, k_token * VEC, own_v,
                                v_token * VEC, run + tl.maximum(low - run, 0) // KEYS * KEYS, low,
                                tl.minimum(high, run + SPLIT), common_low, common_high, own_first,
                                own_stop, top, mask, mask_row, mask_key, is_real, scale, softcap,
                                seed, flat_head, token, cutoff, LOOP, KEYS, 1, SIZE, V_SIZE, False,
                                PRECISION, STAGES, LOOPS,
                            )
                    peak, total, acc = joined(peak, total, acc, run_peak, run_total, run_acc)
                anchor = tl.min(tl.where(anchors > anchor, anchors, NOWHERE), 0)

        if parts is not None:
            part = parts + ((flat_head * queries + token) * splits + split) * (V_WIDTH + NOTES)
            store_part(part, peak, total, acc, is_real)
            tl.store(part + V_WIDTH + 2, top, is_real)
        else:
            result, log_sum = finish(peak, total, acc, top * with_top, boost, blank)
            rows = at(out, batch, head, token, out_batch, out_head, out_token, VEC)
            store_rows(rows, result, is_real, V_SIZE)
            if lse is not None:
                log_sums = at(lse, batch, head, token, lse_batch, lse_head, lse_token, 1)
                tl.store(log_sums, tl.where(is_real, log_sum, float("inf")), token < end + padding)


@kernel("parts", "out")
def attention_merge_kernel(
    parts: tl.tensor, out: tl.tensor, lse: tl.tensor,
    out_batch: tl.tensor, out_head: tl.tensor, out_token: tl.tensor,
    lse_batch: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor,
    tasks: tl.tensor, splits: tl.tensor, heads: tl.tensor, queries: tl.tensor,
    boost: tl.tensor, with_top: tl.tensor, blank: tl.tensor,
    AT_ONCE: tl.constexpr, V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr, VEC: tl.constexpr,
    FIXED: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    for turn in range(turns(tasks, LOOPS)):
        row = tl.program_id(0) + turn * tl.num_programs(0)
        own, one = parts + row * splits * (V_WIDTH + NOTES), tl.arange(0, 1)
        top = tl.load(own + V_WIDTH + 2 + one)
        if FIXED:
            peak, total, acc = joined_in_order(own + one, one == 0, splits, AT_ONCE, V_WIDTH)
        else:
            peak, total, acc = nothing(1, V_WIDTH)
            for start in range(0, splits, AT_ONCE):
                split = start + tl.arange(0, AT_ONCE)
                part = own + split * (V_WIDTH + NOTES)
                peaks, totals, accs = load_part(part, split < splits, V_WIDTH)
                highest = tl.max(peaks, 0, keep_dims=True)
                weights = tl.exp2(peaks - finite(highest))
                peak, total, acc = joined(
                    peak, total, acc, highest, tl.sum(totals * weights, 0, keep_dims=True),
                    tl.sum(accs * weights[:, None], 0, keep_dims=True),
                )
        result, log_sum = finish(peak, total, acc, top * with_top, boost, blank)
        batch, head, token = row // queries // heads, row // queries % heads, row % queries + one
        rows = at(out, batch, head, token, out_batch, out_head, out_token, VEC)
        store_rows(rows, result, one == 0, V_SIZE)
        if lse is not None:
            tl.store(at(lse, batch, head, token, lse_batch, lse_head, lse_token, 1), log_sum)
# fmt: on
