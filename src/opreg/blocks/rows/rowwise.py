"""Plan an op that rewrites each row from a summary of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opreg.blocks.rows import layout as layouts
from opreg.blocks.rows.exchange import clear_kernel
from opreg.blocks.rows.layout import (
    Rows,
    Tiling,
    accumulator,
    arrange,
    dims_of,
    is_wide,
    scratch,
    split,
    term_for,
    tile,
    tiles_ahead,
)
from opreg.blocks.rows.rowwise_kernel import rowwise_kernel
from opreg.blocks.scratch import MAX_SCRATCH, need_room
from opreg.core.chain import chained
from opreg.core.floats import float_bits
from opreg.core.geometry import cdiv, dense_like, next_power_of_two, wrap_dim
from opreg.core.op import Target
from opreg.core.plan import OUT, Config, Decline, Launch, Plan, TensorSpec, destination, extra
from opreg.core.tasks import task_launch

SETTINGS = {
    **layouts.SETTINGS,
    "patience": range(1025),
    "registers": range(0, 249, 8),
    "ahead": range(2**25 + 1),
}

SUMMARIES = {"softmax": "exponentials", "log_softmax": "exponentials", "layer_norm": "moments"}
MAX_SLOTS = 2048  # summaries that a program condenses at once
CLEARED = 1024  # words a program

# A result this large may well set the peak of memory, so its first rows serve as scratch and are
# written last. That takes one more launch, which smaller calls would feel.
BORROW_ROWS, BORROW_BYTES = 1024, 2**29


class Norm(NamedTuple):
    eps: float
    weight: TensorSpec | None
    bias: TensorSpec | None
    saved: tuple[TensorSpec, ...]  # the mean, if the norm has one, and the scale


class Pass(NamedTuple):
    """One launch, over some bands of rows that are each cut into `parts` of `steps` tiles."""

    phase: str
    bands: int
    parts: int = 1
    steps: int = 1
    slots: int = 1
    first: int = 0  # of the bands


def _passes(
    target: Target, tiling: Tiling, config: Config, result: TensorSpec, acc: torch.dtype
) -> tuple[list[Pass], TensorSpec | None]:
    """The launches, and any scratch memory that their summaries need."""
    bands, tiles, rows = tiling.all_bands, tiling.tiles, tiling.rows
    if tiles == 1:
        return [Pass("whole", bands)], None
    if target.invariant:
        return [Pass("alone", bands, 1, tiles)], None
    if config["patience"] and acc == torch.float32 and tiles * rows <= MAX_SLOTS:
        slots = max(next_power_of_two(tiles), cdiv(64 * tiling.warps, rows))
        shared = Pass("shared", bands, tiles, 1, slots)
        words = scratch(result, bands * tiles * rows, torch.int64)
        if _may_borrow(tiling, result):
            lent = cdiv(8 * words.numel, tiling.layout.length * result.dtype.itemsize)
            return [
                shared._replace(bands=bands - lent, first=lent),
                Pass("alone", lent, tiles),
            ], None
        if 8 * words.numel <= MAX_SCRATCH:
            return [shared], words
    most = max(1, min(MAX_SLOTS // rows, tiling.columns // 4))
    parts, steps = split(target, tiling, config, most)
    if parts == 1:
        return [Pass("alone", bands, 1, steps)], None
    slots = min(most, max(next_power_of_two(parts), 64 // rows))
    passes = [Pass(phase, bands, parts, steps, slots) for phase in ("summarise", "finish")]
    return passes, scratch(result, 2 * bands * parts * rows, acc)


def _may_borrow(tiling: Tiling, result: TensorSpec) -> bool:
    layout = tiling.layout
    in_order = tiling.rows == layout.batches[0] == 1 and layout.strides[-1][:2] == (
        1,
        layout.length,
    )
    large = layout.rows >= BORROW_ROWS and result.numel * result.dtype.itemsize >= BORROW_BYTES
    return in_order and large and not result.misalignment


def plan_rowwise(
    target: Target,
    kind: str,
    inputs: Sequence[TensorSpec],
    result: TensorSpec,
    layout: Rows,
    term: torch.dtype,
    norm: Norm | None = None,
    shape_class: str = "",
) -> Plan:
    """`inputs` are the call's first tensors. A norm's weight and bias follow them."""
    x, y = inputs[0], inputs[-1]
    eps, weight, bias, saved = norm or (0.0, None, None, ())
    shape_class = shape_class or layout.shape_class
    config, acc = target.config(shape_class), accumulator(term)
    tensors = [*inputs, result]
    tiling = tile(target, layout, config, tensors, 8 * acc.itemsize, norm is None, target.invariant)
    wide = is_wide(*tensors) or (norm is not None and acc == torch.float64)  # for the bits of eps
    passes, summaries = _passes(target, tiling, config, result, acc)
    need_room([summaries])

    # Where the kernel has no use for a pointer, it gets any that is at hand.
    parameters = (1 if weight else 0, 0 if bias is None else 2 if weight else 1)
    statistics = (extra(0), extra(len(saved) - 1)) if saved else (0, 0)
    board = extra(len(saved)) if summaries else OUT
    statistic = saved[0].dtype if saved else acc
    dtypes = (x.dtype, y.dtype, x.dtype, x.dtype, result.dtype, statistic, statistic)
    x_strides, y_strides, out_strides = (layout.strides[n] for n in (0, -2, -1))
    ahead, share = tiles_ahead(target, tiling, config, inputs)
    constants = {
        "KIND": kind,
        "SUMMARY": SUMMARIES.get(kind, "sum"),
        "NORM": norm is not None,
        "TERM": term_for(x, term),
        "ACC": acc,
        "X_RUN": tiling.run(x, x_strides),
        "Y_RUN": tiling.run(y, y_strides) if len(inputs) > 1 else None,
        "OUT_RUN": tiling.run(result, out_strides, written=True),
        "WEIGHT_RUN": weight and tiling.run(weight, (1, 0)),
        "BIAS_RUN": bias and tiling.run(bias, (1, 0)),
        "FIXED": target.invariant,
        **tiling.constants(wide),
    }

    launches = []
    for phase, bands, parts, steps, slots, first in passes:
        tasks, holds = bands * parts, phase in ("whole", "shared")
        own: dict[str, Any] = {"PHASE": phase, "HOLDS": holds, "SLOTS": slots}
        own["ENDS_APART"] = holds and tiling.skew > 0 and tiling.rows == 1 and kind != "cumsum"
        own["FETCHES"], lead = holds and ahead > 0, first * parts + ahead
        scalars = (
            float_bits(eps, torch.float32 if acc.itemsize == 4 else torch.float64),
            config["patience"],
            lead,
            share,
            x.numel,
            *tiling.scalars,
        )
        if config["registers"] and holds and acc.itemsize == 4:
            own["maxnreg"] = config["registers"]
        if phase == "shared":
            words = tasks * tiling.rows
            arguments = (board,), (torch.int64,), (words,), {"BLOCK": CLEARED}
            launches.append(Launch(clear_kernel, cdiv(words, CLEARED), *arguments, wide))
        launch = task_launch(
            target,
            rowwise_kernel,
            tasks,
            (0, len(inputs) - 1, *parameters, OUT, *statistics, board),
            (*dtypes, torch.int64 if phase == "shared" else acc),
            (tasks, parts, steps, first, *scalars, *x_strides, *y_strides, *out_strides),
            constants | own,
            wide,
            tiling.buffer_bytes,
        )
        launches.append(launch)
    extras = (*saved, summaries) if summaries else saved
    size = x.numel * x.dtype.itemsize
    return Plan(result, chained(target, launches), shape_class, size, None, extras, len(saved))


def plan_along(
    target: Target,
    kind: str,
    inputs: Sequence[TensorSpec],
    dim: int,
    dtype: torch.dtype,
    out: TensorSpec | None,
    term: torch.dtype,
    shape_class: str = "",
) -> Plan:
    """For an op whose rows run along `dim`, and whose result has the inputs' shape."""
    dim = wrap_dim(dim, inputs[0])
    if out is not None and out.dtype != dtype:
        raise Decline("out has another dtype than the result")
    result = destination(dense_like(inputs[0], inputs[0].shape)._replace(dtype=dtype), out)
    dims = dims_of(*inputs, result)
    layout = arrange(dims.pop(dim), dims)
    return plan_rowwise(target, kind, inputs, result, layout, term, None, shape_class)
