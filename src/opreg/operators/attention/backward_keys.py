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
    IS_GENERAL,
    LOG_SUM,
    LOW,
    NOTE_PLANES,
    OUTLINE_PLANES,
    SEEN,
    STOP,
    TOP,
)
from opreg.operators.attention.extents import place, real_keys, segment_of, span_of, turns
from opreg.operators.attention.tiles import (
    ALIGNED,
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
    store_rows,
)

AHEAD = tl.constexpr(64)  # outlines that are read at a time


# fmt: off
@jit
def _next_blocks(
    outlines: tl.tensor, plane: tl.tensor, cursor: tl.tensor, blocks: tl.tensor,
    low: tl.tensor, high: tl.tensor, chunk: tl.tensor, KINDS: tl.constexpr,
) -> tl.tensor:
    """The next run of query blocks that see keys from `low` to `high`, of which one stretch sees
    them whole. Its four bounds, whether any block is general, and where to look on from.
    """
    n, end = cursor + tl.arange(0, AHEAD), tl.minimum(cursor + AHEAD, blocks)
    own, is_real = outlines + n, n < end
    sees = tl.load(own + LOW * plane, is_real, 0) < high
    sees &= tl.load(own + HIGH * plane, is_real, 0) > low
    if KINDS > 1:
        sees &= (tl.load(own + SEEN * plane, is_real, 0) >> low // chunk & 1) > 0
        generals = tl.load(own + IS_GENERAL * plane, is_real, 0)
    is_whole = sees & (tl.load(own + COMMON_LOW * plane, is_real, 0) <= low)
    is_whole &= tl.load(own + COMMON_HIGH * plane, is_real, 0) >= high
    is_edge = sees & ~is_whole
    start = tl.min(tl.where(sees, n, end), 0)
    whole_start = tl.min(tl.where((n >= start) & ~is_edge, n, end), 0)
    whole_stop = tl.min(tl.where((n >= whole_start) & ~is_whole, n, end), 0)
    stop, is_general = tl.min(tl.where((n >= whole_stop) & ~is_edge, n, end), 0), 0
    if KINDS > 1:
        is_general = tl.max(tl.where(sees & (n < stop), generals, 0), 0)
    following = tl.min(tl.where(sees & (n >= stop), n, end), 0)
    return start, whole_start, whole_stop, stop, is_general, following


@jit
def _scatter(
    acc_k: tl.tensor, acc_v: tl.tensor, keys: tl.tensor, values: tl.tensor, key: tl.tensor,
    q: tl.tensor, q_token: tl.tensor, grad: tl.tensor, grad_token: tl.tensor,
    notes: tl.tensor, plane: tl.tensor, count: tl.tensor,
    start: tl.tensor, whole_start: tl.tensor, whole_stop: tl.tensor, end: tl.tensor,
    mask: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor, mask_key: tl.tensor,
    length: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    seed: tl.tensor, head: tl.tensor, offset: tl.tensor, cutoff: tl.tensor, boost: tl.tensor,
    LOOP: tl.constexpr, ROWS: tl.constexpr, GRAIN: tl.constexpr, SIZE: tl.constexpr,
    V_SIZE: tl.constexpr, DEFERS: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, LOOPS: tl.constexpr,
) -> tl.tensor:
    """Queries count from their sequence's first, which is at `offset`. It has `count` of them."""
    steps = tl.cdiv(tl.maximum(end - start, 0), ROWS)
    for step in tl.range(steps, num_stages=2 if LOOP == ALIGNED else STAGES):
        begin = start + step * ROWS
        row = begin + tl.arange(0, ROWS)
        if LOOP != UNMASKED:
            mask_row = mask_head + row.to(tl.int64)[None, :] * mask_token
            is_real = row[None, :] < count
            bias = load_bias(mask, mask_row, is_real, key[:, None], mask_key, length, GRAIN)
        query = load_tile(q, q_token, begin, None, count, ROWS, SIZE, keys.shape[1])
        upstream = load_tile(grad, grad_token, begin, None, count, ROWS, V_SIZE, acc_v.shape[1])
        products = tl.dot(keys, tl.trans(query), input_precision=PRECISION)
        scores, factor, slope = logits(products, scale, softcap, DEFERS * (LOOP == UNMASKED))
        if LOOP != UNMASKED:
            scores = scores + bias - tl.load(notes + TOP * plane + row)[None, :]
        powers = scores * factor - tl.load(notes + LOG_SUM * plane + row)[None, :]
        if (begin < whole_start) | (begin >= whole_stop):
            first = tl.load(notes + FIRST * plane + row).to(tl.int32, bitcast=True)[None, :]
            stop = tl.load(notes + STOP * plane + row).to(tl.int32, bitcast=True)[None, :]
            powers = tl.where(is_within(key[:, None], first, stop, LOOPS), powers, -float("inf"))
        grad_weights = tl.dot(values, tl.trans(upstream), input_precision=PRECISION)
        weights = tl.exp2(powers)
        applied = weights
        if seed is not None:
            kept = is_kept(seed, head, (offset + row)[None, :], key[:, None], cutoff)
            applied = tl.where(kept, weights * boost, 0.0)
            grad_weights = tl.where(kept, grad_weights * boost, 0.0)
        acc_v = tl.dot(applied.to(upstream.dtype), upstream, acc_v, PRECISION)
        delta = tl.load(notes + DELTA * plane + row)[None, :]
        grad_scores = weights * (grad_weights - delta) * slope
        acc_k = tl.dot(grad_scores.to(query.dtype), query, acc_k, PRECISION)
    return acc_k, acc_v


@kernel("q", "k", "v", "grad", "grad_k", "grad_v", "parts", "notes", "mask", "mask_key")
def attention_backward_keys_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    parts: tl.tensor, notes: tl.tensor, outlines: tl.tensor, mask: tl.tensor, seed: tl.tensor,
    cu_queries: tl.tensor, cu_keys: tl.tensor, key_starts: tl.tensor, key_lengths: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    v_batch: tl.tensor, v_head: tl.tensor, v_token: tl.tensor,
    grad_batch: tl.tensor, grad_head: tl.tensor, grad_token: tl.tensor,
    grad_k_batch: tl.tensor, grad_k_head: tl.tensor, grad_k_token: tl.tensor,
    grad_v_batch: tl.tensor, grad_v_head: tl.tensor, grad_v_token: tl.tensor,
    mask_batch: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor, mask_key: tl.tensor,
    tasks: tl.tensor, blocks: tl.tensor, gang: tl.tensor, outlined: tl.tensor, chunk: tl.tensor,
    shares: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    sequences: tl.tensor, scale: tl.tensor, softcap: tl.tensor, cutoff: tl.tensor, boost: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FEWER: tl.constexpr, NOTED: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, V_SIZE: tl.constexpr, V_WIDTH: tl.constexpr,
    VEC: tl.constexpr, GRAIN: tl.constexpr, KINDS: tl.constexpr, DEFERS: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    """The first kernel has `outlined` blocks of `NOTED` queries, which is a multiple of `ROWS`.

    Where keys are too few to fill the chip, `shares` programs divide a group's query heads.
    """
    for turn in range(turns(tasks, LOOPS)):
        task, key_heads = tl.program_id(0) + turn * tl.num_programs(0), heads // group
        share = task % shares
        number, unit = place(task // shares, blocks, batches * key_heads, gang)
        batch, key_head = unit // key_heads, unit % key_heads
        segment, block = segment_of(number, cu_keys, sequences, keys, KEYS)
        key_begin, key_end = span_of(segment, cu_keys, sequences, keys)
        begin, end = span_of(segment, cu_queries, sequences, queries)
        origin, last = real_keys(batch, segment, cu_keys, key_starts, key_lengths, sequences, keys)
        low = key_begin + block * KEYS
        key, high = low + tl.arange(0, KEYS), tl.minimum(low + KEYS, key_end)
        is_real = (key >= origin) & (key < last)  # a cache may hold anything elsewhere
        rows = at(k, batch, key_head, key, k_batch, k_head, k_token, VEC)
        own_k = load_rows(rows, is_real, SIZE, WIDTH)
        rows = at(v, batch, key_head, key, v_batch, v_head, v_token, VEC)
        own_v = load_rows(rows, is_real, V_SIZE, V_WIDTH)
        acc_k, acc_v = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, V_WIDTH], tl.float32)

        count, plane, earlier = end - begin, outlined * NOTED, begin // NOTED + segment
        query_blocks = tl.where(low < high, tl.cdiv(count, NOTED), 0)
        for member in range(share, group, shares):
            head, cursor = key_head * group + member, 0
            flat_head = batch * heads + head
            while cursor < query_blocks:
                start, whole_start, whole_stop, stop, is_general, cursor = _next_blocks(
                    outlines + (flat_head * OUTLINE_PLANES * outlined + earlier), outlined,
                    cursor, query_blocks, low, high, chunk, KINDS,
                )
                if LOOPS:  # as in `extents`
                    is_general = KINDS - 1
                loop = loop_for(is_general, mask_batch | mask_head | mask_token, GRAIN)
                for LOOP in tl.static_range(KINDS):
                    for _ in range((loop == LOOP) * 1):  # an `if` crashes Huawei's compiler
                        acc_k, acc_v = _scatter(
                            acc_k, acc_v, own_k, own_v, key,
                            at(q, batch, head, begin, q_batch, q_head, q_token, VEC), q_token * VEC,
                            at(grad, batch, head, begin, grad_batch, grad_head, grad_token, VEC),
                            grad_token * VEC,
                            notes + (flat_head * NOTE_PLANES * plane + earlier * NOTED), plane,
                            count, start * NOTED, whole_start * NOTED, whole_stop * NOTED,
                            tl.minimum(stop * NOTED, count),
                            mask, at(0, batch, head, 0, mask_batch, mask_head, 0, 1), mask_token,
                            mask_key, keys, scale, softcap, seed, flat_head, begin, cutoff, boost,
                            LOOP, FEWER if LOOP == RAGGED else ROWS,
                            GRAIN if LOOP == ALIGNED else 1,
                            SIZE, V_SIZE, DEFERS, PRECISION, STAGES, LOOPS,
                        )
        is_own = key < high
        if parts is not None:
            if shares > 1:
                part = parts + ((unit * keys + key) * shares + share) * (WIDTH + V_WIDTH)
                store_rows(part, acc_k * scale, is_own, WIDTH)
                store_rows(part + WIDTH, acc_v, is_own, V_WIDTH)
            is_own &= shares == 1
        rows = at(grad_k, batch, key_head, key, grad_k_batch, grad_k_head, grad_k_token, VEC)
        store_rows(rows, acc_k * scale, is_own, SIZE)
        rows = at(grad_v, batch, key_head, key, grad_v_batch, grad_v_head, grad_v_token, VEC)
        store_rows(rows, acc_v, is_own, V_SIZE)


