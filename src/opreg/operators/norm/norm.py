"""layer_norm and rms_norm, with the statistics that their backward ops read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opreg.blocks.rows.layout import (
    CLASSES,
    FLOATS,
    Rows,
    accumulator,
    arrange,
    dims_of,
    require,
)
from opreg.blocks.rows.rowwise import SETTINGS, Norm, plan_rowwise
from opreg.core.device import follows_cpu
from opreg.core.geometry import dense_like, merge_dims
from opreg.core.op import Target, op
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.runtime.samples import (
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    Case,
    Workloads,
    random,
)


def rows_of(
    tensors: Sequence[TensorSpec], shape: Sequence[int], *parameters: TensorSpec | None
) -> Rows:
    """The rows of a norm over `shape`. The last of `tensors` is the dense result."""
    input = tensors[-1]
    require(input, FLOATS)
    rank, shape = len(shape), tuple(shape)
    if not rank or input.shape[-rank:] != shape:
        raise Decline("normalized_shape does not match the input")
    for parameter in filter(None, parameters):
        if (parameter.shape, parameter.dtype) != (shape, input.dtype):
            raise Decline("the weight or bias has another shape or dtype than a row")
        if not parameter.contiguous:
            raise Decline("the weight or bias is strided")
    dims = dims_of(*tensors)
    along = merge_dims(reversed(dims[-rank:])) or [(1, (1,) * len(tensors))]
    if len(along) > 1:
        raise Decline("the normalized dims do not merge")
    return arrange(along[0], dims[:-rank])


def statistic_of(input: TensorSpec, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    """One number for each row."""
    kept = (*input.shape[: -len(shape)], *[1] * len(shape))
    return dense_like(input, kept)._replace(dtype=dtype)


_norm = partial(
    op,
    family="norm",
    invariant=True,
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="empty inputs; a weight that is strided or of another dtype",
)


def _gradient_call(
    name: str, plan: Plan, input: TensorSpec, shape: Sequence[int], *rest: Any
) -> tuple[str, Sequence[Any]]:
    *parameters, _eps = rest
    needed = [True, *[each is not None for each in parameters]]
    saved = plan.extras[: plan.returned]
    return f"{name}_backward", (plan.result, input, shape, *saved, *parameters, needed)


@_norm(
    "layer_norm",
    overloads=("native_layer_norm",),
    gradient_call=partial(_gradient_call, "layer_norm"),
)
def plan_layer_norm(
    target: Target,
    input: TensorSpec,
    normalized_shape: Sequence[int],
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    eps: float,
) -> Plan:
    result = dense_like(input, input.shape)
    layout = rows_of([input, result], normalized_shape, weight, bias)
    # PyTorch's CPU kernels, alone, keep their statistics as narrow as the input.
    dtype = input.dtype if follows_cpu(input.device) else accumulator(input.dtype)
    norm = Norm(eps, weight, bias, (statistic_of(input, normalized_shape, dtype),) * 2)
    return plan_rowwise(target, "layer_norm", [input], result, layout, input.dtype, norm)


@_norm(
    "rms_norm", overloads=("_fused_rms_norm",), gradient_call=partial(_gradient_call, "rms_norm")
)
def plan_rms_norm(
    target: Target,
    input: TensorSpec,
    normalized_shape: Sequence[int],
    weight: TensorSpec | None,
    eps: float | None,
) -> Plan:
    result = dense_like(input, input.shape)
    layout = rows_of([input, result], normalized_shape, weight)
    dtype = accumulator(input.dtype)
    eps = torch.finfo(dtype).eps if eps is None else eps
    norm = Norm(eps, weight, None, (statistic_of(input, normalized_shape, dtype),))
    return plan_rowwise(target, "rms_norm", [input], result, layout, input.dtype, norm)


def norm(
    op: str,
    rows: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    flipped: bool = False,
    batch: int = 1,
) -> Case:
    def build() -> tuple[Any, ...]:
        input = (
            random(batch, width, rows, dtype=dtype).mT
            if flipped
            else random(batch, rows, width, dtype=dtype)
        )
        parameters = [random(width, dtype=dtype) for _ in range(2 if op == "layer_norm" else 1)]
        return input, [width], *parameters, 1e-5

    def function(*args: Any) -> Any:  # which torch 2.7 lacks for rms_norm
        aten = torch.ops.aten
        return (torch.native_layer_norm if op == "layer_norm" else aten._fused_rms_norm)(*args)

    name = f"{batch * rows}x{width} {SHORT_NAMES[dtype]}" + ", transposed" * flipped
    return Case(op, name, function, build, lambda input, *_: input.nbytes, NEAR_THE_FLOOR)


def _sample(width: int, flipped: bool = False) -> Callable[[int], Case]:
    return lambda size: norm("layer_norm", max(2, size // (2 * width)), width, flipped=flipped)


# The hidden sizes and head sizes of current models.
WORKLOADS = Workloads(
    benchmarks=[
        norm("rms_norm", 262144, 128),
        norm("rms_norm", 16384, 2048),
        norm("rms_norm", 8192, 4096),
        norm("rms_norm", 5001, 7168),
        norm("rms_norm", 8192, 2880, torch.float32),
        norm("layer_norm", 50432, 768, torch.float16),
        norm("layer_norm", 8192, 4096),
        norm("layer_norm", 6000, 5120),
        norm("layer_norm", 2048, 12288, torch.float32),
        norm("layer_norm", 64, 500000),
        norm("layer_norm", 3136, 192, flipped=True, batch=64),
    ],
    samples=[
        *map(_sample, (96, 384, 1536, 3072, 6144, 40960)),
        _sample(24, flipped=True),
        _sample(160, flipped=True),
        lambda size: norm("layer_norm", 6, 12, flipped=True, batch=size // 144),
    ],
    small=[norm("rms_norm", 1, 2048), norm("layer_norm", 4, 768)],
    growing=lambda n: norm("layer_norm", n, 64),
)
