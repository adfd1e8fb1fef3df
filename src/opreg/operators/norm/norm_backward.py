"""All the gradients of layer_norm and rms_norm, from one read of each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opreg.blocks.division import widen
from opreg.blocks.rows.fold import Fold, Operand, fold_launches
from opreg.blocks.rows.layout import SETTINGS, accumulator, is_wide, scratch, tile
from opreg.blocks.rows.tiles import lanes, load, load_firsts, locate, my_tasks, store
from opreg.blocks.scratch import MAX_SCRATCH
from opreg.core.chain import chained
from opreg.core.device import follows_cpu
from opreg.core.geometry import cdiv, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import Target, op
from opreg.core.plan import OUT, Decline, Launch, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.core.values import positive
from opreg.operators.norm.norm import rows_of
from opreg.runtime.samples import (
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    Case,
    Workloads,
    random,
)


# fmt: off
@jit
def norm_backward_kernel(
    grad: tl.tensor, x: tl.tensor, means: tl.tensor, scales: tl.tensor, weight: tl.tensor,
    out: tl.tensor, weight_parts: tl.tensor, bias_parts: tl.tensor,
    tasks: tl.tensor, all_bands: tl.tensor,
    bands: tl.tensor, batches: tl.tensor, count: tl.tensor, length: tl.tensor,
    grad_step: tl.tensor, grad_pitch: tl.tensor, grad_inner: tl.tensor, grad_outer: tl.tensor,
    x_step: tl.tensor, x_pitch: tl.tensor, x_inner: tl.tensor, x_outer: tl.tensor,
    row_pitch: tl.tensor, row_inner: tl.tensor, row_outer: tl.tensor,  # in whole rows
    CENTRED: tl.constexpr, FOR_WEIGHT: tl.constexpr, FOR_BIAS: tl.constexpr, ACC: tl.constexpr,
    GRAD_RUN: tl.constexpr, X_RUN: tl.constexpr, OUT_RUN: tl.constexpr, PART_RUN: tl.constexpr,
    WEIGHT_RUN: tl.constexpr,  # `None` for no weight
    ROWS: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr, SKEW: tl.constexpr,
    BATCHED: tl.constexpr, WIDE: tl.constexpr, UNIT: tl.constexpr, LOOPS: tl.constexpr,
    EVICT: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """A task takes every `tasks`-th band of rows, and leaves its share of the parameters' sums."""
    r, c = lanes(ROWS, COLS, AXIS, WIDE)
    one, _ = lanes(1, COLS, AXIS, WIDE)  # the only row of a parameter
    length = length // UNIT * UNIT
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        weight_sum = tl.zeros((r + c).shape, ACC)
        bias_sum = weight_sum
        if WEIGHT_RUN is not None:
            weights = load(weight, one, c, 0, 1, length, 1, 0, WEIGHT_RUN)
            weights = tl.where(c < length, weights, 0)
        for band in tl.range(task, all_bands, tasks, num_stages=STAGES):
            row, inner, outer = locate(widen(band, WIDE), bands, batches, ROWS, BATCHED)
            rows = count - row
            valid = (r < rows) & (c < length)
            number = row * row_pitch + inner * row_inner + outer * row_outer
            origin = grad + (row * grad_pitch + inner * grad_inner + outer * grad_outer)
            grads = load(origin, r, c, 0, rows, length, grad_step, grad_pitch, GRAD_RUN, EVICT)
            x_origin = x + (row * x_pitch + inner * x_inner + outer * x_outer)
            normal = load(x_origin, r, c, 0, rows, length, x_step, x_pitch, X_RUN, EVICT).to(ACC)
            scale = load_firsts(scales + number, r, rows, row_pitch, AXIS).to(ACC)
            if CENTRED:
                normal -= load_firsts(means + number, r, rows, row_pitch, AXIS).to(ACC)
            grads = tl.where(valid, grads.to(ACC), 0.0)
            normal = tl.where(valid, normal * scale, 0.0)

            weight_sum += grads * normal
            bias_sum += grads
            if WEIGHT_RUN is not None:
                grads *= weights.to(ACC)
            share = 1.0 / length.to(ACC)
            result = grads - normal * (tl.sum(grads * normal, AXIS, keep_dims=True) * share)
            if CENTRED:
                result -= tl.sum(grads, AXIS, keep_dims=True) * share
            target, pitch = out + number * length, row_pitch * widen(length, WIDE)
            store(target, result * scale, r, c, 0, rows, length, 1, pitch, OUT_RUN, 0)

        own = widen(task, WIDE) * length
        if FOR_WEIGHT:
            total = tl.sum(weight_sum, 1 - AXIS, keep_dims=True)
            store(weight_parts + own, total, one, c, 0, 1, length, 1, 0, PART_RUN, 0)
        if FOR_BIAS:
            total = tl.sum(bias_sum, 1 - AXIS, keep_dims=True)
            store(bias_parts + own, total, one, c, 0, 1, length, 1, 0, PART_RUN, 0)
