"""The kernel behind sum, mean, amax, argmax and their twins, and its launches.

A launch folds one dim. Where rows are cut into parts, or more dims are to go, it leaves partial
results for the next launch. Nothing is atomic, so results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opreg.blocks.division import widen
from opreg.blocks.ordered import WIDEST, tile_sum
from opreg.blocks.rows.keys import beats, highest, key_of, lowest, value_of, worst
from opreg.blocks.rows.layout import (
    Rows,
    Tiling,
    accumulator,
    arrange,
    scratch,
    split,
    term_for,
    tile,
    wanted_parts,
)
from opreg.blocks.rows.tiles import (
    as_term,
    lanes,
    load,
    locate,
    my_tasks,
    skew_of,
    store,
    within,
)
from opreg.core.geometry import Dim, cdiv, next_power_of_two
from opreg.core.kernel_names import shown_as
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Config, Launch, TensorSpec, extra
from opreg.core.tasks import task_launch

SAVED_STEPS = 6  # cutting rows costs a launch, which takes about as long as this many tiles
FIXED_STEPS = 16  # tiles in each part of a row, under `invariant`
# Once the bands alone overfill a GPU, programs of fewer warps spend less on joining them.
RESIDENT_WARPS, FEW_WARPS = 64, 4


def _name(constants: dict[str, Any]) -> str:
    extreme = "min" if constants["LEAST"] else "max"
    kind = constants["KIND"]
    return {"extreme": extreme, "place": f"arg{extreme}"}.get(kind, kind) + "_fold"


# fmt: off
@shown_as(_name)
@jit
def fold_kernel(
    x: tl.tensor, x_places: tl.tensor, out: tl.tensor, out_places: tl.tensor,
    tasks: tl.tensor, parts: tl.tensor, steps: tl.tensor, terms: tl.tensor, row_places: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    out_part: tl.tensor, out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    KIND: tl.constexpr, LEAST: tl.constexpr, FIRST: tl.constexpr, LAST: tl.constexpr,
    TERM: tl.constexpr, ACC: tl.constexpr, ORDERS: tl.constexpr, KEEPS: tl.constexpr,
    X_RUN: tl.constexpr, OUT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr, SKEW: tl.constexpr,
    BATCHED: tl.constexpr, WIDE: tl.constexpr, UNIT: tl.constexpr, LOOPS: tl.constexpr,
    EVICT: tl.constexpr, STAGES: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    r, c = lanes(ROWS, COLS, AXIS, WIDE)
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        # Backwards, as whatever wrote the input has left its end in the cache.
        band, part = widen(tasks - 1 - task, WIDE), 0
        if not LAST:
            band, part = band // parts, band % parts
        row, inner, outer = locate(band, bands, batches, ROWS, BATCHED)
        rows = count - row
        source = row * x_pitch + inner * x_inner + outer * x_outer
        skew = skew_of(x + source, r, x_pitch, SKEW)
        begin = widen(part * steps, WIDE) * COLS

        places = (r + c) * 0 + (begin - skew)
        folded = tl.zeros(places.shape, ACC)
        if ORDERS:
            folded = worst(folded, LEAST)
            if not FIRST:
                places = places * 0 + highest(places)
        end = tl.minimum(begin + widen(steps, WIDE) * COLS, length + SKEW)
        for column in tl.range(begin, end, COLS, num_stages=STAGES):
            start = widen(column, WIDE) - skew
            valid = within(c, start, length, SKEW)
            values = load(x + source, r, c, start, rows, length, x_step, x_pitch, X_RUN, EVICT)
            values = as_term(values, TERM, ACC)
            if KIND == "extreme":
                values = tl.where(valid, values, folded)
                if LEAST:
                    folded = tl.minimum(folded, values, tl.PropagateNan.ALL)
                else:
                    folded = tl.maximum(folded, values, tl.PropagateNan.ALL)
            elif KIND == "place":
                better = valid & beats(values, folded, LEAST)
                found = start  # the lane's own column is added once, below
                if not FIRST:
                    given = x_places + source
                    found = load(given, r, c, start, rows, length, x_step, x_pitch, X_RUN)
                    better |= valid & ~beats(folded, values, LEAST) & (found < places)
                folded, places = tl.where(better, values, folded), tl.where(better, found, places)
            else:
                folded += tl.where(valid, values, 0)

        offset = row * out_pitch + inner * out_inner + outer * out_outer
        if KIND == "extreme":
            best = tl.max(key_of(folded, LEAST, True), AXIS, keep_dims=True)
            result = value_of(best, LEAST, ACC)
        elif KIND == "place":
            keys = key_of(tl.where(folded == 0, 0, folded), LEAST, True)  # the two zeros tie
            best = tl.max(keys, AXIS, keep_dims=True)
            result = value_of(best, LEAST, ACC)
            if FIRST:
                places += c
            places = tl.where(keys == best, places, highest(places))
            place = tl.min(places, AXIS, keep_dims=True)
            place = tl.maximum(place, 0)  # in a row of worst values, lanes before a skewed row tie
            if KEEPS:  # with its sign, if it is a zero
                keys = tl.where(places <= place, key_of(folded, LEAST, True), lowest(keys))
                result = value_of(tl.max(keys, AXIS, keep_dims=True), LEAST, ACC)
            if LAST > KEEPS:
                result = place
            else:
                place += (offset + r * out_pitch) * row_places
                origin = out_places + offset + part * out_part
                store(origin, place, r, 0, 0, rows, 1, 0, out_pitch, OUT_RUN, 0)
        else:
            result = tile_sum(folded, AXIS, FIXED)
            if KIND == "mean":
                result /= terms.to(ACC)
        store(out + offset + part * out_part, result, r, 0, 0, rows, 1, 0, out_pitch, OUT_RUN, 0)
# fmt: on


class Operand(NamedTuple):
    spec: TensorSpec
    pointer: int
    places: int | None = None  # points to the indices that go with its extremes


class Fold(NamedTuple):
    kind: str  # sum, mean, extreme, or the place of the extreme
    term: torch.dtype  # what each value is cast to
    terms: int  # in each result
    wide: bool
    least: bool = False


def rows_of(folded: Sequence[Dim], kept: Sequence[Dim]) -> Rows:
    """What the first launch sees. Dims run innermost first, with strides in input and result."""
    along, *later = folded
    return _to_partials(along, later, kept)[0] if later else arrange(along, kept)


def _to_partials(along: Dim, later: Sequence[Dim], kept: Sequence[Dim]) -> tuple[Rows, list[Dim]]:
    """Partial results are dense: kept dims innermost, then those to fold later, then the parts.

    Returns the rows to fold into them, and the kept dims as the next launch sees them.
    """
    dims: list[Dim] = []
    then: list[Dim] = []
    size = 1
    for extent, (stride, result_stride) in (*kept, *later):
        dims.append((extent, (stride, size)))
        then.append((extent, (size, result_stride)))
        size *= extent
    return arrange((along[0], (along[1][0], size)), dims), then[: len(kept)]


def _for_partials(target: Target, layout: Rows, config: Config) -> Config:
    """Partial results are few, so latency rules: small tiles, as long as a row if they can be."""
    width = 8 if layout.outer else 2048
    share = layout.length * layout.rows // (8 * target.device.limits.cores)
    block = next_power_of_two(max(256, share, layout.length * (width if layout.outer else 1)))
    block = min(block, 2048)
    small = {"BLOCK": block, "WIDTH": min(width, block), "num_warps": block // 256}
    return {**config, **small, "stages": 1, "evict_first": False}


def fold_launches(
    target: Target,
    config: Config,
    fold: Fold,
    source: Operand,
    result: Operand,
    folded: Sequence[Dim],
    kept: Sequence[Dim],
    extras: list[TensorSpec | None],
    first: bool = True,
    longest: int = 0,
) -> tuple[Launch, ...]:
    """Fold `source` into `result`. The scratch memory that this needs is added to `extras`.

    Tiles of partial results are cut for rows of the `longest` that there may be, so that a new
    number of them is no new kernel.
    """
    acc = accumulator(fold.term)
    place_type = torch.int64 if fold.wide else torch.int32
    loaded = [source.spec] if source.places is None else [source.spec] * 2
    # Under `invariant` no native kernel runs while a new one compiles, and a loss is summed over a
    # new length in each step. So a lone row takes the widest tile, as zeros add nothing.
    is_lone = target.invariant and len(folded) == 1 and result.spec.numel == 1
    if target.invariant:
        longest = WIDEST if is_lone else 0

    def cut(layout: Rows) -> tuple[Tiling, int, int]:
        working = acc.itemsize * (14 if fold.kind == "place" else 6)
        nominal = layout._replace(length=max(layout.length, longest))
        if target.invariant:
            tiling = tile(target, nominal, config, loaded, working, fixed=True).over(layout)
            return tiling, cdiv(tiling.tiles, FIXED_STEPS), FIXED_STEPS
        own = config if first else _for_partials(target, nominal, config)
        tiling = tile(target, nominal, own, loaded, working, may_skew=first)
        if first and layout.outer and tiling.warps > FEW_WARPS:
            if tiling.all_bands * tiling.warps > RESIDENT_WARPS * target.device.limits.cores:
                tiling = tiling._replace(warps=FEW_WARPS)
        if longest:
            tiling = tiling.over(layout)
        parts, steps = split(target, tiling, own, tiling.tiles)
        if tiling.tiles - steps < SAVED_STEPS:
            return tiling, 1, tiling.tiles
        return tiling, parts, steps

    along, *later = folded
    tiling, parts, steps = cut(rows_of(folded, kept))
    written, last = result, parts == 1 and not later
    if not last:
        layout, kept = _to_partials(along, later, kept)
        tiling, parts, steps = cut(layout)
        total = layout.strides[1][0] * parts
        written = Operand(scratch(source.spec, total, acc), extra(len(extras)))
        extras.append(written.spec)
        if fold.kind == "place":
            written = written._replace(places=extra(len(extras)))
            extras.append(scratch(source.spec, total, place_type))

    x_strides, out_strides = tiling.layout.strides
    tasks, keeps = tiling.all_bands * parts, result.places is not None
    written_places = torch.int64 if last and keeps else place_type
    launch = task_launch(
        target,
        fold_kernel,
        tasks,
        (source.pointer, source.places or 0, written.pointer, written.places or 0),
        (source.spec.dtype, place_type, written.spec.dtype, written_places),
        (tasks, parts, steps, fold.terms, along[0] if later else 0, *tiling.scalars)
        + (*x_strides, *out_strides),
        {
            "KIND": "sum" if fold.kind == "mean" and not last else fold.kind,
            "LEAST": fold.least,
            "FIRST": first,
            "LAST": last,
            "TERM": term_for(source.spec, fold.term if first else acc),
            "ACC": acc,
            "ORDERS": fold.kind in ("extreme", "place"),
            "KEEPS": keeps,  # the extreme as well as its place
            "X_RUN": tiling.run(source.spec, x_strides),
            "OUT_RUN": tiling.run_of_results(written.spec, out_strides),
            "FIXED": target.invariant,
            **tiling.constants(fold.wide),
            **({"UNIT": 1} if is_lone else {}),
        },
        fold.wide,
        tiling.buffer_bytes,
    )
    if last:
        return (launch,)
    results = result.spec.numel
    rest = [(written.spec.numel // results, (results, 0))]
    most = wanted_parts(target, tiling, config) if first and parts > 1 else 0
    then = fold_launches(target, config, fold, written, result, rest, kept, extras, False, most)
    return launch, *then
