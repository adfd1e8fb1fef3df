"""Kernel code for softmax as a running peak, a sum of weights and a weighted sum.

Scores have their row's `top` taken off, so a row that a finite mask covers whole stays in range.
Where programs split a row's keys, each leaves a *part*, and those are joined.
"""

from __future__ import annotations

from opreg.core.language import jit, tl
from opreg.operators.attention.tiles import (
    ALIGNED,
    LN_2,
    UNMASKED,
    is_kept,
    is_within,
    load_bias,
    load_rows,
    load_tile,
    logits,
    sink_logit,
    store_rows,
)

NOTES = tl.constexpr(4)  # words after a part's weighted sum: its peak, its sum and its row's top


# fmt: off
@jit
def nothing(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    peak = tl.full([ROWS], -float("inf"), tl.float32)
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@jit
def finite(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == -float("inf"), 0.0, peak)


@jit
def joined(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_acc: tl.tensor,
) -> tl.tensor:
    """Joining with `nothing` changes no bit."""
    higher = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - finite(higher)), tl.exp2(next_peak - finite(higher))
    return higher, total * old + next_total * new, acc * old[:, None] + next_acc * new[:, None]


@jit
def finish(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor, top: tl.tensor, boost: tl.tensor,
    blank: tl.tensor,
) -> tl.tensor:
    """The result and its log-sum-exp: zeros and `blank` for a query that sees no key."""
    divisor = tl.where(total == 0, 1.0, total)
    log_sum = tl.where(total == 0, blank, top + (peak + tl.log2(divisor)) * LN_2)
    return acc * (boost / divisor)[:, None], log_sum


@jit
def opened(
    sinks: tl.tensor, head: tl.tensor, top: tl.tensor, is_first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The sums before any key. The sink counts in a row's first part."""
    peak, total, acc = nothing(head.shape[0], WIDTH)
    if sinks is not None:
        peak = tl.where(is_first, sink_logit(sinks, head, top), peak)
        total = tl.where(peak == -float("inf"), total, 1.0)
    return peak, total, acc


@jit
def attend(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor, query: tl.tensor,
    k: tl.tensor, k_token: tl.tensor, v: tl.tensor, v_token: tl.tensor,
    start: tl.tensor, low: tl.tensor, high: tl.tensor, common_low: tl.tensor,
    common_high: tl.tensor, first: tl.tensor, stop: tl.tensor, top: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_key: tl.tensor, is_real: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor,
    seed: tl.tensor, head: tl.tensor, token: tl.tensor, cutoff: tl.tensor,
    LOOP: tl.constexpr, KEYS: tl.constexpr, GRAIN: tl.constexpr, SIZE: tl.constexpr,
    V_SIZE: tl.constexpr, DEFERS: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, LOOPS: tl.constexpr,
) -> tl.tensor:
    """Take in the tiles from `start` to `high`. Fewer stages make room for the mask's."""
    steps = tl.cdiv(tl.maximum(high - start, 0), KEYS)
    for step in tl.range(steps, num_stages=2 if LOOP == ALIGNED else STAGES):
        begin = start + step * KEYS
        key = begin + tl.arange(0, KEYS)[None, :]
        if LOOP != UNMASKED:  # ahead of the dot, or Triton gives the softmax this load's layout
            spot = begin // GRAIN * GRAIN + tl.arange(0, KEYS)[None, :]
            bias = load_bias(mask, mask_row, is_real[:, None], spot, mask_key, high, GRAIN)
        keys = load_tile(k, k_token, begin, low, high, KEYS, SIZE, query.shape[1])
        values = load_tile(v, v_token, begin, low, high, KEYS, V_SIZE, acc.shape[1])
        products = tl.dot(query, tl.trans(keys), input_precision=PRECISION)
        scores, factor, _ = logits(products, scale, softcap, DEFERS * (LOOP == UNMASKED))
        if LOOP != UNMASKED:
            scores = scores + bias - top[:, None]
        if (begin < common_low) | (begin + KEYS > common_high):
            is_seen = is_within(key, first[:, None], stop[:, None], LOOPS)
            scores = tl.where(is_seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        # Rounded as the peak is. Fused with the subtraction, a huge product would miss the peak
        # by more than an exponential can take.
        weights = tl.exp2(tl.fma(scores, factor, 0.0) - finite(higher)[:, None])
        fade = tl.exp2(peak - finite(higher))
        peak, total = higher, total * fade + tl.sum(weights, 1)
        if seed is not None:
            kept = is_kept(seed, head[:, None], token[:, None], key, cutoff)
            weights = tl.where(kept, weights, 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None], PRECISION)
    return peak, total, acc


@jit
def store_part(
    part: tl.tensor, peak: tl.tensor, total: tl.tensor, acc: tl.tensor, is_real: tl.tensor
) -> None:
    WIDTH: tl.constexpr = acc.shape[1]
    store_rows(part, acc, is_real, WIDTH)
    tl.store(part + WIDTH, peak, is_real)
    tl.store(part + WIDTH + 1, total, is_real)


@jit
def load_part(part: tl.tensor, is_real: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    peak = tl.load(part + WIDTH, is_real, -float("inf"))
    return peak, tl.load(part + WIDTH + 1, is_real, 0.0), load_rows(part, is_real, WIDTH, WIDTH)


@jit
def joined_in_order(
    first: tl.tensor, is_real: tl.tensor, count: tl.tensor, AT_ONCE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`count` parts for each row, from its `first`. `AT_ONCE` are loaded side by side."""
    peak, total, acc = nothing(first.shape[0], WIDTH)
    for start in range(0, count, AT_ONCE):
        for n in tl.static_range(AT_ONCE):
            part, exists = first + (start + n) * (WIDTH + NOTES), is_real & (start + n < count)
            its_peak, its_total, its_acc = load_part(part, exists, WIDTH)
            peak, total, acc = joined(peak, total, acc, its_peak, its_total, its_acc)
    return peak, total, acc
# fmt: on