# fmt: on


SHORT = 1024  # the longest row of that class


def _plan(
    target: Target,
    grad: TensorSpec,
    input: TensorSpec,
    shape: Sequence[int],
    statistics: Sequence[TensorSpec],
    parameters: Sequence[TensorSpec | None],
    wanted: Sequence[bool],
) -> Plan:
    """The call's tensors come in the order of these arguments."""
    if (grad.shape, grad.dtype) != (input.shape, input.dtype):
        raise Decline("the gradient does not match the input")
    result = dense_like(input, input.shape)
    layout = rows_of([grad, input, result], shape, *parameters)
    length, acc = layout.length, accumulator(input.dtype)
    dtype = input.dtype if follows_cpu(input.device) and len(statistics) == 2 else acc
    for each in statistics:
        if (each.numel * length, each.dtype, each.contiguous) != (input.numel, dtype, True):
            raise Decline("the statistics are not those of the forward op")
    if not wanted[0] or any(w and p is None for w, p in zip(wanted[1:], parameters)):
        raise Decline("the input needs no gradient, or a missing parameter needs one")

    shape_class = "short" if length <= SHORT else "long"
    config = target.config(shape_class)
    tensors = [grad, input, result]
    # A tile holds whole rows, even where they lie across memory.
    layout = layout._replace(outer=False)
    tiling = tile(target, layout, config, tensors, 12 * acc.itemsize, may_skew=False)
    if tiling.tiles > 1:
        raise Decline("a row is too long to stay on the chip")
    # All tasks run at once, so a core gets fewer of those whose tiles outgrow `BLOCK`.
    per_core = config["TASKS_PER_CORE"] // cdiv(tiling.columns, config["BLOCK"])
    tasks = min(tiling.all_bands, target.device.limits.cores * max(1, per_core))
    # A task has a row for each of two parameters, and folding those takes less again.
    tasks = min(tasks, max(1, MAX_SCRATCH // (4 * length * acc.itemsize)))
    wide = is_wide(*tensors)

    extras = [dense_like(input, tuple(shape)) if each else None for each in wanted[1:]]
    parts = scratch(input, tasks * length, acc)
    pointers = [0, 0]
    sums: list[Launch] = []
    for n, gradient in enumerate(list(extras)):
        if gradient is not None:
            pointers[n] = extra(len(extras))
            extras.append(parts)
            sums += fold_launches(
                target,
                config,
                Fold("sum", acc, tasks, wide),
                Operand(parts, pointers[n]),
                Operand(gradient, extra(n)),
                [(tasks, (length, 0))],
                [(length, (1, 1))],
                extras,
                first=False,
            )

    grad_strides, x_strides, out_strides = layout.strides
    weight, after = parameters[0], 2 + len(statistics)
    launch = task_launch(
        target,
        norm_backward_kernel,
        tasks,
        (0, 1, 2, after - 1, after if weight else 0, OUT, *pointers),
        (input.dtype, input.dtype, dtype, dtype, input.dtype, input.dtype, acc, acc),
        (tasks, tiling.all_bands, *tiling.scalars, *grad_strides, *x_strides)
        + tuple(stride // length for stride in out_strides[1:]),
        {
            "CENTRED": len(statistics) == 2,
            "FOR_WEIGHT": pointers[0] != 0,
            "FOR_BIAS": pointers[1] != 0,
            "ACC": acc,
            "GRAD_RUN": tiling.run(grad, grad_strides),
            "X_RUN": tiling.run(input, x_strides),
            "OUT_RUN": tiling.run(result, out_strides, written=True),
            "PART_RUN": tiling.run(parts, (1, 0), written=True),
            "WEIGHT_RUN": weight and tiling.run(weight, (1, 0)),
            **tiling.constants(wide),
        },
        wide,
        tiling.buffer_bytes,
    )
    size = input.numel * input.dtype.itemsize
    launches = chained(target, [launch, *sums])
    return Plan(result, launches, shape_class, size, None, tuple(extras), len(parameters))


_backward = partial(
    op,
    family="norm_backward",
    valid={"rstd": positive},
    classes=("short", "long"),
    settings=SETTINGS,
    falls_back_on="as the forward op; rows too long for a tile; an input that needs no gradient",
)


@_backward("layer_norm_backward", overloads=("native_layer_norm_backward",))
def plan_layer_norm_backward(
    target: Target,
    grad: TensorSpec,
    input: TensorSpec,
    normalized_shape: Sequence[int],
    mean: TensorSpec,
    rstd: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    output_mask: Sequence[bool],
) -> Plan:
    return _plan(target, grad, input, normalized_shape, [mean, rstd], [weight, bias], output_mask)


@_backward("rms_norm_backward", overloads=("_fused_rms_norm_backward",))
def plan_rms_norm_backward(
    target: Target,
    grad: TensorSpec,
    input: TensorSpec,
    normalized_shape: Sequence[int],
    rstd: TensorSpec,
    weight: TensorSpec | None,
    output_mask: Sequence[bool],
) -> Plan:
    return _plan(target, grad, input, normalized_shape, [rstd], [weight], output_mask)


def backward(op: str, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    centred = op == "layer_norm"

    def build() -> tuple[Any, ...]:
        grad, input = random(rows, width, dtype=dtype), random(rows, width, dtype=dtype)
        parameters = [random(width, dtype=dtype) for _ in range(1 + centred)]
        forward = torch.ops.aten.native_layer_norm if centred else torch.ops.aten._fused_rms_norm
        _, *statistics = forward(input, [width], *parameters, 1e-5)
        return grad, input, [width], *statistics, *parameters, [True] * (2 + centred)

    def function(*args: Any) -> Any:
        return (
            torch.ops.aten.native_layer_norm_backward
            if centred
            else torch.ops.aten._fused_rms_norm_backward
        )(*args)

    name = f"{rows}x{width} {SHORT_NAMES[dtype]}"
    return Case(
        f"{op}_backward", name, function, build, lambda grad, *_: 2 * grad.nbytes, NEAR_THE_FLOOR
    )


def _sample(width: int) -> Callable[[int], Case]:
    return lambda size: backward("layer_norm", max(2, size // (2 * width)), width)


# All the gradients of a norm, as a training step asks for them.
WORKLOADS = Workloads(
    benchmarks=[
        backward("rms_norm", 262144, 128),
        backward("rms_norm", 16384, 2048),
        backward("rms_norm", 8192, 4096),
        backward("rms_norm", 5001, 7168),
        backward("layer_norm", 50432, 768, torch.float16),
        backward("layer_norm", 8192, 2880, torch.float32),
        backward("layer_norm", 6000, 5120),
    ],
    samples=[*map(_sample, (96, 640, 1536, 3072, 6144))],
    small=[backward("layer_norm", 4, 768)],
    growing=lambda n: backward("layer_norm", n, 64),
)
