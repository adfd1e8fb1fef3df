"""softmax and log_softmax, with their backward ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opreg.blocks.rows.layout import CLASSES, FLOATS, require
from opreg.blocks.rows.rowwise import SETTINGS, plan_along
from opreg.core.op import Op, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.core.values import own
from opreg.runtime.edges import (
    edges_of_rows,
)
from opreg.runtime.samples import (
    BF16,
    FP16,
    FP32,
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    Case,
    Workloads,
    random,
)

SPELLED_OUT = (
    "it looks like attention, whose sums padding would shift. Use scaled_dot_product_attention, or "
    'attn_implementation="sdpa", or opreg.accelerate for a model that has soft caps or sinks'
)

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
        if target.invariant and kind == "softmax" and len(input.shape) >= 4:
            raise Decline(SPELLED_OUT)
        if half_to_float:
            _check_half_to_float(input.dtype, input)
        dtype = torch.float32 if half_to_float else input.dtype
        return plan_along(target, kind, [input], dim, dtype, out, input.dtype)

    def gradient_call(
        forward: Plan, input: TensorSpec, dim: int, _: bool = False
    ) -> tuple[str, tuple[object, ...]]:
        return f"{kind}_backward", (forward.result, forward.result, dim, input.dtype)

    overloads = (f"_{kind}", f"_{kind}.out")
    return _softmax(kind, overloads=overloads, gradient_call=gradient_call, invariant=True)(plan)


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

    forward = getattr(torch, kind.removesuffix("_backward"))
    valid = {"output": lambda output, a: own(output).copy_(forward(own(output), a.dim))}
    return _softmax(kind, overloads=(f"_{kind}_data", f"_{kind}_data.out"), valid=valid)(plan)


softmax = _forward("softmax")
log_softmax = _forward("log_softmax")
softmax_backward = _backward("softmax_backward")
log_softmax_backward = _backward("log_softmax_backward")


def _case(op: str, shape: tuple[int, ...], dim: int = -1, dtype: torch.dtype = BF16) -> Case:
    name = f"{'x'.join(map(str, shape))} {SHORT_NAMES[dtype]}, dim {dim}"
    forward = getattr(torch, op.removesuffix("_backward"))

    def build() -> tuple[Tensor, int]:
        return random(*shape, dtype=dtype), dim

    if not op.endswith("_backward"):
        return Case(op, name, forward, build, lambda input, _: input.nbytes, NEAR_THE_FLOOR)
    return Case(
        op,
        name,
        lambda grad, output, dim, _: getattr(torch, f"_{op}_data")(grad, output, dim, grad.dtype),
        lambda: (random(*shape, dtype=dtype), forward(*build()), dim, dtype),
        lambda grad, *_: 2 * grad.nbytes,
        NEAR_THE_FLOOR,
    )


def _sample(
    op: str, rest: tuple[int, ...], dim: int = -1, dtype: torch.dtype = BF16
) -> Callable[[int], Case]:
    row_bytes = torch.Size(rest).numel() * dtype.itemsize
    return lambda size: _case(op, (max(1, size // row_bytes), *rest), dim, dtype)


# Attention scores, routers and vocabularies, forward and backward.
WORKLOADS = Workloads(
    benchmarks=[
        _case("softmax", (262144, 128), -1, FP32),
        _case("softmax", (64, 12, 197, 197), -1, FP16),
        _case("softmax", (32, 1024, 1024)),
        _case("softmax", (8192, 4096)),
        _case("softmax", (5000, 5001)),
        _case("softmax", (1024, 32000)),
        _case("softmax", (8, 151936), -1, FP32),
        _case("softmax", (512, 128256)),
        _case("softmax", (32, 21, 65536), 1, FP32),
        _case("softmax", (4096, 8192), 0),
        _case("log_softmax", (2048, 128256), -1, FP32),
        _case("log_softmax", (1000, 151936)),
        _case("log_softmax", (2048, 50257), -1, FP32),
        _case("softmax_backward", (32, 1024, 1024)),
        _case("softmax_backward", (8192, 4096), -1, FP32),
        _case("log_softmax_backward", (2048, 128256), -1, FP32),
        _case("log_softmax_backward", (2048, 50257)),
    ],
    samples=[
        _sample("softmax", (96,)),
        _sample("softmax_backward", (384,), -1, FP32),
        _sample("softmax", (1536,)),
        _sample("log_softmax", (6144,), -1, FP32),
        _sample("softmax", (100352,)),
        _sample("log_softmax", (65537,), -1, FP32),
        _sample("log_softmax_backward", (100352,), -1, FP32),
        _sample("softmax", (10, 1536), 1),
        _sample("log_softmax", (600, 640), 1, FP32),
        _sample("softmax", (12, 6), 1, FP32),
    ],
    small=[_case("softmax", (1, 128), -1, FP32), _case("softmax", (32, 1, 300))],
    growing=lambda n: _case("softmax", (8, n)),
    edges=edges_of_rows("softmax", lambda x: x.softmax(1)),
)
