"""The second backward kernel: the gradients of the keys and values.

A program holds a block of keys, and finds the queries that see them from the blocks' outlines.
Its tiles are transposed: a row for each key.
"""

from __future__ import annotations

from opreg.core.language import jit, tl
from opreg.operators.attention.backward_queries import (
    COMMON_HIGH,
    COMMON_LOW,
    DELTA,
    FIRST,
    HIGH,
    LOG_SUM,
    LOW,
    NEEDS_MASK,
    NOTE_PLANES,
    OUTLINE_PLANES,
    STOP,
    TOP,
)
from opreg.operators.attention.extents import place, real_keys, segment_of, span_of, turns
from opreg.operators.attention.tiles import (
    CLEAR,
    EDGE,
    GENERAL,
    at,
    excludes_all,
    is_kept,
    kernel,
    load_bias,
    load_rows,
    load_tile,
    logits,
    opened,
    store_rows,
)

AHEAD = tl.constexpr(64)  # outlines that are read at a time


# fmt: off
@jit
def _next_run(
    outlines: tl.tensor, plane: tl.tensor, cursor: tl.tensor, blocks: tl.tensor,
    low: tl.tensor, high: tl.tensor,
) -> tl.tensor:
    """The next run of query blocks that see keys from `low` to `high`: edge, clear, then edge.

    Its four bounds, whether its edges need the mask, and where to look on from.
    """
    n, end = cursor + tl.arange(0, AHEAD), tl.minimum(cursor + AHEAD, blocks)
    sees = (tl.load(outlines + LOW * plane + n, n < end, 0) < high) & (
        tl.load(outlines + HIGH * plane + n, n < end, 0) > low
    )
    common_low = tl.load(outlines + COMMON_LOW * plane + n, n < end, 0)
    common_high = tl.load(outlines + COMMON_HIGH * plane + n, n < end, 0)
    is_clear = sees & (common_low <= low) & (common_high >= high)
    is_edge = sees & ~is_clear
    start = tl.min(tl.where(sees, n, end), 0)
    clear_start = tl.min(tl.where((n >= start) & ~is_edge, n, end), 0)
    clear_stop = tl.min(tl.where((n >= clear_start) & ~is_clear, n, end), 0)
    stop = tl.min(tl.where((n >= clear_stop) & ~is_edge, n, end), 0)
    is_general = tl.max((sees & (n < stop) & (common_high == NEEDS_MASK)).to(tl.int32), 0)
    following = tl.min(tl.where(sees & (n >= stop), n, end), 0)
    return start, clear_start, clear_stop, stop, is_general, following


