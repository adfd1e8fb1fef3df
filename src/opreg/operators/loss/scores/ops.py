"""Plans for the scores, which share the cross-entropy's shape classes and settings."""

from __future__ import annotations

from math import log
from typing import Any

from torch import Tensor, is_grad_enabled

from opreg.core.floats import float_bits
from opreg.core.geometry import dense_like
from opreg.core.op import Target
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, extra
from opreg.core.values import below, own, positive
from opreg.operators.loss.cross_entropy.ops import (
    DECLARATION,
    FP32,
    gradient_of,
    need_divisor,
    need_rows,
    rows_of,
)
from opreg.operators.loss.scores import reference
from opreg.operators.loss.scores.kernels import score_logits_backward_kernel, score_logits_kernel
from opreg.operators.loss.scores.reference import SCORES, STATISTICS
from opreg.runtime.custom_op import custom_op, for_backward

_VALID = {"labels": below(lambda a: a.logits.shape[-1]), "class_weight": positive}


def _need_dense(name: str, tensor: TensorSpec | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and (tensor.shape, tensor.dtype, tensor.contiguous) != (
        shape,
        FP32,
        True,
    ):
        raise Decline(f"{name} is not a dense fp32 tensor of the right shape")


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, class_weight, *ctx.options = inputs
    ctx.save_for_backward(logits, target, class_weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grads: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    logits, target, class_weight, statistics = ctx.saved_tensors
    if grads is None:
        return (None,) * 6
    options = class_weight, *ctx.options
    if is_grad_enabled():  # for a second derivative, which also runs through the statistics
        statistics = reference.forward(logits, target, *options)[1]
    function = for_backward(score_logits_backward)
    return function(logits, target, statistics, grads.contiguous(), *options), *(None,) * 5


@custom_op(
    reference.forward, reference.fake, save=_save, gradient=_gradient, valid=_VALID, **DECLARATION
)
def score_logits(
    target: Target,
    logits: TensorSpec,
    labels: TensorSpec,
    class_weight: TensorSpec | None,
    ignore_index: int,
    softcap: float | None,
    temperature: float,
) -> Plan:
    """Each row's scores and statistics, along a new first dim."""
    need_rows(logits, labels, ignore_index, softcap)
    need_divisor("temperature", temperature)
    _need_dense("class_weight", class_weight, logits.shape[-1:])
    rows, fp32 = rows_of(target, logits, labels), logits._replace(dtype=FP32)
    weights = OUT if class_weight is None else 2  # which is then not read
    launch = rows.launch(
        score_logits_kernel,
        [(0, logits.dtype), (1, labels.dtype), (weights, FP32), (OUT, FP32), (extra(0), FP32)],
        1,
        ignore_index,
        softcap,
        float_bits(temperature),
        WEIGHTED=class_weight is not None,
    )
    scores, statistics = (dense_like(fp32, (n, *labels.shape)) for n in (SCORES, STATISTICS))
    size = logits.numel * logits.dtype.itemsize
    return Plan(scores, (launch,), rows.shape_class, size, extras=(statistics,), returned=1)


@custom_op(
    reference.backward,
    reference.fake_backward,
    valid=_VALID | {"statistics": lambda each, a: own(each).fill_(log(a.logits.shape[-1]) / 2)},
    **DECLARATION,
)
def score_logits_backward(
    target: Target,
    logits: TensorSpec,
    labels: TensorSpec,
    statistics: TensorSpec,
    grads: TensorSpec,
    class_weight: TensorSpec | None,
    ignore_index: int,
    softcap: float | None,
    temperature: float,
    out: TensorSpec | None = None,
) -> Plan:
    """The gradient of the logits, from that of the scores."""
    need_rows(logits, labels, ignore_index, softcap)
    need_divisor("temperature", temperature)
    _need_dense("class_weight", class_weight, logits.shape[-1:])
    _need_dense("statistics", statistics, (STATISTICS, *labels.shape))
    _need_dense("grads", grads, (SCORES, *labels.shape))
    result = gradient_of(logits, out)
    rows = rows_of(target, logits, labels, result, out=True)
    of_rows = [(2, FP32), (3, FP32), (3 if class_weight is None else 4, FP32)]
    launch = rows.launch(
        score_logits_backward_kernel,
        [(0, logits.dtype), (1, labels.dtype), *of_rows, (OUT, logits.dtype)],
        rows.blocks,
        ignore_index,
        softcap,
        float_bits(temperature),
        WEIGHTED=class_weight is not None,
        READ_VEC=1 if rows.is_shifted else rows.vec,
    )
    size = logits.numel * logits.dtype.itemsize
    return Plan(result, (launch,), rows.shape_class, size, elementwise=True)
