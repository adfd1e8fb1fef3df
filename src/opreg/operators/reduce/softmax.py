"""softmax and log_softmax, with their backward ops."""

from __future__ import annotations

from functools import partial

import torch

from opreg.blocks.rows.layout import CLASSES, FLOATS, require
from opreg.blocks.rows.rowwise import SETTINGS, plan_along
from opreg.core.op import Op, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec

_softmax = partial(
    op,
    family="softmax",
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="empty inputs; rows along more than three dims that do not merge",
)


def _check_half_to_float(narrow: torch.dtype, wide: TensorSpec) -> None:
    if narrow != torch.float16 or wide.device.type == "cpu":
        raise Decline("PyTorch mixes only fp16 with fp32 here, and not on the CPU")


def _forward(kind: str) -> Op:
    def plan(
        target: Target,
        input: TensorSpec,
        dim: int,
        half_to_float: bool = False,
        *,
        out: TensorSpec | None = None,
    ) -> Plan:
        require(input, FLOATS)
        if half_to_float:
            _check_half_to_float(input.dtype, input)
        dtype = torch.float32 if half_to_float else input.dtype
        return plan_along(target, kind, [input], dim, dtype, out, input.dtype)

    return _softmax(kind, overloads=(f"_{kind}", f"_{kind}.out"))(plan)


def _backward(kind: str) -> Op:
    def plan(
        target: Target,
        grad: TensorSpec,
        output: TensorSpec,
        dim: int,
        input_dtype: torch.dtype,
        *,
        out: TensorSpec | None = None,
    ) -> Plan:
        require(grad, FLOATS)
        if (grad.shape, grad.dtype) != (output.shape, output.dtype):
            raise Decline("the gradient does not match the output")
        if input_dtype != grad.dtype:
            if grad.dtype != torch.float32:
                raise Decline("the gradient has another dtype than the input")
            _check_half_to_float(input_dtype, grad)
        return plan_along(target, kind, [grad, output], dim, input_dtype, out, grad.dtype)

    return _softmax(kind, overloads=(f"_{kind}_data", f"_{kind}_data.out"))(plan)


softmax = _forward("softmax")
log_softmax = _forward("log_softmax")
softmax_backward = _backward("softmax_backward")
log_softmax_backward = _backward("log_softmax_backward")
