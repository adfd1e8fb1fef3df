"""The first backward kernel: the gradients of the queries, and of a bias and the sinks.

It also leaves *notes* on each query, and the *outline* of each block, for `backward_keys`. Neither
kernel adds atomically, so gradients repeat from run to run.
"""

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
from opreg.operators.attention.tiles import (
    ALIGNED,
    LOG2_E,
    RAGGED,
    UNMASKED,
    at,
    is_kept,
    is_within,
    kernel,
    load_bias,
    load_rows,
    load_tile,
    logits,
    loop_for,
    sink_logit,
    store_rows,
)

# The planes of a head's notes. All hold fp32's bits.
LOG_SUM, DELTA, FIRST, STOP, TOP, NOTE_PLANES = map(tl.constexpr, range(6))
LOW, HIGH, COMMON_LOW, COMMON_HIGH, IS_GENERAL, SEEN, OUTLINE_PLANES = map(tl.constexpr, range(7))


# fmt: off
@jit
def _gather(
    acc: tl.tensor, query: tl.tensor, upstream: tl.tensor, log_sum: tl.tensor, delta: tl.tensor,
    k: tl.tensor, k_token: tl.tensor, v: tl.tensor, v_token: tl.tensor,
    start: tl.tensor, end: tl.tensor, low: tl.tensor, high: tl.tensor, common_low: tl.tensor,
    common_high: tl.tensor, first: tl.tensor, stop: tl.tensor, top: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_key: tl.tensor,
    grad_mask: tl.tensor, grad_row: tl.tensor, is_real: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor,
    seed: tl.tensor, head: tl.tensor, token: tl.tensor, cutoff: tl.tensor, boost: tl.tensor,
    LOOP: tl.constexpr, KEYS: tl.constexpr, GRAIN: tl.constexpr, SIZE: tl.constexpr,
    V_SIZE: tl.constexpr, DEFERS: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, LOOPS: tl.constexpr,
) -> tl.tensor:
    steps = tl.cdiv(tl.maximum(end - start, 0), KEYS)
    for step in tl.range(steps, num_stages=2 if LOOP == ALIGNED else STAGES):
        begin = start + step * KEYS
        key = begin + tl.arange(0, KEYS)[None, :]
        if LOOP != UNMASKED:
            spot = begin // GRAIN * GRAIN + tl.arange(0, KEYS)[None, :]
            bias = load_bias(mask, mask_row, is_real[:, None], spot, mask_key, high, GRAIN)
        keys = load_tile(k, k_token, begin, low, high, KEYS, SIZE, query.shape[1])
        values = load_tile(v, v_token, begin, low, high, KEYS, V_SIZE, upstream.shape[1])
        products = tl.dot(query, tl.trans(keys), input_precision=PRECISION)
        scores, factor, slope = logits(products, scale, softcap, DEFERS * (LOOP == UNMASKED))
        if LOOP != UNMASKED:
            scores = scores + bias - top[:, None]
        powers = scores * factor - log_sum[:, None]
        if (begin < common_low) | (begin + KEYS > common_high):
            is_seen = is_within(key, first[:, None], stop[:, None], LOOPS)
            powers = tl.where(is_seen, powers, -float("inf"))
        grad_weights = tl.dot(upstream, tl.trans(values), input_precision=PRECISION)
        if seed is not None:
            kept = is_kept(seed, head, token[:, None], key, cutoff)
            grad_weights = tl.where(kept, grad_weights * boost, 0.0)
        grad_scores = tl.exp2(powers) * (grad_weights - delta[:, None])
        if grad_mask is not None:
            narrowed = grad_scores.to(grad_mask.dtype.element_ty)
            tl.store(grad_mask + grad_row + key, narrowed, is_real[:, None] & (key < end))
        acc = tl.dot((grad_scores * slope).to(keys.dtype), keys, acc, PRECISION)
    return acc


