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
    STOP,
    SURVEY_PLANES,
    TOP,
    band,
    real_keys,
    turns,
)
from opreg.operators.attention.tiles import EXCLUDED, at, kernel, load_bias

# A row whose entries are all under this is taken whole. PyTorch attends to a finite one.
FAINT = tl.constexpr(-1000.0)
ABSORBING = tl.constexpr(2.0**20)  # from here on, adding an entry to a score rounds the score away


# fmt: off
@kernel("mask_key")
def attention_survey_kernel(
    mask: tl.tensor, survey: tl.tensor, key_starts: tl.tensor, key_lengths: tl.tensor,
    mask_batch: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor, mask_key: tl.tensor,
    tasks: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    before: tl.tensor, after: tl.tensor, from_end: tl.tensor, least: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    """A lane folds `DEPTH` entries at a time, and a row's lanes meet only at its end."""
    for turn in range(turns(tasks, LOOPS)):
        task, blocks = tl.program_id(0) + turn * tl.num_programs(0), tl.cdiv(queries, ROWS)
        slab = task // blocks
        batch, token = slab // heads, task % blocks * ROWS + tl.arange(0, ROWS)
        origin, end = real_keys(batch, 0, None, key_starts, key_lengths, 0, keys)
        low, high = band(token + from_end * (end - queries), origin, end, before, after)
        high = tl.where(token < queries, high, 0)
        rows = at(mask, batch, slab % heads, token, mask_batch, mask_head, mask_token, 1)

        first = tl.full([ROWS, LANES], NOWHERE, tl.int32)
        stop, zeros = tl.zeros_like(first), tl.zeros_like(first)
        top = tl.full([ROWS, LANES], -float("inf"), tl.float32)
        bottom = -top
        within = tl.arange(0, DEPTH)[None, :, None] * LANES + tl.arange(0, LANES)[None, None, :]
        for start in range(tl.min(low, 0), tl.max(high, 0), DEPTH * LANES):
            key = start + within
            in_band = (key >= low[:, None, None]) & (key < high[:, None, None])
            bias = load_bias(rows[:, None, None] + key * mask_key, in_band)
            bias = tl.where(bias == bias, bias, float("inf"))  # `max` would pass over a NaN
            is_live = bias > EXCLUDED + FAINT
            first = tl.minimum(first, tl.min(tl.where(is_live, key, NOWHERE), 1))
            stop = tl.maximum(stop, tl.max(tl.where(is_live, key + 1, 0), 1))
            zeros += tl.sum((bias == 0).to(tl.int32), 1)
            top = tl.maximum(top, tl.max(bias, 1))
            bottom = tl.minimum(bottom, tl.min(tl.where(in_band, bias, float("inf")), 1))
        first, stop, zeros = tl.min(first, 1), tl.max(stop, 1), tl.sum(zeros, 1)
        top, bottom = tl.max(top, 1), tl.min(bottom, 1)

        is_empty, is_faint = top <= least, top < FAINT
        is_interval = zeros == stop - first
        is_even = is_faint & (bottom == top) & (top > -ABSORBING)
        first, stop = tl.where(is_faint, low, first), tl.where(is_faint, high, stop)
        words, is_real = survey + (slab * SURVEY_PLANES * queries + token), token < queries
        tl.store(words + FIRST * queries, first, is_real)
        tl.store(words + STOP * queries, tl.where(is_empty, 0, stop), is_real)
        top = tl.where(is_empty, 0.0, top)
        tl.store(words + TOP * queries, top.to(tl.int32, bitcast=True), is_real)
        is_general = tl.where(is_empty | is_interval | is_even, 0, 1)
        tl.store(words + IS_GENERAL * queries, is_general, is_real)
# fmt: on
