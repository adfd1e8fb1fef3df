"""The kernel behind softmax, its backward, the norms and cumsum: summarise a row, and rewrite it.

`PHASE` says how a launch gets a row's summary:

- `whole`: one tile holds the row.
- `shared`: each program holds one tile, and they exchange summaries. The row is read once.
- `alone`: a program summarises the row by itself, and then reads its part again to rewrite it.
- `summarise`, then `finish`: two launches walk the row in parts. The row is read twice.
"""

from __future__ import annotations

from opreg.blocks.division import widen
from opreg.blocks.prefetch import prefetch
from opreg.blocks.rows.exchange import look, publish, unpack
from opreg.blocks.rows.formulas import (
    INF,
    condense,
    condense_tile,
    exp_below,
    join,
    rewrite,
    scale_of,
)
from opreg.blocks.rows.tiles import (
    CACHED,
    as_term,
    ends_of,
    lanes,
    load,
    load_row,
    locate,
    my_tasks,
    skew_of,
    store,
    store_ends,
    within,
)
from opreg.core.kernel_names import shown_as
from opreg.core.language import jit, tl

ALWAYS = tl.constexpr(True)


# fmt: off
@jit
def _read(
    x: tl.tensor, y: tl.tensor, r: tl.tensor, c: tl.tensor, start: tl.tensor, rows: tl.tensor,
    length: tl.tensor, x_step: tl.tensor, x_pitch: tl.tensor, y_step: tl.tensor, y_pitch: tl.tensor,
    SUMMARY: tl.constexpr, TERM: tl.constexpr, ACC: tl.constexpr,
    X_RUN: tl.constexpr, Y_RUN: tl.constexpr, SKEW: tl.constexpr, EVICT: tl.constexpr,
    PADS: tl.constexpr = ALWAYS,
) -> tuple[tl.tensor, ...]:
    """A tile of each input, padded with a value that adds nothing to the summary, if one does."""
    valid = within(c, start, length, SKEW)
    xs = as_term(load(x, r, c, start, rows, length, x_step, x_pitch, X_RUN, EVICT), TERM, ACC)
    if PADS & (SUMMARY != "moments"):
        xs = tl.where(valid, xs, -INF if SUMMARY == "exponentials" else 0)
    ys = xs
    if Y_RUN is not None:
        ys = load(y, r, c, start, rows, length, y_step, y_pitch, Y_RUN, EVICT).to(ACC)
    return xs, ys, valid