@kernel("parts", "grad_k", "grad_v")
def attention_backward_shares_kernel(
    parts: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    grad_k_batch: tl.tensor, grad_k_head: tl.tensor, grad_k_token: tl.tensor,
    grad_v_batch: tl.tensor, grad_v_head: tl.tensor, grad_v_token: tl.tensor,
    shares: tl.tensor, heads: tl.tensor, group: tl.tensor, keys: tl.tensor,
    KEYS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, V_SIZE: tl.constexpr,
    V_WIDTH: tl.constexpr, VEC: tl.constexpr,
) -> None:
    task, blocks, key_heads = tl.program_id(0), tl.cdiv(keys, KEYS), heads // group
    unit, key = task // blocks, task % blocks * KEYS + tl.arange(0, KEYS)
    acc_k, acc_v = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, V_WIDTH], tl.float32)
    for share in range(shares):
        part = parts + ((unit * keys + key) * shares + share) * (WIDTH + V_WIDTH)
        acc_k += load_rows(part, key < keys, WIDTH, WIDTH)
        acc_v += load_rows(part + WIDTH, key < keys, V_WIDTH, V_WIDTH)
    batch, key_head = unit // key_heads, unit % key_heads
    rows = at(grad_k, batch, key_head, key, grad_k_batch, grad_k_head, grad_k_token, VEC)
    store_rows(rows, acc_k, key < keys, SIZE)
    rows = at(grad_v, batch, key_head, key, grad_v_batch, grad_v_head, grad_v_token, VEC)
    store_rows(rows, acc_v, key < keys, V_SIZE)
# fmt: on
