"""The step of `torch.optim.AdamW` and `Adam` under `fused=True`, in one launch."""

from __future__ import annotations

from functools import partial
from itertools import count
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.libdevice import libdevice
from opreg.blocks.rows.tiles import my_tasks
from opreg.core.language import jit, tl
from opreg.core.op import Bound, Op, Target
from opreg.core.plan import TABLE, Decline, Plan, TensorSpec
from opreg.core.values import positive
from opreg.operators.optim.lists import (
    FALLS_BACK_ON,
    SETTINGS,
    block_at,
    chunk_of,
    chunks_of,
    is_in_vectors,
    parameters,
    within,
)
from opreg.runtime.samples import BF16, FP32, SHORT_NAMES, Case, Goal, Workloads

LANE_BYTES = 96  # of a core's buffer
SCALAR_BLOCK = tl.constexpr(256)  # where vectors cannot be used, which would cost registers


# fmt: off
@jit
def _update(
    params: tl.tensor, grads: tl.tensor, means: tl.tensor, squares: tl.tensor, peaks: tl.tensor,
    start: tl.tensor, size: tl.tensor, scale: tl.tensor, sign: tl.tensor, decay: tl.tensor,
    beta1: tl.tensor, rest1: tl.tensor, beta2: tl.tensor, rest2: tl.tensor,
    step_size: tl.tensor, correction: tl.tensor, eps: tl.tensor,
    TYPE: tl.constexpr, DECAYS: tl.constexpr, AMSGRAD: tl.constexpr, SCALED: tl.constexpr,
    BLOCK: tl.constexpr, VECTORS: tl.constexpr,
) -> None:
    for done in range(0, size, BLOCK):
        inside = within(size - done, BLOCK, VECTORS)
        at_param = block_at(params, start + done, TYPE, BLOCK, VECTORS)
        at_grad = block_at(grads, start + done, TYPE, BLOCK, VECTORS)
        at_mean = block_at(means, start + done, TYPE, BLOCK, VECTORS)
        at_square = block_at(squares, start + done, TYPE, BLOCK, VECTORS)
        param = tl.load(at_param, inside).to(tl.float32)
        grad = tl.load(at_grad, inside).to(tl.float32)
        mean = tl.load(at_mean, inside).to(tl.float32)
        square = tl.load(at_square, inside).to(tl.float32)
        if AMSGRAD:
            at_peak = block_at(peaks, start + done, TYPE, BLOCK, VECTORS)
            peak = tl.load(at_peak, inside).to(tl.float32)
        if SCALED:
            grad /= scale
            tl.store(at_grad, grad.to(TYPE), inside)
        grad *= sign
        if DECAYS == "parameter":
            param -= decay * param
        elif DECAYS == "gradient":
            grad += decay * param
        mean = beta1 * mean + rest1 * grad
        square = beta2 * square + rest2 * grad * grad
        tl.store(at_mean, mean.to(TYPE), inside)
        tl.store(at_square, square.to(TYPE), inside)
        if AMSGRAD:
            square = tl.where(peak < square, square, peak)
            tl.store(at_peak, square.to(TYPE), inside)
        param -= step_size * mean / (tl.sqrt_rn(square) * correction + eps)
        tl.store(at_param, param.to(TYPE), inside)


@jit
def _correction(rest: tl.tensor, step: tl.tensor) -> tl.tensor:
    """`1 - (1 - rest) ** step`, without the cancellation that early steps would have."""
    return -libdevice.expm1(step * libdevice.log1p(tl.zeros([1], tl.float32) - rest))