@jit
def _summarise(
    x: tl.tensor, y: tl.tensor, r: tl.tensor, c: tl.tensor, skew: tl.tensor, rows: tl.tensor,
    length: tl.tensor, x_step: tl.tensor, x_pitch: tl.tensor, y_step: tl.tensor, y_pitch: tl.tensor,
    begin: tl.tensor, span: tl.tensor, KIND: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr,
    SUMMARY: tl.constexpr, TERM: tl.constexpr, ACC: tl.constexpr,
    X_RUN: tl.constexpr, Y_RUN: tl.constexpr, SKEW: tl.constexpr, STAGES: tl.constexpr,
    FIXED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The summary of `span` columns from `begin`."""
    a = tl.zeros(r.shape, ACC)
    b = a
    if SUMMARY == "exponentials":
        a -= INF
    for done in tl.range(0, tl.minimum(span, length + SKEW - begin), COLS, num_stages=STAGES):
        xs, ys, valid = _read(
            x, y, r, c, begin + done - skew, rows, length, x_step, x_pitch, y_step, y_pitch,
            SUMMARY, TERM, ACC, X_RUN, Y_RUN, SKEW, CACHED,
        )
        held = tl.minimum(length - begin - done, COLS).to(ACC)
        tile_a, tile_b = condense_tile(xs, ys, valid, held, KIND, SUMMARY, AXIS, FIXED)
        a, b = join(a, b, tl.cast(done, ACC), tile_a, tile_b, held, SUMMARY)
    return a, b


@shown_as(lambda constants: "{KIND}_rowwise_{PHASE}".format(**constants).removesuffix("_whole"))
@jit
def rowwise_kernel(
    x: tl.tensor, y: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    out: tl.tensor, means: tl.tensor, scales: tl.tensor, summaries: tl.tensor,
    tasks: tl.tensor, parts: tl.tensor, steps: tl.tensor, first_band: tl.tensor,
    eps: tl.tensor, patience: tl.tensor, lead: tl.tensor, share: tl.tensor, numel: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    y_step: tl.tensor, y_pitch: tl.tensor, y_inner: tl.tensor, y_outer: tl.tensor,
    out_step: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    KIND: tl.constexpr, SUMMARY: tl.constexpr, NORM: tl.constexpr,
    ENDS_APART: tl.constexpr,  # a skewed row's ends get a small tile, which spares the large masks
    PHASE: tl.constexpr, HOLDS: tl.constexpr,  # whether the tile stays in registers throughout
    FETCHES: tl.constexpr, SLOTS: tl.constexpr, TERM: tl.constexpr, ACC: tl.constexpr,
    X_RUN: tl.constexpr, Y_RUN: tl.constexpr, OUT_RUN: tl.constexpr,
    WEIGHT_RUN: tl.constexpr, BIAS_RUN: tl.constexpr,  # these and Y_RUN: `None` for no tensor
    ROWS: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr, SKEW: tl.constexpr,
    BATCHED: tl.constexpr, WIDE: tl.constexpr, UNIT: tl.constexpr, LOOPS: tl.constexpr,
    EVICT: tl.constexpr, STAGES: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    # A tile's exponentials, taken below its own peak, need only a factor once the row's is known.
    RESCALES: tl.constexpr = (KIND == "softmax") & (PHASE == "shared")
    # Only a row's first and last tiles need padding. Beside `store_ends`, the branch would spill.
    PADS_EDGES: tl.constexpr = (
        (SUMMARY != "moments") & (KIND != "cumsum") & (PHASE == "shared") & (ROWS == 1)
    )
    r, c = lanes(ROWS, COLS, AXIS, WIDE)
    slot = tl.expand_dims(widen(tl.arange(0, SLOTS), WIDE), 1 - AXIS)
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        band, part, span = widen(task, WIDE), 0, COLS
        if PHASE != "whole":
            band, part = band // parts, band % parts
        if not HOLDS:
            span = widen(steps, WIDE) * COLS
        row, inner, outer = locate(first_band + band, bands, batches, ROWS, BATCHED)
        rows, begin, total = count - row, part * span, length.to(ACC)
        x_origin = x + (row * x_pitch + inner * x_inner + outer * x_outer)
        y_origin = y + (row * y_pitch + inner * y_inner + outer * y_outer)
        offset = row * out_pitch + inner * out_inner + outer * out_outer
        skew = skew_of(x_origin, r, x_pitch, SKEW)
        board = summaries + band * parts * ROWS + r
        needed, counts = parts, tl.minimum(length - slot * span, span).to(ACC)
        if KIND == "cumsum":
            needed = part

        if FETCHES:
            prefetch(x, task + lead, share, numel)
            if Y_RUN is not None:
                prefetch(y, task + lead, share, numel)
        if HOLDS:
            if ENDS_APART:
                ends, is_end = ends_of(skew, length, SKEW)
                is_end &= begin == 0
                x_ends = as_term(tl.load(x_origin + ends, is_end), TERM, ACC)
                y_ends = x_ends
                if Y_RUN is not None:
                    y_ends = tl.load(y_origin + ends, is_end).to(ACC)
            if (begin < SKEW) | (begin + COLS > length) if PADS_EDGES else ALWAYS:
                xs, ys, _ = _read(
                    x_origin, y_origin, r, c, begin - skew, rows, length, x_step, x_pitch, y_step,
                    y_pitch, SUMMARY, TERM, ACC, X_RUN, Y_RUN, SKEW, EVICT,
                )
            else:
                xs, ys, _ = _read(
                    x_origin, y_origin, r, c, begin - skew, rows, length, x_step, x_pitch, y_step,
                    y_pitch, SUMMARY, TERM, ACC, X_RUN, Y_RUN, SKEW, EVICT, False,
                )
            valid = within(c, begin - skew, length, SKEW)
            held = tl.minimum(length - begin, COLS).to(ACC)
            a, b = condense_tile(xs, ys, valid, held, KIND, SUMMARY, AXIS, FIXED)
            if RESCALES:
                peak, xs = a, exp_below(xs, a)
            if PHASE == "shared":
                publish(board + part * ROWS, a, b)
            elif KIND == "cumsum":
                a = tl.zeros(r.shape, ACC)
        elif PHASE == "finish":
            all_a = tl.load(board + slot * ROWS, slot < needed)
            all_b = tl.load(board + (tasks + slot) * ROWS, slot < needed)
            a, b = condense(all_a, all_b, counts, slot < needed, total, SUMMARY, AXIS)
        else:
            first, extent = begin, span
            if PHASE == "alone":
                first, extent = 0, needed * span
            a, b = _summarise(
                x_origin, y_origin, r, c, skew, rows, length, x_step, x_pitch, y_step, y_pitch,
                first, extent, KIND, COLS, AXIS, SUMMARY, TERM, ACC, X_RUN, Y_RUN, SKEW, STAGES,
                FIXED,
            )

        if PHASE == "shared":
            seen, missing = look(board + slot * ROWS, slot, needed, parts, patience)
            if missing < parts:
                while missing < parts:
                    its_a, its_b = _summarise(
                        x_origin, y_origin, r, c, skew, rows, length, x_step, x_pitch, y_step,
                        y_pitch, missing * span, span, KIND, COLS, AXIS, SUMMARY, TERM, ACC, X_RUN,
                        Y_RUN, SKEW, 1, FIXED,
                    )
                    publish(board + missing * ROWS, its_a, its_b)
                    seen, missing = look(board + slot * ROWS, slot, needed, parts, patience * 0)
                # Read again, so that no registers are set aside for so rare a case.
                xs, ys, valid = _read(
                    x_origin, y_origin, r, c, begin - skew, rows, length, x_step, x_pitch, y_step,
                    y_pitch, SUMMARY, TERM, ACC, X_RUN, Y_RUN, SKEW, EVICT,
                )
                if RESCALES:
                    xs = exp_below(xs, peak)
            all_a, all_b = unpack(seen)
            a, b = condense(all_a, all_b, counts, slot < needed, total, SUMMARY, AXIS)

        if PHASE == "summarise":
            tl.store(board + part * ROWS, a)
            tl.store(board + (tasks + part) * ROWS, b)
        else:
            if NORM:
                b = scale_of(a, b, length, eps, KIND)
            end = COLS
            if not HOLDS:
                end = tl.minimum(span, length + SKEW - begin)
            for walked in tl.range(0, end, COLS, num_stages=STAGES):
                # Backwards if it can be, as the first reading has left the end in the cache.
                done = walked if KIND == "cumsum" else (end - 1) // COLS * COLS - walked
                start = begin + done - skew
                if not HOLDS:
                    xs, ys, valid = _read(
                        x_origin, y_origin, r, c, start, rows, length, x_step, x_pitch, y_step,
                        y_pitch, SUMMARY, TERM, ACC, X_RUN, Y_RUN, SKEW, EVICT,
                    )
                if RESCALES:
                    result = xs * rewrite(peak, peak, a, b, KIND, AXIS)
                else:
                    result = rewrite(xs, ys, a, b, KIND, AXIS)
                if WEIGHT_RUN is not None:
                    result *= load_row(weight, start, length, COLS, AXIS, WEIGHT_RUN).to(ACC)
                if BIAS_RUN is not None:
                    result += load_row(bias, start, length, COLS, AXIS, BIAS_RUN).to(ACC)
                origin = out + offset
                store(origin, result, r, c, start, rows, length, out_step, out_pitch, OUT_RUN, SKEW)
                if ENDS_APART:
                    tl.store(origin + ends, rewrite(x_ends, y_ends, a, b, KIND, AXIS), is_end)
                elif SKEW > 0:
                    if (begin + done == 0) | (begin + done + COLS > length):
                        store_ends(origin, result, r, c, start, rows, length, out_pitch, SKEW)
                if KIND == "cumsum":
                    a += tl.sum(xs, AXIS, keep_dims=True)
            if NORM:
                # A norm's result is dense, so its offsets also number the rows.
                number, pitch = offset // length, out_pitch // length
                saved = tl.where(begin == 0, rows, 0)
                store(scales + number, b, r, 0, 0, saved, 1, 0, pitch, 0, 0)
                if KIND == "layer_norm":
                    store(means + number, a, r, 0, 0, saved, 1, 0, pitch, 0, 0)
# fmt: on
