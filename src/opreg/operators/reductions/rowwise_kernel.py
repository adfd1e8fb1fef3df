"""The kernel behind softmax, its backward, the norms and cumsum: summarise a row, and rewrite it.

`PHASE` says how a launch gets a row's summary:

- `whole`: one tile holds the row.
- `shared`: each program holds one tile, and they `exchange` summaries. The row is read once.
- `summarise`, then `finish`: two launches walk the row in parts. The row is read twice.
"""

from __future__ import annotations

import triton
import triton.language as tl

from opreg.core.division import widen
from opreg.operators.reductions.exchange import exchange
from opreg.operators.reductions.formulas import INF, condense, join, rewrite, scale_of, term_of
from opreg.operators.reductions.tiles import (
    as_term,
    lanes,
    load,
    locate,
    my_tasks,
    skew_of,
    store,
    within,
)


# fmt: off
@triton.jit
def rowwise_kernel(
    x: tl.tensor, y: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    out: tl.tensor, means: tl.tensor, scales: tl.tensor, summaries: tl.tensor,
    tasks: tl.tensor, parts: tl.tensor, steps: tl.tensor, eps: tl.tensor, patience: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    y_step: tl.tensor, y_pitch: tl.tensor, y_inner: tl.tensor, y_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    KIND: tl.constexpr, SUMMARY: tl.constexpr, PHASE: tl.constexpr, SLOTS: tl.constexpr,
    TERM: tl.constexpr, ACC: tl.constexpr, NORM: tl.constexpr,
    X_RUN: tl.constexpr, Y_RUN: tl.constexpr, OUT_RUN: tl.constexpr,
    WEIGHT_RUN: tl.constexpr, BIAS_RUN: tl.constexpr,  # these and Y_RUN: `None` for no tensor
    ROWS: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr, SKEW: tl.constexpr,
    BATCHED: tl.constexpr, WIDE: tl.constexpr, UNIT: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    r, c = lanes(ROWS, COLS, AXIS, WIDE)
    one, _ = lanes(1, COLS, AXIS, WIDE)  # the only row of a parameter
    slot = tl.expand_dims(tl.arange(0, SLOTS), 1 - AXIS)
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        band, part, end = widen(task, WIDE), widen(0, WIDE), 1
        if PHASE != "whole":
            band, part = band // parts, band % parts
            end = tl.minimum((part + 1) * steps, (length + max(SKEW - 1, 0) - 1) // COLS + 1)
        row, inner, outer = locate(band, bands, batches, ROWS, BATCHED)
        rows = count - row
        x_origin = x + (row * x_pitch + inner * x_inner + outer * x_outer)
        y_origin = y + (row * y_pitch + inner * y_inner + outer * y_outer)
        offset = row * out_pitch + inner * out_inner + outer * out_outer
        skew = skew_of(x_origin, r, x_pitch, SKEW)
        board = summaries + band * parts * ROWS

        a = tl.zeros(r.shape, ACC)
        b = a
        if SUMMARY == "exponentials":
            a -= INF
        needed, total = parts, length.to(ACC)
        if KIND == "cumsum":
            needed = part
        if PHASE != "whole":
            counts = tl.minimum(length - widen(slot, WIDE) * steps * COLS, steps * COLS).to(ACC)
        if PHASE == "finish":
            all_a = tl.load(board + slot * ROWS + r, slot < needed)
            all_b = tl.load(board + tasks * ROWS + slot * ROWS + r, slot < needed)
            a, b = condense(all_a, all_b, counts, slot < needed, total, SUMMARY, AXIS)
        elif PHASE == "shared":
            end, waits = parts, patience

        at = part * steps
        while at < end:
            start = at * COLS - skew
            valid = within(c, start, length, SKEW)
            xs = load(x_origin, r, c, start, rows, length, x_step, x_pitch, X_RUN)
            xs = as_term(xs, TERM, ACC)
            ys = xs
            if Y_RUN is not None:
                ys = load(y_origin, r, c, start, rows, length, y_step, y_pitch, Y_RUN).to(ACC)
            held = tl.minimum(length - at * COLS, COLS).to(ACC)
            tile_a, tile_b = condense(term_of(xs, ys, KIND), None, 1.0, valid, held, SUMMARY, AXIS)

            following, ready = at + 1, True
            row_a, row_b = a, b
            if PHASE == "whole":
                if KIND != "cumsum":
                    row_a, row_b = tile_a, tile_b
            elif PHASE == "shared":
                all_a, all_b, missing, waits = exchange(
                    board, tile_a, tile_b, r, slot, at, needed, waits, ROWS
                )
                row_a, row_b = condense(all_a, all_b, counts, slot < needed, total, SUMMARY, AXIS)
                ready = (missing == needed) & (at == part)
                following = tl.where(missing < needed, missing, tl.where(ready, end, part))
            elif PHASE == "summarise":
                before = ((at - part * steps) * COLS).to(ACC)
                a, b = join(a, b, before, tile_a, tile_b, held, SUMMARY)
            elif KIND == "cumsum":
                a += tile_a

            if PHASE != "summarise":
                if ready:
                    if NORM:
                        row_b = scale_of(row_a, row_b, length, eps, KIND)
                    result = rewrite(xs, ys, valid, row_a, row_b, KIND, AXIS)
                    if WEIGHT_RUN is not None:
                        result *= load(weight, one, c, start, 1, length, 1, 0, WEIGHT_RUN).to(ACC)
                    if BIAS_RUN is not None:
                        result += load(bias, one, c, start, 1, length, 1, 0, BIAS_RUN).to(ACC)
                    store(
                        out + offset, result, r, c, start, rows, length, out_step, out_pitch,
                        OUT_RUN, SKEW,
                    )
                    if NORM:
                        # A norm's result is dense, so its offsets also number the rows.
                        number, pitch = offset // length, out_pitch // length
                        saved = tl.where(at == 0, rows, 0)
                        store(scales + number, row_b, r, 0, 0, saved, 1, 0, pitch, 0, 0)
                        if KIND == "layer_norm":
                            store(means + number, row_a, r, 0, 0, saved, 1, 0, pitch, 0, 0)
            at = following

        if PHASE == "summarise":
            tl.store(board + part * ROWS + r, a)
            tl.store(board + tasks * ROWS + part * ROWS + r, b)
# fmt: on
