"""The two passes of `clip_grad_norm_`: the norm of each tensor of a list, and their scaling."""

from __future__ import annotations

from functools import partial
from math import inf, isqrt
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.rows.tiles import my_tasks
from opreg.blocks.strided import new
from opreg.core.chain import chained
from opreg.core.device import follows_cpu
from opreg.core.language import jit, tl
from opreg.core.op import Bound, Target, op
from opreg.core.plan import OUT, TABLE, Decline, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.operators.optim.lists import (
    FALLS_BACK_ON,
    FLOATS,
    SETTINGS,
    block_at,
    chunk_of,
    chunks_of,
    is_in_vectors,
    parameters,
    within,
)
from opreg.runtime.samples import BF16, FP32, SHORT_NAMES, Case, Goal, Workloads

LANE_BYTES = 40  # of a core's buffer
PARTIALS = 2048  # that are joined at once
NORMS = {1: "sum", 2: "squares", inf: "peak"}


# fmt: off
@jit
def _joined(total: tl.tensor, term: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == "peak":
        return tl.maximum(total, term, tl.PropagateNan.ALL)
    else:
        return total + term


@jit
def _folded(totals: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    total = tl.sum(totals, 0)
    if NORM == "peak":
        total = tl.where(total == total, tl.max(totals, 0), total)  # `tl.max` skips NaN
    return total


@jit
def _measure(
    address: tl.tensor, start: tl.tensor, size: tl.tensor,
    TYPE: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr, VECTORS: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros([BLOCK], tl.float32)
    for done in range(0, size, BLOCK):
        pointers = block_at(address, start + done, TYPE, BLOCK, VECTORS)
        x = tl.load(pointers, within(size - done, BLOCK, VECTORS), 0.0).to(tl.float32)
        totals = _joined(totals, x * x if NORM == "squares" else tl.abs(x), NORM)
    return _folded(totals, NORM)


@jit
def foreach_norm_kernel(
    table: tl.tensor, partials: tl.tensor, tasks: tl.tensor, count: tl.tensor, depth: tl.tensor,
    TYPE: tl.constexpr, NORM: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    for task in range(first_task, end_task, stride):
        tensor, start, size = chunk_of(task, table + 2 * count, count, depth, CHUNK)
        address = tl.load(table + tensor)
        if True if LOOPS else is_in_vectors(address, size):
            total = _measure(address, start, size, TYPE, NORM, BLOCK, not LOOPS)
        else:
            total = _measure(address, start, size, TYPE, NORM, BLOCK, False)
        tl.store(partials + task, total)


@jit
def foreach_norm_sum_kernel(
    table: tl.tensor, partials: tl.tensor, count: tl.tensor,
    RESULT: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for tensor in range(tl.program_id(0), count, tl.num_programs(0)):
        firsts = table + 3 * count + tensor
        first, end = tl.load(firsts).to(tl.int32), tl.load(firsts + 1).to(tl.int32)
        totals = tl.zeros([BLOCK], tl.float32)
        for start in range(first, end, BLOCK):
            task = start + tl.arange(0, BLOCK)
            totals = _joined(totals, tl.load(partials + task, task < end, 0.0), NORM)
        norm = tl.zeros([1], tl.float32) + _folded(totals, NORM)
        if NORM == "squares":
            norm = tl.sqrt_rn(norm)
        tl.store(block_at(tl.load(table + count + tensor), 0, RESULT, 1, False), norm.to(RESULT))


@jit
def _scale(
    address: tl.tensor, start: tl.tensor, size: tl.tensor, by: tl.tensor,
    TYPE: tl.constexpr, BLOCK: tl.constexpr, VECTORS: tl.constexpr,
) -> None:
    for done in range(0, size, BLOCK):
        pointers = block_at(address, start + done, TYPE, BLOCK, VECTORS)
        inside = within(size - done, BLOCK, VECTORS)
        tl.store(pointers, (tl.load(pointers, inside).to(tl.float32) * by).to(TYPE), inside)


@jit
def foreach_mul_kernel(
    table: tl.tensor, factor: tl.tensor, tasks: tl.tensor, count: tl.tensor, depth: tl.tensor,
    TYPE: tl.constexpr, FACTOR: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    by = tl.load(factor).to(tl.float32).to(FACTOR).to(tl.float32)
    first_task, end_task, stride = my_tasks(tasks, LOOPS)
    if by != 1:  # as it is whenever the gradients are short enough
        for task in range(first_task, end_task, stride):
            tensor, start, size = chunk_of(task, table + count, count, depth, CHUNK)
            address = tl.load(table + tensor)
            if True if LOOPS else is_in_vectors(address, size):
                _scale(address, start, size, by, TYPE, BLOCK, not LOOPS)
            else:
                _scale(address, start, size, by, TYPE, BLOCK, False)
# fmt: on


_of_lists = partial(op, family="clipping", settings=SETTINGS, bound=Bound.REDUCE)


@_of_lists(
    "foreach_norm",
    overloads=("_foreach_norm.Scalar",),
    falls_back_on=f"norms other than 1, 2 and infinity; {FALLS_BACK_ON}",
)
def plan_foreach_norm(
    target: Target, tensors: list[TensorSpec], ord: float = 2, dtype: torch.dtype | None = None
) -> Plan:
    chunks, first = chunks_of(target, LANE_BYTES, tensors), tensors[0]
    if ord not in NORMS or (ord == inf and 0 in chunks.lengths):
        raise Decline("the norm is not 1, 2 or that of infinity over some values")
    if dtype not in (None, first.dtype, torch.float32):
        raise Decline(f"no kernel gives a norm of {first.dtype} as {dtype}")
    count, norm = len(tensors), new(first, (), dtype or first.dtype)
    partials = new(first, (chunks.tasks,), torch.float32)
    at_partials = extra(count - 1)
    joining = {"RESULT": norm.dtype, "NORM": NORMS[ord], "BLOCK": min(PARTIALS, chunks.block)}
    launches = [
        chunks.launch(
            foreach_norm_kernel,
            [(at_partials, partials.dtype)],
            (),
            TYPE=first.dtype,
            NORM=NORMS[ord],
        ),
        task_launch(
            *(target, foreach_norm_sum_kernel, count, (TABLE, at_partials)),
            *((torch.int64, partials.dtype), (count,), joining, False),
        ),
    ]
    table = chunks.table([*range(count), OUT, *map(extra, range(count - 1))])
    extras, size = (*[norm] * (count - 1), partials), sum(chunks.lengths) * first.dtype.itemsize
    launches = launches if chunks.tasks else launches[1:]
    return Plan(norm, chained(target, launches), "any", size, table, extras, count - 1)


@_of_lists(
    "foreach_mul_",
    overloads=("_foreach_mul_.Tensor",),
    matches="ieee",
    falls_back_on=f"a factor on the host; {FALLS_BACK_ON}",
)
def plan_foreach_mul(
    target: Target, tensors: list[TensorSpec], factor: TensorSpec, *, inplace: bool = True
) -> Plan:
    chunks, first, count = chunks_of(target, LANE_BYTES, tensors), tensors[0], len(tensors)
    if factor.shape or factor.dtype not in FLOATS:
        raise Decline("the factor is not a 0-dim tensor of fp32, bf16 or fp16")
    if factor.dtype != first.dtype and not all([tensor.shape for tensor in tensors]):
        raise Decline("a 0-dim tensor would be promoted to the factor's dtype")
    plan = Plan(first, updates=count, counts_versions=True)
    if not chunks.tasks:
        return plan
    rounded_to = torch.float32 if follows_cpu(first.device) else first.dtype
    launch = chunks.launch(
        foreach_mul_kernel, [(count, factor.dtype)], (), TYPE=first.dtype, FACTOR=rounded_to
    )
    size = sum(chunks.lengths) * first.dtype.itemsize
    return plan._replace(launches=(launch,), size=size, table=chunks.table(range(count)))


def _bytes(tensors: list[Tensor], *_: Any) -> int:
    return sum(each.nbytes for each in tensors)


def norms(layers: int, hidden: int, dtype: torch.dtype = BF16) -> Case:
    name = f"{layers} layers of {hidden}, {SHORT_NAMES[dtype]}"
    function = torch.ops.aten._foreach_norm.Scalar
    return Case(
        "foreach_norm",
        name,
        function,
        lambda: (parameters(layers, hidden, dtype),),
        _bytes,
        Goal(1.15),
    )


def _scaled(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    torch.ops.aten._foreach_mul_.Tensor(tensors, factor)
    return tensors


def scaling(layers: int, hidden: int, dtype: torch.dtype = BF16) -> Case:
    return norms(layers, hidden, dtype)._replace(
        op="foreach_mul_",
        function=_scaled,
        build=lambda: (parameters(layers, hidden, dtype), torch.full((), 0.99, dtype=dtype)),
        bytes_read=lambda *args: 2 * _bytes(*args),
        inplace=True,
    )


WORKLOADS = Workloads(
    benchmarks=[case(24, 1024, dtype) for case in (norms, scaling) for dtype in (BF16, FP32)],
    samples=[
        lambda size: norms(2, isqrt(size // 2**11) * 4 + 4),
        lambda size: scaling(2, isqrt(size // 2**12) * 4 + 4, FP32),
    ],
    small=[norms(24, 16), scaling(24, 16)],
    growing=lambda n: norms(1, 4 * n),
)
