"""Read a mask once for all the heads that share it, and reduce each row to a few words.

A row of a causal, padding, packing or window mask is one interval of zeros. Kernels then need only
its ends, and never load the mask.
"""

from __future__ import annotations

from opreg.core.language import tl
from opreg.operators.attention.extents import (
    FIRST,
    IS_GENERAL,
    NOWHERE,
    SEEN_CHUNKS,
    STOP,
    SURVEY_PLANES,
    TOP,
    band,
    real_keys,
    turns,
)
from opreg.operators.attention.tiles import at, is_within, kernel, load_bias

# An entry of at most `EXCLUDED` excludes its key, unless its whole row is under `FAINT`: PyTorch
# attends to a finite one. It turns False into -65504 for cuDNN.
EXCLUDED, FAINT = tl.constexpr(-60000.0), tl.constexpr(-1000.0)
ABSORBING = tl.constexpr(2.0**20)  # from here on, adding an entry to a score rounds the score away


# fmt: off
@kernel("mask", "mask_key")
def attention_survey_kernel(
    mask: tl.tensor, survey: tl.tensor, key_starts: tl.tensor, key_lengths: tl.tensor,
    mask_batch: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor, mask_key: tl.tensor,
    tasks: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, chunk: tl.tensor,
    before: tl.tensor, after: tl.tensor, from_end: tl.tensor, least: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr, GRAIN: tl.constexpr,
    HOLES: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    """Tiles have three dims, so that a row falls to one warp."""
    for turn in range(turns(tasks, LOOPS)):
        task, blocks = tl.program_id(0) + turn * tl.num_programs(0), tl.cdiv(queries, ROWS)
        slab = task // blocks
        batch, token = slab // heads, task % blocks * ROWS + tl.arange(0, ROWS)
        is_real = token < queries
        origin, end = real_keys(batch, 0, None, key_starts, key_lengths, 0, keys)
        low, high = band(token + from_end * (end - queries), origin, end, before, after)
        row = at(0, batch, slab % heads, token, mask_batch, mask_head, mask_token, 1)
        row, is_read = row[:, None, None], is_real[:, None, None]
        early = (row % GRAIN).to(tl.int32)  # a row is read from the start of its first vector

        first, stop = tl.full([ROWS], NOWHERE, tl.int32), tl.zeros([ROWS], tl.int32)
        top = tl.full([ROWS], -float("inf"), tl.float32)
        bottom, zeros = -top, tl.zeros([ROWS], tl.int32)
        within = tl.arange(0, DEPTH)[None, :, None] * LANES + tl.arange(0, LANES)[None, None, :]
        for start in range(tl.min(low, 0) // GRAIN, tl.cdiv(tl.max(high, 0), GRAIN) + 1,
                           DEPTH * LANES // GRAIN):
            place = start * GRAIN + within
            bias = load_bias(mask, row, is_read, place, mask_key, keys + early, GRAIN)
            key = place - early
            in_band = is_within(key, low[:, None, None], high[:, None, None], LOOPS)
            bottom = tl.minimum(bottom, tl.min(tl.min(tl.where(in_band, bias, float("inf")), 1), 1))
            bias = tl.where(bias == bias, bias, float("inf"))  # `max` would pass over a NaN
            bias = tl.where(in_band, bias, -float("inf"))
            is_live = bias > EXCLUDED
            first = tl.minimum(first, tl.min(tl.min(tl.where(is_live, key, NOWHERE), 1), 1))
            stop = tl.maximum(stop, tl.max(tl.max(tl.where(is_live, key, -1), 1), 1) + 1)
            zeros += tl.sum(tl.sum((bias == 0).to(tl.int32), 1), 1)
            top = tl.maximum(top, tl.max(tl.max(bias, 1), 1))

        is_empty, is_faint = top <= least, top < FAINT
        is_even = is_faint & (bottom == top) & (top > -ABSORBING)
        is_general = tl.where(is_empty | (zeros == stop - first) | is_even, 0, 1)
        first, stop = tl.where(is_faint, low, first), tl.where(is_faint, high, stop)
        stop, top = tl.where(is_empty, 0, stop), tl.where(is_empty, 0.0, top)
        words = survey + (slab * SURVEY_PLANES * queries + token)
        tl.store(words + FIRST * queries, first, is_real)
        tl.store(words + STOP * queries, stop, is_real)
        tl.store(words + TOP * queries, top.to(tl.int32, bitcast=True), is_real)
        tl.store(words + IS_GENERAL * queries, is_general, is_real)

        if HOLES:
            n = tl.arange(0, 32)[None, :]
            sees = ((n * chunk < stop[:, None]) & ((n + 1) * chunk > first[:, None])).to(tl.int32)
            may_have_holes = is_real & (is_general > 0) & ~is_faint & (zeros > 0)
            found = (~may_have_holes[:, None]).to(tl.int32) + tl.zeros_like(sees)
            for start in range(0, tl.max(may_have_holes.to(tl.int32), 0) * chunk, 16):
                spot = n[:, :, None] * chunk + start + tl.arange(0, 16)[None, None, :]
                excludes = load_bias(mask, row, is_read, spot, mask_key, keys, 1) <= EXCLUDED
                found |= tl.max((~excludes & (spot < keys)).to(tl.int32), 2)
            tl.store(words + SEEN_CHUNKS * queries, tl.sum((sees & found) << n, 1), is_real)
# fmt: on
