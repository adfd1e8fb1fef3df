"""All the gradients of the fused RMSNorms. The forward pass saves no statistics for them."""

from __future__ import annotations

import torch

from opreg.blocks.division import widen
from opreg.blocks.normalizing import inverse_rms
from opreg.blocks.rows.layout import SETTINGS, is_wide, scratch
from opreg.blocks.rows.tiles import lanes, load, load_firsts, locate, my_tasks, store
from opreg.core.chain import chained
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.operators.layers.rms_norm import reference
from opreg.operators.layers.rows import (
    Tiled,
    need_alike,
    need_weight,
    number_bits,
    padded,
    read_weights,
    result_like,
    stages_for,
    sum_shares,
)
from opreg.runtime.custom_op import custom_op

CLASSES = ("short", "long")
SHORT = 1024  # the longest row of that class
FALLS_BACK_ON = "fp64; empty inputs; a strided weight"


def class_of(x: TensorSpec) -> str:
    need_alike(x)
    return "short" if x.shape[-1] <= SHORT else "long"


# fmt: off
@jit
def row_sums_kernel(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, sums: tl.tensor,
    all_bands: tl.tensor, offset: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    grad_step: tl.tensor, grad_pitch: tl.tensor, grad_inner: tl.tensor, grad_outer: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    GRAD_RUN: tl.constexpr, X_RUN: tl.constexpr, WEIGHT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, BATCHED: tl.constexpr, WIDE: tl.constexpr,
    UNIT: tl.constexpr, LOOPS: tl.constexpr, EVICT: tl.constexpr,
) -> None:
    """The two sums that the kernel below needs of a row, where its tiles hold only a part."""
    r, c = lanes(ROWS, COLS, 1, WIDE)
    length = length // UNIT * UNIT
    first_band, end_band, stride = my_tasks(all_bands, LOOPS)
    for band in range(first_band, end_band, stride):
        row, inner, outer = locate(widen(band, WIDE), bands, batches, ROWS, BATCHED)
        rows = count - row
        grad_at = grad + (row * grad_pitch + inner * grad_inner + outer * grad_outer)
        x_at = x + (row * x_pitch + inner * x_inner + outer * x_outer)
        squares = tl.zeros((ROWS, 1), tl.float32)
        products = squares
        for start in range(0, length, COLS):
            grads = padded(grad_at, r, c, start, rows, length, grad_step, grad_pitch, GRAD_RUN, "")
            xs = padded(x_at, r, c, start, rows, length, x_step, x_pitch, X_RUN, "")
            weights = read_weights(weight, offset, r, c, start, length, WEIGHT_RUN)
            squares += tl.sum(xs * xs, 1, keep_dims=True)
            products += tl.sum(grads * weights * xs, 1, keep_dims=True)
        own = sums + widen(band, WIDE) * (2 * ROWS)
        tl.store(own + r, squares)
        tl.store(own + ROWS + r, products)


@jit
def rms_norm_backward_kernel(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, sums: tl.tensor, passing: tl.tensor,
    out: tl.tensor, also: tl.tensor, shares: tl.tensor,
    all_bands: tl.tensor, offset: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    grad_step: tl.tensor, grad_pitch: tl.tensor, grad_inner: tl.tensor, grad_outer: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    pass_step: tl.tensor, pass_pitch: tl.tensor, pass_inner: tl.tensor, pass_outer: tl.tensor,
    out_pitch: tl.tensor, out_inner: tl.tensor, out_outer: tl.tensor,
    teams: tl.tensor, tiles: tl.tensor, eps: tl.tensor,
    GRAD_RUN: tl.constexpr, X_RUN: tl.constexpr, WEIGHT_RUN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, BATCHED: tl.constexpr, WIDE: tl.constexpr,
    UNIT: tl.constexpr, LOOPS: tl.constexpr, EVICT: tl.constexpr,
    WHOLE: tl.constexpr, STAGES: tl.constexpr, OUT_RUN: tl.constexpr,
    PASS_RUN: tl.constexpr, ALSO_RUN: tl.constexpr, SHARE_RUN: tl.constexpr,  # `None` for no tensor
) -> None:
    """A team takes every `teams`-th band of rows, and leaves its share of the weight's gradient.

    It has a task for each tile of a row.
    """
    r, c = lanes(ROWS, COLS, 1, WIDE)
    one, _ = lanes(1, COLS, 1, WIDE)
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(teams * tiles, LOOPS)
    for task in range(first_task, end_task, stride):
        team, start = widen(task, WIDE), 0
        if not WHOLE:
            team, start = team // tiles, team % tiles * COLS
        weights = read_weights(weight, offset, r, c, start, length, WEIGHT_RUN)
        share = tl.zeros((ROWS, COLS), tl.float32)
        for done in tl.range(team, all_bands, teams, num_stages=STAGES):
            band = all_bands - 1 - done
            row, inner, outer = locate(band, bands, batches, ROWS, BATCHED)
            rows = count - row
            grad_at = grad + (row * grad_pitch + inner * grad_inner + outer * grad_outer)
            grads = padded(
                grad_at, r, c, start, rows, length, grad_step, grad_pitch, GRAD_RUN, EVICT
            )
            x_at = x + (row * x_pitch + inner * x_inner + outer * x_outer)
            xs = padded(x_at, r, c, start, rows, length, x_step, x_pitch, X_RUN, EVICT)
            if PASS_RUN is not None:
                pass_at = passing + (row * pass_pitch + inner * pass_inner + outer * pass_outer)
                passed = load(
                    pass_at, r, c, start, rows, length, pass_step, pass_pitch, PASS_RUN, EVICT
                )
            if WHOLE:
                squares = tl.sum(xs * xs, 1, keep_dims=True)
                products = tl.sum(grads * weights * xs, 1, keep_dims=True)
            else:
                squares = load_firsts(sums + band * (2 * ROWS), r, rows, 1, 1)
                products = load_firsts(sums + band * (2 * ROWS) + ROWS, r, rows, 1, 1)

            scale = tl.where(r < rows, inverse_rms(squares, length, eps), 0.0)
            units = xs * scale
            share += grads * units
            result = (grads * weights - units * (products * scale / length.to(tl.float32))) * scale
            if PASS_RUN is not None:
                result += passed.to(tl.float32)
            place = row * out_pitch + inner * out_inner + outer * out_outer
            store(out + place, result, r, c, start, rows, length, 1, out_pitch, OUT_RUN, 0)
            if ALSO_RUN is not None:
                store(also + place, result, r, c, start, rows, length, 1, out_pitch, ALSO_RUN, 0)

        if SHARE_RUN is not None:
            total = tl.sum(share, 0, keep_dims=True)
            store(shares + team * length, total, one, c, start, 1, length, 1, 0, SHARE_RUN, 0)
