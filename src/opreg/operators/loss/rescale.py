"""Multiply a gradient by a factor that only the device knows, which is most often 1."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import (
    rounded,
    widened,
)
from opreg.blocks.row_tiles import KERNEL_FLOATS, LANE_BYTES
from opreg.core.geometry import VECTOR_BYTES, cdiv, dense_like, is_aligned
from opreg.core.language import jit, tl
from opreg.core.op import WARPS, Target, powers_of_two
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, destination
from opreg.core.tasks import task_launch
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    BF16,
    FP32,
    random,
    samples,
)


def _reference(
    x: Tensor, factor: Tensor, dtype: torch.dtype, *, out: Tensor | None = None
) -> Tensor:
    if out is not None:
        return torch.mul(x, factor[None], out=out)  # with a dim, the factor keeps its precision
    return rounded(widened(x) * factor, dtype)


def _fake(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


# fmt: off
@jit
def rescale_kernel(
    x: tl.tensor, factor: tl.tensor, out: tl.tensor, tasks: tl.tensor, vectors: tl.tensor,
    MAY_SKIP: tl.constexpr, VEC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    by, end = tl.load(factor), tasks
    if MAY_SKIP:
        end = tl.where((by == 1) & (x.to(tl.int64) == out.to(tl.int64)), 0, tasks)
    for task in range(tl.program_id(0), end, tl.num_programs(0)):
        first, lane = tl.cast(task, tl.int64) * BLOCK, tl.arange(0, BLOCK)
        inside = lane < tl.minimum(vectors - first // VEC, BLOCK).to(tl.int32) * VEC
        source, result = x + first + lane, out + first + lane
        if VEC > 1:
            source, result = tl.multiple_of(source, 16), tl.multiple_of(result, 16)
        scaled = tl.load(source, inside, 0.0).to(tl.float32) * by
        tl.store(result, scaled.to(out.dtype.element_ty), inside)
# fmt: on


@custom_op(
    _reference,
    _fake,
    aliases=("linear_cross_entropy",),
    settings={"BLOCK": powers_of_two(64, 2**17), "num_warps": WARPS},
    invariant=True,
    falls_back_on="fp64",
)
def rescale(
    target: Target,
    x: TensorSpec,
    factor: TensorSpec,
    dtype: torch.dtype,
    out: TensorSpec | None = None,
) -> Plan:
    """`x * factor` in fp32, rounded to `dtype`. Into `x` itself, a factor of 1 moves nothing."""
    result = destination(dense_like(x._replace(dtype=dtype), x.shape), out)
    if x.dtype not in KERNEL_FLOATS or dtype not in KERNEL_FLOATS or result.dtype != dtype:
        raise Decline("a dtype is not one that the kernel takes")
    if not (x.contiguous and result.contiguous) or factor.shape or factor.dtype != torch.float32:
        raise Decline("a tensor is not dense, or the factor is not one fp32 number")
    if x.numel == 0:
        return Plan(result)
    config, is_gpu = target.config("any"), not target.device.limits.has_few_cores
    vec = VECTOR_BYTES // 2
    if not (is_gpu and is_aligned(x, vec, x.numel) and is_aligned(result, vec)):
        vec = 1
    tasks = cdiv(x.numel, config["BLOCK"])
    launch = task_launch(
        target,
        rescale_kernel,
        tasks,
        (0, 1, OUT),
        (x.dtype, factor.dtype, dtype),
        (tasks, x.numel // vec),
        {"MAY_SKIP": is_gpu and out is not None, "VEC": vec, **config},
        wide=True,
        buffer_bytes=config["BLOCK"] * LANE_BYTES,
    )
    return Plan(result, (launch,), "any", x.numel * dtype.itemsize, elementwise=True)


@samples(
    rescale,
    tune=[(1024,)],
    bench=[(128256, 2048), (50257, 768, FP32)],
    small=[(4, 768)],
    goal=AT_BANDWIDTH,
)
def gradients(rows: int, width: int = 64, source: torch.dtype = BF16) -> tuple[Any, ...]:
    """Those that `linear_cross_entropy` has computed ahead."""
    return random(rows, width, dtype=source), torch.rand(()), BF16
