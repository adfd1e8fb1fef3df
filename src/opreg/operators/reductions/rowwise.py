"""Plan an op that rewrites each row from a summary of it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opreg.core.geometry import cdiv, dense_like, next_power_of_two
from opreg.core.op import Target
from opreg.core.plan import OUT, Decline, Launch, Plan, TensorSpec, destination, extra
from opreg.core.tasks import float_bits, task_launch
from opreg.operators.reductions import layout as layouts
from opreg.operators.reductions.exchange import clear_kernel
from opreg.operators.reductions.layout import (
    Rows,
    accumulator,
    arrange,
    dims_of,
    is_wide,
    scratch,
    split,
    term_for,
    tile,
    wrap_dim,
)
from opreg.operators.reductions.rowwise_kernel import rowwise_kernel

# `patience` counts the looks for other programs' summaries. With 0 a long row is read twice.
SETTINGS = {**layouts.SETTINGS, "patience": range(1025), "lead": range(65), "steps": range(1, 65)}

SUMMARIES = {"softmax": "exponentials", "log_softmax": "exponentials", "layer_norm": "moments"}
MAX_SLOTS = 2048  # summaries that a program condenses at once
BORROW_FROM = 1024
CLEARED = 1024  # words a program


class Norm(NamedTuple):
    eps: float
    weight: TensorSpec | None
    bias: TensorSpec | None
    saved: tuple[TensorSpec, ...]  # the mean, if the norm has one, and the scale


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
    shape_class = shape_class or layout.shape_class
    config = target.config(shape_class)
    acc = accumulator(term)
    tensors = [*inputs, result]
    tiling = tile(target, layout, config, tensors, 8 * acc.itemsize, may_skew=norm is None)
    wide = is_wide(*tensors) or (norm is not None and acc == torch.float64)
    x_strides, y_strides, out_strides = (layout.strides[n] for n in (0, -2, -1))

    eps, weight, bias, saved = norm or (0.0, None, None, ())
    eps_bits = (
        float_bits(eps) if acc.itemsize == 4 else struct.unpack("q", struct.pack("d", eps))[0]
    )
    extras = list(saved)
    launches = []
    slots = min(MAX_SLOTS, max(tiling.rows * tiling.columns // 4, tiling.rows)) // tiling.rows or 1
    summary_type, parts, steps, lead = acc, tiling.tiles, 1, 0
    skipped, summaries = 0, extra(len(saved))
    may_exchange = config["patience"] and acc == torch.float32
    if parts == 1:
        phases, slots, summaries = ["whole"], 1, 0
    elif config.get("alone"):
        phases, slots, summaries, parts, steps = ["alone"], 1, 0, 1, parts
    elif may_exchange and (config.get("lead") or parts * tiling.rows <= MAX_SLOTS):
        phases, summary_type = ["shared"], torch.int64
        if config.get("lead"):
            steps = max(config.get("steps", 1), cdiv(parts, slots))
            parts = cdiv(parts, steps)
            part_bytes = steps * tiling.rows * tiling.columns * x.dtype.itemsize * len(inputs)
            phases = ["staggered"]
            lead = min(config["lead"] * 2**20 // part_bytes + parts, tiling.all_bands * parts)
        slots = max(next_power_of_two(parts), cdiv(64 * tiling.warps, tiling.rows))
        words = tiling.all_bands * parts * tiling.rows
        if (
            layout.count >= BORROW_FROM
            and tiling.rows == 1
            and result.contiguous
            and not result.misalignment
            and layout.batches[0] == 1
            and out_strides[0] == 1
        ):
            skipped = cdiv(8 * words, layout.length * result.dtype.itemsize)
            phases.append("alone")
            summaries = OUT
            lead = min(lead, (tiling.all_bands - skipped) * parts)
        else:
            extras.append(scratch(x, words, summary_type))
        arguments = (summaries,), (summary_type,), (words,), {"BLOCK": CLEARED}
        launches.append(Launch(clear_kernel, cdiv(words, CLEARED), *arguments, wide))
    else:
        parts, steps = split(target, tiling, config, slots)
        slots = min(slots, max(next_power_of_two(parts), 64 // tiling.rows))
        phases = ["finish"] if kind == "cumsum" and parts == 1 else ["summarise", "finish"]
        extras.append(scratch(x, 2 * tiling.all_bands * parts * tiling.rows, acc))

    def run_of(parameter: TensorSpec | None) -> int | None:
        return parameter and tiling.run(parameter, (1, 0))

    # A pointer that the kernel does not use is the first tensor's.
    parameters = (1 if weight else 0, 0 if bias is None else 2 if weight else 1)
    statistics = (extra(0), extra(len(saved) - 1)) if saved else (0, 0)
    statistic = saved[0].dtype if saved else acc
    for phase in phases:
        tasks = (tiling.all_bands - skipped) * parts * (2 if lead else 1)
        if phase == "alone" and skipped:
            tasks, skipped = skipped * parts, 0
        launch = task_launch(
            target,
            rowwise_kernel,
            tasks,
            (0, len(inputs) - 1, *parameters, OUT, *statistics, summaries),
            (x.dtype, y.dtype, (weight or x).dtype, (bias or x).dtype, result.dtype)
            + (statistic, statistic, summary_type),
            (tasks, parts, steps, eps_bits, config["patience"], lead, skipped, *tiling.scalars)
            + (*x_strides, *y_strides, *out_strides),
            {
                "KIND": kind,
                "SUMMARY": SUMMARIES.get(kind, "sum"),
                "PHASE": phase,
                "SLOTS": slots,
                "TERM": term_for(x, term),
                "ACC": acc,
                "NORM": norm is not None,
                "X_RUN": tiling.run(x, x_strides),
                "Y_RUN": tiling.run(y, y_strides) if len(inputs) > 1 else None,
                "OUT_RUN": tiling.run(result, out_strides, written=True),
                "WEIGHT_RUN": run_of(weight),
                "BIAS_RUN": run_of(bias),
                "HOLDS": phase in ("whole", "shared"),
                "EXCHANGES": phase in ("shared", "staggered"),
                "KEEP": config.get("keep", ""),
                "STREAM": config.get("stream", ""),
                "TASK_STAGES": config.get("stages", 1) if phase == "whole" else 1,
                **tiling.constants(wide),
            },
            wide,
            tiling.buffer_bytes,
        )
        if phase == "whole" and config.get("stages", 1) > 1:
            programs = min(tasks, target.device.limits.cores * config["TASKS_PER_CORE"])
            launch = launch._replace(
                programs=programs, constants=launch.constants | {"LOOPS": True}
            )
        launches.append(launch)
    size = x.numel * x.dtype.itemsize
    return Plan(result, tuple(launches), shape_class, size, None, tuple(extras), len(saved))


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
