"""layer_norm and rms_norm, with the statistics that their backward ops read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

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
from opreg.core.geometry import dense_like, merge_dims
from opreg.core.op import Target, op
from opreg.core.plan import Decline, Plan, TensorSpec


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
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="empty inputs; a weight that is strided or of another dtype",
)


@_norm("layer_norm", overloads=("native_layer_norm",))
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
    dtype = input.dtype if input.device.type == "cpu" else accumulator(input.dtype)
    norm = Norm(eps, weight, bias, (statistic_of(input, normalized_shape, dtype),) * 2)
    return plan_rowwise(target, "layer_norm", [input], result, layout, input.dtype, norm)


@_norm("rms_norm", overloads=("_fused_rms_norm",))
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