# fmt: on


WEIGHT_GRADIENT, ALSO, SHARES, SUMS = range(4)  # the plan's extras


@custom_op(
    reference.backward,
    reference.fake_backward,
    family="fused_norm_backward",
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on=FALLS_BACK_ON,
)
def fused_rms_norm_backward(
    target: Target,
    grad: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec,
    passing: TensorSpec | None,
    eps: float,
    offset: float,
    for_weight: bool,
    also_as: torch.dtype | None,
) -> Plan:
    """`passing` is added to the gradient of `x`, which comes a second time if `also_as` is set."""
    shape_class, length = class_of(x), x.shape[-1]
    need_weight(weight, length)
    config = target.config(shape_class)
    result, also = result_like(x, None), result_like(x, also_as) if also_as else None
    inputs = [grad, x, passing] if passing else [grad, x]
    tensors = [*inputs, also, result] if also else [*inputs, result]
    tiled = Tiled(target, config, tensors, working_bytes=48)
    tiling, strides = tiled.tiling, tiled.strides
    # All tasks run at once, so a core gets fewer of those whose tiles outgrow `BLOCK`. Idle teams
    # are kept: with another number of shares, their sum would need another kernel.
    per_core = max(1, config["TASKS_PER_CORE"] // cdiv(tiling.columns, config["BLOCK"]))
    teams = max(1, target.device.limits.cores * per_core // tiling.tiles)
    if not for_weight:
        teams = min(teams, tiling.all_bands)
    whole = tiling.tiles == 1
    shares = scratch(x, teams * length, torch.float32)
    extras = [
        result_like(weight, None) if for_weight else None,
        also,
        shares if for_weight else None,
        None if whole else scratch(x, 2 * tiling.all_bands * tiling.rows, torch.float32),
    ]

    wide = is_wide(*tensors, shares)
    pointers = (0, 1, 2, extra(SUMS))
    dtypes = (grad.dtype, x.dtype, weight.dtype, torch.float32)
    scalars = (tiling.all_bands, number_bits(offset), *tiling.scalars, *strides(grad), *strides(x))
    constants = {
        "GRAD_RUN": tiled.run(grad),
        "X_RUN": tiled.run(x),
        "WEIGHT_RUN": tiled.run(weight),
        **tiled.constants(wide),
    }
    launches = []
    if not whole:
        arguments = tiling.all_bands, pointers, dtypes, scalars, constants, wide
        launches.append(task_launch(target, row_sums_kernel, *arguments, tiling.buffer_bytes))
    tile_bytes = tiling.rows * tiling.columns * sum(each.dtype.itemsize for each in inputs)
    main = task_launch(
        target,
        rms_norm_backward_kernel,
        teams * tiling.tiles,
        (*pointers, 3 if passing else 1, OUT, extra(ALSO), extra(SHARES)),
        (*dtypes, inputs[-1].dtype, result.dtype, also_as or result.dtype, torch.float32),
        (
            *scalars,
            *strides(inputs[-1]),
            *strides(result)[1:],
            teams,
            tiling.tiles,
            number_bits(eps),
        ),
        {
            **constants,
            "WHOLE": whole,
            "STAGES": stages_for(config, tile_bytes, per_core),
            "OUT_RUN": tiled.run(result),
            "PASS_RUN": tiled.run(passing),
            "ALSO_RUN": tiled.run(also),
            "SHARE_RUN": tiled.run(shares) if for_weight else None,
        },
        wide,
        tiling.buffer_bytes,
    )
    launches.append(main)
    if for_weight:
        launches += sum_shares(target, config, extras, SHARES, WEIGHT_GRADIENT)
    size = x.numel * x.dtype.itemsize
    return Plan(result, chained(target, launches), shape_class, size, None, tuple(extras), 2)