@kernel("q", "k", "v", "out", "grad", "grad_q", "notes", "mask", "mask_key")
def attention_backward_queries_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor, grad: tl.tensor,
    grad_q: tl.tensor, grad_mask: tl.tensor, grad_sinks: tl.tensor,
    notes: tl.tensor, outlines: tl.tensor,
    mask: tl.tensor, survey: tl.tensor, sinks: tl.tensor, seed: tl.tensor,
    cu_queries: tl.tensor, cu_keys: tl.tensor, key_starts: tl.tensor, key_lengths: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_token: tl.tensor,
    out_batch: tl.tensor, out_head: tl.tensor, out_token: tl.tensor,
    lse_batch: tl.tensor, lse_head: tl.tensor, lse_token: tl.tensor,
    grad_batch: tl.tensor, grad_head: tl.tensor, grad_token: tl.tensor,
    grad_q_batch: tl.tensor, grad_q_head: tl.tensor, grad_q_token: tl.tensor,
    grad_mask_batch: tl.tensor, grad_mask_head: tl.tensor, grad_mask_token: tl.tensor,
    mask_batch: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor, mask_key: tl.tensor,
    slab_batch: tl.tensor, slab_head: tl.tensor, chunk: tl.tensor,
    tasks: tl.tensor, blocks: tl.tensor, gang: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    sequences: tl.tensor, before: tl.tensor, after: tl.tensor, from_end: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, cutoff: tl.tensor, boost: tl.tensor, with_top: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FEWER: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr, VEC: tl.constexpr,
    GRAIN: tl.constexpr, KINDS: tl.constexpr, DEFERS: tl.constexpr, HOLES: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    for turn in range(turns(tasks, LOOPS)):
        task = tl.program_id(0) + turn * tl.num_programs(0)
        rank, unit = place(task, blocks, batches * heads, gang)
        batch, head, number = unit // heads, unit % heads, blocks - 1 - rank
        segment, block = segment_of(number, cu_queries, sequences, queries, ROWS)
        begin, end = span_of(segment, cu_queries, sequences, queries)
        token = begin + block * ROWS + tl.arange(0, ROWS)
        is_real, slab = token < end, batch * slab_batch + head * slab_head
        origin, last = real_keys(batch, segment, cu_keys, key_starts, key_lengths, sequences, keys)
        first, stop, top, is_general = extents(
            token, is_real, from_end * (last - end), origin, last, before, after,
            survey, slab, queries, LOOPS,
        )
        rows = at(q, batch, head, token, q_batch, q_head, q_token, VEC)
        query = load_rows(rows, is_real, SIZE, WIDTH)
        rows = at(grad, batch, head, token, grad_batch, grad_head, grad_token, VEC)
        upstream = load_rows(rows, is_real, V_SIZE, V_WIDTH)
        rows = at(out, batch, head, token, out_batch, out_head, out_token, VEC)
        result = load_rows(rows, is_real, V_SIZE, V_WIDTH)
        delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
        # A query with no gradient adds to none, and padding mostly has none.
        is_felt = (tl.sum(tl.abs(upstream.to(tl.float32)), 1) != 0) | (delta != 0)
        low, high, common_low, common_high = outline(
            tl.where(is_felt, first, NOWHERE), tl.where(is_felt, stop, 0), is_felt
        )
        chunks, runs = seen_chunks(token, is_real, is_general, survey, slab, queries, HOLES)
        log_sums = at(lse, batch, head, token, lse_batch, lse_head, lse_token, 1)
        log_sum = (tl.load(log_sums, is_real, 0.0) - top * with_top) * LOG2_E
        log_sum = tl.where(is_felt, log_sum, float("inf"))
        if sinks is not None:
            share = tl.exp2(tl.minimum(sink_logit(sinks, head, top) - log_sum, 0.0))
            tl.store(grad_sinks + (unit * queries + token), -share * delta, is_real)

        plane = blocks * ROWS
        words = notes + (unit * NOTE_PLANES * plane + number * ROWS + tl.arange(0, ROWS))
        tl.store(words + LOG_SUM * plane, log_sum)
        tl.store(words + DELTA * plane, delta)
        tl.store(words + FIRST * plane, first.to(tl.float32, bitcast=True))
        tl.store(words + STOP * plane, stop.to(tl.float32, bitcast=True))
        corners = outlines + (unit * OUTLINE_PLANES * blocks + number)
        tl.store(corners + LOW * blocks, low)
        tl.store(corners + HIGH * blocks, high)
        tl.store(corners + COMMON_LOW * blocks, common_low)
        tl.store(corners + COMMON_HIGH * blocks, common_high)
        if mask is not None:
            tl.store(words + TOP * plane, top)
            tl.store(corners + IS_GENERAL * blocks, is_general)
            tl.store(corners + SEEN * blocks, chunks)

        own_k = at(k, batch, head // group, 0, k_batch, k_head, k_token, VEC)
        own_v = at(v, batch, head // group, 0, v_batch, v_head, v_token, VEC)
        mask_row = at(0, batch, head, token, mask_batch, mask_head, mask_token, 1)[:, None]
        grad_row = at(0, batch, head, token, grad_mask_batch, grad_mask_head, grad_mask_token, 1)
        start, until = low - is_general * (low % KEYS), high
        if grad_mask is not None:  # every entry of which must be written
            start, until, is_general, runs = low * 0, keys, 1, 1
        loop = loop_for(is_general, mask_batch | mask_head | mask_token, GRAIN)
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        for LOOP in tl.static_range(KINDS):
            for _ in range((loop == LOOP) * (1 if LOOP == UNMASKED else runs)):
                chunks, run, run_end = next_run(chunks, chunk, start, until, HOLES * LOOP)
                acc = _gather(
                    acc, query, upstream, log_sum, delta, own_k, k_token * VEC, own_v,
                    v_token * VEC, run, run_end, None if LOOP == UNMASKED else low, high,
                    common_low, common_high, first, stop, top,
                    mask, mask_row, mask_key, grad_mask, grad_row[:, None], is_real,
                    scale, softcap, seed, unit, token, cutoff, boost,
                    LOOP, FEWER if LOOP == RAGGED else KEYS, GRAIN if LOOP == ALIGNED else 1,
                    SIZE, V_SIZE, DEFERS, PRECISION, STAGES, LOOPS,
                )
        rows = at(grad_q, batch, head, token, grad_q_batch, grad_q_head, grad_q_token, VEC)
        store_rows(rows, acc * scale, is_real, SIZE)
# fmt: on