@jit
def adam_kernel(
    table: tl.tensor, rate: tl.tensor, grad_scale: tl.tensor, found_inf: tl.tensor,
    tasks: tl.tensor, count: tl.tensor, depth: tl.tensor, lr: tl.tensor,
    beta1: tl.tensor, rest1: tl.tensor, beta2: tl.tensor, rest2: tl.tensor,
    weight_decay: tl.tensor, eps: tl.tensor, sign: tl.tensor,
    TYPE: tl.constexpr, DECAYS: tl.constexpr, AMSGRAD: tl.constexpr,
    HAS_RATE: tl.constexpr, SCALED: tl.constexpr, MAY_SKIP: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    """A `rest` is `1 - beta`, which fp32 could not work out precisely."""
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    if HAS_RATE:
        lr = tl.load(rate)
    scale = tl.load(grad_scale) if SCALED else lr
    decay = weight_decay * lr if DECAYS == "parameter" else weight_decay
    for task in range(first_task, end_task, stride):
        tensor, start, size = chunk_of(task, table + (5 + AMSGRAD) * count, count, depth, CHUNK)
        if MAY_SKIP:
            size = tl.where(tl.load(found_inf) == 1, 0, size)
        row = table + tensor
        params, grads = tl.load(row), tl.load(row + count)
        means, squares = tl.load(row + 2 * count), tl.load(row + 3 * count)
        peaks = tl.load(row + (3 + AMSGRAD) * count)
        step = tl.load(tl.load(row + (4 + AMSGRAD) * count).to(tl.pointer_type(tl.float32)))
        step_size, correction = lr / _correction(rest1, step), tl.rsqrt(_correction(rest2, step))
        if True if LOOPS else is_in_vectors(params | grads | means | squares | peaks, size):
            _update(
                params, grads, means, squares, peaks, start, size, scale, sign, decay,
                beta1, rest1, beta2, rest2, step_size, correction, eps,
                TYPE, DECAYS, AMSGRAD, SCALED, BLOCK, not LOOPS,
            )
        else:
            _update(
                params, grads, means, squares, peaks, start, size, scale, sign, decay,
                beta1, rest1, beta2, rest2, step_size, correction, eps,
                TYPE, DECAYS, AMSGRAD, SCALED, SCALAR_BLOCK, False,
            )
# fmt: on


def _all_positive(tensors: list[Tensor], arguments: Any) -> None:
    for tensor in tensors:
        positive(tensor, arguments)


def _adam(name: str, decays: str) -> Op:
    def plan(
        target: Target,
        params: list[TensorSpec],
        grads: list[TensorSpec],
        exp_avgs: list[TensorSpec],
        exp_avg_sqs: list[TensorSpec],
        max_exp_avg_sqs: list[TensorSpec],
        state_steps: list[TensorSpec],
        *,
        lr: float | TensorSpec,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: TensorSpec | None = None,
        found_inf: TensorSpec | None = None,
        inplace: bool = True,
    ) -> Plan:
        lists = [params, grads, exp_avgs, exp_avg_sqs, *[max_exp_avg_sqs] * amsgrad]
        chunks = chunks_of(target, LANE_BYTES, *lists)
        if len(state_steps) != len(params) or (max_exp_avg_sqs and not amsgrad):
            raise Decline("the lists differ in length")
        given = [lr if isinstance(lr, TensorSpec) else None, grad_scale, found_inf]
        numbers = [*state_steps, *filter(None, given)]
        if any([each.dtype != torch.float32 or each.numel != 1 for each in numbers]):
            raise Decline("a step, the rate or a scale is not one fp32 number")
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise Decline("a beta is out of range")
        updates = len(lists) * len(params)
        if not chunks.tasks:
            return Plan(params[0], updates=updates)
        positions = count(updates + len(params))
        rate = 0.0 if isinstance(lr, TensorSpec) else lr
        launch = chunks.launch(
            adam_kernel,
            [(next(positions) if each else TABLE, torch.float32) for each in given],
            (rate, beta1, 1 - beta1, beta2, 1 - beta2, weight_decay, eps, 1.0 - 2 * maximize),
            TYPE=params[0].dtype,
            DECAYS=decays if weight_decay else "nothing",
            AMSGRAD=int(amsgrad),
            **dict(zip(("HAS_RATE", "SCALED", "MAY_SKIP"), map(bool, given))),
        )
        size = len(lists) * sum(chunks.lengths) * params[0].dtype.itemsize
        table = chunks.table(range(updates + len(params)))
        return Plan(params[0], (launch,), "any", size, table, updates=updates)

    return Op(
        name,
        plan,
        settings=SETTINGS,
        overloads=(f"_fused_{name}_", f"_fused_{name}_.tensor_lr"),
        family="adam",
        bound=Bound.REDUCE,
        falls_back_on=f"a learning rate that is a tensor on the host; {FALLS_BACK_ON}",
        valid=dict.fromkeys(("exp_avg_sqs", "max_exp_avg_sqs", "state_steps"), _all_positive),
    )


ADAMW, ADAM = _adam("adamw", "parameter"), _adam("adam", "gradient")

_OPTIONS: dict[str, Any] = {
    "lr": 1e-2,
    "beta1": 0.9,
    "beta2": 0.95,
    "weight_decay": 0.1,
    "eps": 1e-8,
}
_OPTIONS |= {"amsgrad": False, "maximize": False}


def _ends(params: list[Tensor]) -> list[Tensor]:
    """Judging a result takes several more steps in fp64, so only a few are compared."""
    return params[:3] + params[-2:]


def _stepping(name: str, *lists: list[Tensor]) -> list[Tensor]:
    getattr(torch.ops.aten, f"_fused_{name}_").default(*lists, **_OPTIONS)
    return _ends(lists[0])


def step(layers: int, hidden: int, dtype: torch.dtype = BF16, op: str = "adamw") -> Case:
    def build() -> tuple[Any, ...]:
        params, grads, means, roots = [parameters(layers, hidden, dtype) for _ in range(4)]
        squares, steps = [each.square_() for each in roots], [torch.full((), 9.0) for _ in params]
        return params, grads, means, squares, [], steps

    return Case(
        op,
        f"{layers} layers of {hidden}, {SHORT_NAMES[dtype]}",
        partial(_stepping, op),
        build,
        lambda params, *_: 7 * sum(each.nbytes for each in params),  # 4 read and 3 written
        Goal(1.15),
        keywords=_OPTIONS,
        inplace=True,
        compared=_ends,
    )


WORKLOADS = Workloads(
    benchmarks=[step(24, 1024), step(24, 1024, FP32), step(12, 512, FP32)],
    samples=[
        lambda size: step(2, isqrt(size // 2**11) * 4 + 4),
        lambda size: step(2, isqrt(size // 2**12) * 4 + 4, FP32, "adam"),
    ],
    small=[step(24, 16)],
    growing=lambda n: step(1, 4 * n),
)