@jit
def _scatter(
    acc_k: tl.tensor, acc_v: tl.tensor, keys: tl.tensor, values: tl.tensor, key: tl.tensor,
    q: tl.tensor, q_token: tl.tensor, grad: tl.tensor, grad_token: tl.tensor,
    notes: tl.tensor, plane: tl.tensor, count: tl.tensor,
    start: tl.tensor, steps: tl.tensor, gap_start: tl.tensor, gap: tl.tensor,
    mask: tl.tensor, mask_token: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    seed: tl.tensor, head: tl.tensor, offset: tl.tensor, cutoff: tl.tensor, boost: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    DEFERS: tl.constexpr, HOLES: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Queries count from their sequence's first, which is at `offset`. It has `count` of them."""
    for step in range(steps):
        begin = start + step * ROWS
        if KIND == EDGE:
            begin += tl.where(begin >= gap_start, gap, 0)
        row, is_skipped = begin + tl.arange(0, ROWS), False
        if KIND != CLEAR:
            first = tl.load(notes + FIRST * plane + row).to(tl.int32, bitcast=True)
            stop = tl.load(notes + STOP * plane + row).to(tl.int32, bitcast=True)
            is_seen = (key[:, None] >= first[None, :]) & (key[:, None] < stop[None, :])
        if KIND == GENERAL:
            top = tl.load(notes + TOP * plane + row)[None, :]
            bias = load_bias(mask[:, None] + row.to(tl.int64)[None, :] * mask_token, is_seen)
            if HOLES:
                is_skipped = excludes_all(bias, top)
        if not is_skipped:
            query = load_tile(q, q_token, begin, begin, count, ROWS, SIZE, keys.shape[1], True)
            upstream = load_tile(grad, grad_token, begin, begin, count, ROWS, V_SIZE, values.shape[1], True)
            log_sum = tl.load(notes + LOG_SUM * plane + row)
            delta = tl.load(notes + DELTA * plane + row)
            products = tl.dot(keys, tl.trans(query), input_precision=PRECISION)
            grad_weights = tl.dot(values, tl.trans(upstream), input_precision=PRECISION)
            scores, factor, slope = logits(products, scale, softcap, DEFERS)
            if KIND == GENERAL:
                scores = scores + bias - top
            weights = tl.exp2(scores * factor - log_sum[None, :])
            if KIND != CLEAR:
                weights = tl.where(is_seen, weights, 0.0)
            applied = weights
            if seed is not None:
                kept = is_kept(seed, head, (offset + row)[None, :], key[:, None], cutoff)
                applied = tl.where(kept, weights * boost, 0.0)
                grad_weights = tl.where(kept, grad_weights * boost, 0.0)
            acc_v = tl.dot(applied.to(upstream.dtype), upstream, acc_v, PRECISION)
            grad_scores = weights * (grad_weights - delta[None, :]) * slope
            acc_k = tl.dot(grad_scores.to(query.dtype), query, acc_k, PRECISION)
    return acc_k, acc_v


@kernel("q", "k", "v", "grad", "grad_k", "grad_v", "notes", "mask_key")
def attention_backward_keys_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    notes: tl.tensor, outlines: tl.tensor, mask: tl.tensor, seed: tl.tensor,
    cu_queries: tl.tensor, cu_keys: tl.tensor, key_starts: tl.tensor, key_lengths: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_token: tl.tensor,
    grad_batch: tl.tensor, grad_head: tl.tensor, grad_token: tl.tensor,
    grad_k_batch: tl.tensor, grad_k_head: tl.tensor, grad_k_token: tl.tensor,
    grad_v_batch: tl.tensor, grad_v_head: tl.tensor, grad_v_token: tl.tensor,
    mask_batch: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor, mask_key: tl.tensor,
    tasks: tl.tensor, blocks: tl.tensor, gang: tl.tensor, outlined: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    sequences: tl.tensor, scale: tl.tensor, softcap: tl.tensor, cutoff: tl.tensor, boost: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, NOTED: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr,
    VEC: tl.constexpr, DEFERS: tl.constexpr, HOLES: tl.constexpr, PRECISION: tl.constexpr,
    TMA: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    """The first kernel has `outlined` blocks of `NOTED` queries, which is a multiple of `ROWS`."""
    for turn in range(turns(tasks, LOOPS)):
        task, key_heads = tl.program_id(0) + turn * tl.num_programs(0), heads // group
        number, unit = place(task, blocks, batches * key_heads, gang)
        batch, key_head = unit // key_heads, unit % key_heads
        segment, block = segment_of(number, cu_keys, sequences, keys, KEYS)
        key_begin, key_end = span_of(segment, cu_keys, sequences, keys)
        begin, end = span_of(segment, cu_queries, sequences, queries)
        origin, real_end = real_keys(batch, segment, cu_keys, key_starts, key_lengths, sequences, keys)
        low = key_begin + block * KEYS
        key, high = low + tl.arange(0, KEYS), tl.minimum(low + KEYS, key_end)
        is_real = (key >= origin) & (key < real_end)  # a cache may hold anything elsewhere
        own_k = load_rows(at(k, batch, key_head, key, k_batch, k_head, k_token, VEC), is_real, SIZE, WIDTH)
        own_v = load_rows(at(v, batch, key_head, key, v_batch, v_head, v_token, VEC), is_real, V_SIZE, V_WIDTH)
        acc_k, acc_v = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, V_WIDTH], tl.float32)

        count, plane, earlier = end - begin, outlined * NOTED, begin // NOTED + segment
        query_blocks = tl.where(low < high, tl.cdiv(count, NOTED), 0)
        for member in range(group):
            head = key_head * group + member
            flat_head = batch * heads + head
            q_rows = at(q, batch, head, begin, q_batch, q_head, q_token, VEC)
            grad_rows = at(grad, batch, head, begin, grad_batch, grad_head, grad_token, VEC)
            own_q = opened(q_rows, q_token * VEC, count, ROWS, SIZE, WIDTH, TMA)
            own_grad = opened(grad_rows, grad_token * VEC, count, ROWS, V_SIZE, V_WIDTH, TMA)
            own_notes = notes + (flat_head * NOTE_PLANES * plane + earlier * NOTED)
            own_outlines = outlines + (flat_head * OUTLINE_PLANES * outlined + earlier)
            cursor = 0
            while cursor < query_blocks:
                start, clear_start, clear_stop, stop, is_general, cursor = _next_run(
                    own_outlines, outlined, cursor, query_blocks, low, high
                )
                start, clear_start = start * NOTED, clear_start * NOTED
                clear = tl.cdiv(tl.maximum(tl.minimum(clear_stop * NOTED, count) - clear_start, 0), ROWS)
                others = tl.cdiv(tl.maximum(tl.minimum(stop * NOTED, count) - start, 0), ROWS) - clear
                if LOOPS:  # which leaves one loop: Huawei's compiler takes half a minute over three
                    clear, others, is_general = 0, clear + others, 1
                if mask is not None:
                    columns = at(mask, batch, head, key, mask_batch, mask_head, mask_key, 1)
                    acc_k, acc_v = _scatter(
                        acc_k, acc_v, own_k, own_v, key, own_q, q_token * VEC, own_grad,
                        grad_token * VEC, own_notes, plane, count,
                        start, is_general * (clear + others), 0, 0,
                        columns, mask_token, scale, softcap, seed, flat_head, begin, cutoff, boost,
                        GENERAL, ROWS, SIZE, V_SIZE, False, HOLES, PRECISION,
                    )
                    clear, others = clear * (1 - is_general), others * (1 - is_general)
                acc_k, acc_v = _scatter(
                    acc_k, acc_v, own_k, own_v, key, own_q, q_token * VEC, own_grad,
                    grad_token * VEC, own_notes, plane, count,
                    start, others, clear_start, clear * ROWS,
                    None, 0, scale, softcap, seed, flat_head, begin, cutoff, boost,
                    EDGE, ROWS, SIZE, V_SIZE, DEFERS, HOLES, PRECISION,
                )
                acc_k, acc_v = _scatter(
                    acc_k, acc_v, own_k, own_v, key, own_q, q_token * VEC, own_grad,
                    grad_token * VEC, own_notes, plane, count, clear_start, clear, 0, 0,
                    None, 0, scale, softcap, seed, flat_head, begin, cutoff, boost,
                    CLEAR, ROWS, SIZE, V_SIZE, DEFERS, HOLES, PRECISION,
                )
        rows = at(grad_k, batch, key_head, key, grad_k_batch, grad_k_head, grad_k_token, VEC)
        store_rows(rows, acc_k * scale, key < high, SIZE)
        rows = at(grad_v, batch, key_head, key, grad_v_batch, grad_v_head, grad_v_token, VEC)
        store_rows(rows, acc_v, key < high, V_SIZE)
# fmt: on
