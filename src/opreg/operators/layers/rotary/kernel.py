"""Rotate the heads of q and k, forward or back, with or without a norm of each head.

A *row* is one head of one token. A tile holds it in three pieces: `a` and `b`, the first and second
of each pair that is rotated, and the `rest`, which is not.
"""

from __future__ import annotations

from opreg.blocks.division import widen
from opreg.blocks.normalizing import inverse_rms
from opreg.blocks.ordered import tile_sum
from opreg.blocks.rows.tiles import lanes, store
from opreg.core.kernel_names import shown_as
from opreg.core.language import jit, tl
from opreg.operators.layers.rows import padded


# fmt: off
@jit
def _read(
    origin: tl.tensor, r: tl.tensor, rows: tl.tensor, half: tl.tensor, dim: tl.tensor,
    step: tl.tensor, HALF: tl.constexpr, REST: tl.constexpr, PAIRS: tl.constexpr,
    RUN: tl.constexpr, EVICT: tl.constexpr, WIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The pieces of the rows at `origin`, padded with zeros. `PAIRS` lie side by side there."""
    _, c = lanes(1, HALF, 1, WIDE)
    if PAIRS & (RUN > 1):
        _, twice = lanes(1, 2 * HALF, 1, WIDE)
        both = padded(origin, r, twice, 0, rows, 2 * half, step, 0, RUN, EVICT)
        a, b = tl.split(tl.reshape(both, (r.shape[0], HALF, 2)))
    elif PAIRS:  # with no vectors to gain, and not every fork can split
        a = padded(origin, r, c, 0, rows, half, 2 * step, 0, 0, EVICT)
        b = padded(origin + step, r, c, 0, rows, half, 2 * step, 0, 0, EVICT)
    else:
        a = padded(origin, r, c, 0, rows, half, step, 0, RUN, EVICT)
        b = padded(origin, r, c, half, rows, 2 * half, step, 0, RUN, EVICT)
    if REST > 0:
        _, more = lanes(1, REST, 1, WIDE)
        rest = padded(origin, r, more, 2 * half, rows, dim, step, 0, RUN, EVICT)
    else:
        rest = tl.zeros(r.shape, tl.float32)
    return a, b, rest


@jit
def _write(
    origin: tl.tensor, a: tl.tensor, b: tl.tensor, rest: tl.tensor, r: tl.tensor, rows: tl.tensor,
    half: tl.tensor, dim: tl.tensor, HALF: tl.constexpr, REST: tl.constexpr, PAIRS: tl.constexpr,
    RUN: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    _, c = lanes(1, HALF, 1, WIDE)
    if PAIRS:
        _, twice = lanes(1, 2 * HALF, 1, WIDE)
        both = tl.reshape(tl.join(a, b), (r.shape[0], 2 * HALF))
        store(origin, both, r, twice, 0, rows, 2 * half, 1, 0, RUN, 0)
    else:
        store(origin, a, r, c, 0, rows, half, 1, 0, RUN, 0)
        store(origin, b, r, c, half, rows, 2 * half, 1, 0, RUN, 0)
    if REST > 0:
        _, more = lanes(1, REST, 1, WIDE)
        store(origin, rest, r, more, 2 * half, rows, dim, 1, 0, RUN, 0)


@jit
def _row_sum(
    pairs: tl.tensor, rest: tl.tensor, REST: tl.constexpr, FIXED: tl.constexpr
) -> tl.tensor:
    total = tile_sum(pairs, 1, FIXED)
    if REST > 0:
        total += tile_sum(rest, 1, FIXED)
    return total


@jit
def _locate(
    tile: tl.tensor, r: tl.tensor, batches: tl.tensor, heads: tl.tensor, seq: tl.tensor,
    PACKED: tl.constexpr, WIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each row's batch, head and position, and how many rows there are.

    A `PACKED` tile takes rows in the result's order. Any other takes positions of one head, which
    lie evenly apart in every tensor.
    """
    ROWS: tl.constexpr = r.shape[0]
    heads, seq = heads.to(tl.int32), seq.to(tl.int32)
    if PACKED:
        row = tile * ROWS + r
        token = row // heads
        batch = token // seq
        head, position = row - token * heads, token - batch * seq
        rows = batches.to(tl.int32) * seq * heads - tile * ROWS
    else:
        bands = tl.cdiv(seq, ROWS)
        band, head = tile // heads % bands, tile % heads
        batch, position = tile // heads // bands, band * ROWS + r
        rows = seq - band * ROWS
    return widen(batch, WIDE), widen(head, WIDE), widen(position, WIDE), rows


@jit
def _turn(
    source: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor, share: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, first: tl.tensor, tiles: tl.tensor, tasks: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, seq: tl.tensor, half: tl.tensor, dim: tl.tensor,
    eps: tl.tensor, cos_batch: tl.tensor, cos_seq: tl.tensor, cos_step: tl.tensor,
    in_batch: tl.tensor, in_head: tl.tensor, in_seq: tl.tensor, in_step: tl.tensor,
    x_batch: tl.tensor, x_head: tl.tensor, x_seq: tl.tensor, x_step: tl.tensor,
    IN_RUN: tl.constexpr, X_RUN: tl.constexpr, WEIGHT_RUN: tl.constexpr, OUT_RUN: tl.constexpr,
    COS_RUN: tl.constexpr, BACKWARD: tl.constexpr, INTERLEAVED: tl.constexpr, SUMS: tl.constexpr,
    ROWS: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr, PACKED: tl.constexpr,
    WIDE: tl.constexpr, EVICT: tl.constexpr, STAGES: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    """Every `tasks`-th tile of q or of k. Going back, `source` is a gradient, `x` the input."""
    r, c = lanes(ROWS, HALF, 1, False)
    one, _ = lanes(1, HALF, 1, False)
    if WEIGHT_RUN is not None:
        weight_a, weight_b, weight_rest = _read(
            weight, one, 1, half, dim, 1, HALF, REST, INTERLEAVED, WEIGHT_RUN, "", WIDE
        )
    share_a = tl.zeros((ROWS, HALF), tl.float32)
    share_b, share_rest = share_a, tl.zeros((ROWS, REST + (REST == 0)), tl.float32)

    for done in tl.range(first, tiles, tasks, num_stages=STAGES):
        # Backwards, as whatever wrote the input has left its end in the cache.
        tile = tl.cast(tiles - 1 - done, tl.int32)
        batch, head, position, rows = _locate(tile, r, batches, heads, seq, PACKED, WIDE)
        origin = source + (batch * in_batch + head * in_head + position * in_seq)
        a, b, rest = _read(
            origin, r, rows, half, dim, in_step, HALF, REST, INTERLEAVED > BACKWARD, IN_RUN, EVICT,
            WIDE,
        )
        angle = batch * cos_batch + position * cos_seq
        cos_a = padded(cos + angle, r, c, 0, rows, half, cos_step, 0, COS_RUN, "")
        sin_a = padded(sin + angle, r, c, 0, rows, half, cos_step, 0, COS_RUN, "")
        cos_b, sin_b = cos_a, sin_a
        if not INTERLEAVED:
            cos_b = padded(cos + angle, r, c, half, rows, 2 * half, cos_step, 0, COS_RUN, "")
            sin_b = padded(sin + angle, r, c, half, rows, 2 * half, cos_step, 0, COS_RUN, "")

        if BACKWARD:
            a, b = a * cos_a + b * sin_b, b * cos_b - a * sin_a
            if WEIGHT_RUN is not None:
                origin = x + (batch * x_batch + head * x_head + position * x_seq)
                x_a, x_b, x_rest = _read(
                    origin, r, rows, half, dim, x_step, HALF, REST, INTERLEAVED, X_RUN, EVICT, WIDE
                )
                squares = _row_sum(x_a * x_a + x_b * x_b, x_rest * x_rest, REST, False)
                scale = tl.where(r < rows, inverse_rms(squares, dim, eps), 0.0)
                x_a, x_b, x_rest = x_a * scale, x_b * scale, x_rest * scale
                share_a, share_b = share_a + a * x_a, share_b + b * x_b
                share_rest += rest * x_rest
                a, b, rest = a * weight_a, b * weight_b, rest * weight_rest
                pull = _row_sum(a * x_a + b * x_b, rest * x_rest, REST, False) / dim.to(tl.float32)
                a, b = (a - x_a * pull) * scale, (b - x_b * pull) * scale
                rest = (rest - x_rest * pull) * scale
        else:
            if WEIGHT_RUN is not None:
                scale = inverse_rms(_row_sum(a * a + b * b, rest * rest, REST, FIXED), dim, eps)
                a, b, rest = a * scale * weight_a, b * scale * weight_b, rest * scale * weight_rest
            a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
        place = out + ((batch * seq + position) * heads + head) * dim
        _write(
            place, a, b, rest, r, rows, half, dim, HALF, REST, INTERLEAVED & BACKWARD, OUT_RUN, WIDE
        )

    if SUMS:
        _write(
            share, tl.sum(share_a, 0, keep_dims=True), tl.sum(share_b, 0, keep_dims=True),
            tl.sum(share_rest, 0, keep_dims=True), one, 1, half, dim, HALF, REST, INTERLEAVED, 1,
            WIDE,
        )


@shown_as(lambda constants: "rotary_backward" if constants["BACKWARD"] else "rotary")
@jit
def rotary_kernel(
    q: tl.tensor, k: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, xq: tl.tensor, xk: tl.tensor,
    q_out: tl.tensor, k_out: tl.tensor, shares: tl.tensor,
    q_tasks: tl.tensor, k_tasks: tl.tensor, q_tiles: tl.tensor, k_tiles: tl.tensor,
    batches: tl.tensor, q_heads: tl.tensor, k_heads: tl.tensor, seq: tl.tensor,
    half: tl.tensor, dim: tl.tensor, eps: tl.tensor,
    cos_batch: tl.tensor, cos_seq: tl.tensor, cos_step: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, q_seq: tl.tensor, q_step: tl.tensor,
    k_batch: tl.tensor, k_head: tl.tensor, k_seq: tl.tensor, k_step: tl.tensor,
    xq_batch: tl.tensor, xq_head: tl.tensor, xq_seq: tl.tensor, xq_step: tl.tensor,
    xk_batch: tl.tensor, xk_head: tl.tensor, xk_seq: tl.tensor, xk_step: tl.tensor,
    Q_RUN: tl.constexpr, K_RUN: tl.constexpr, X_RUN: tl.constexpr, COS_RUN: tl.constexpr,
    WEIGHT_RUN: tl.constexpr,  # `None` for no norm
    OUT_RUN: tl.constexpr, BACKWARD: tl.constexpr, INTERLEAVED: tl.constexpr,
    SUMS: tl.constexpr,  # whether each task leaves its share of the weights' gradients
    ROWS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr,
    PACKED: tl.constexpr, WIDE: tl.constexpr, UNIT: tl.constexpr,
    EVICT: tl.constexpr, STAGES: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    """The first tasks are q's, and the others k's. A task's share has a row for either weight."""
    half, dim = half // UNIT * UNIT, dim // UNIT * UNIT
    task = widen(tl.program_id(0), WIDE)
    share = shares + task * 2 * dim
    if SUMS:
        feature = tl.arange(0, WIDTH)
        tl.store(share + tl.where(task < q_tasks, dim, 0) + feature, 0.0, feature < dim)
    if task < q_tasks:
        _turn(
            q, xq, q_weight, q_out, share, cos, sin, task, q_tiles, q_tasks,
            batches, q_heads, seq, half, dim, eps, cos_batch, cos_seq, cos_step,
            q_batch, q_head, q_seq, q_step, xq_batch, xq_head, xq_seq, xq_step,
            Q_RUN, X_RUN, WEIGHT_RUN, OUT_RUN, COS_RUN, BACKWARD, INTERLEAVED, SUMS,
            ROWS, HALF, REST, PACKED, WIDE, EVICT, STAGES, FIXED,
        )
    else:
        _turn(
            k, xk, k_weight, k_out, share + dim, cos, sin, task - q_tasks, k_tiles, k_tasks,
            batches, k_heads, seq, half, dim, eps, cos_batch, cos_seq, cos_step,
            k_batch, k_head, k_seq, k_step, xk_batch, xk_head, xk_seq, xk_step,
            K_RUN, X_RUN, WEIGHT_RUN, OUT_RUN, COS_RUN, BACKWARD, INTERLEAVED, SUMS,
            ROWS, HALF, REST, PACKED, WIDE, EVICT, STAGES, FIXED,
        )
# fmt: on
