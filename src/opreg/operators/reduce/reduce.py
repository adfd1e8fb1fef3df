"""sum, mean, any, all, and the greatest or least values and their places, over any dims."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch

from opreg.blocks.rows.fold import Fold, Operand, fold_launches, rows_of
from opreg.blocks.rows.layout import (
    CLASSES,
    FLOATS,
    HALVES,
    INTEGERS,
    NARROW,
    SETTINGS,
    is_wide,
    require,
    summed_type,
)
from opreg.blocks.scratch import need_room
from opreg.core.chain import chained
from opreg.core.device import BARE_TYPES, follows_cpu
from opreg.core.geometry import Dim, dense_strides, merge_dims, wrap_dim
from opreg.core.op import Bound, Op, Target, op
from opreg.core.plan import OUT, Decline, Plan, TensorSpec, destination, extra
from opreg.runtime.edges import (
    edges_of_rows,
)
from opreg.runtime.samples import (
    BF16,
    FP16,
    FP32,
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    THRICE_EAGER_AND_AHEAD,
    Case,
    Goal,
    Workloads,
    random,
    sector_bytes,
)

Dims = Sequence[int] | None

NARROW_BYTES = 1024  # in a batch: a GPU reads so few sooner than it can start their program


def _plan(
    target: Target,
    kind: str,
    input: TensorSpec,
    dims: Dims,
    keepdim: bool,
    term: torch.dtype,
    out: TensorSpec | None,
    least: bool = False,
    with_values: bool = False,
) -> Plan:
    require(input, FLOATS + INTEGERS)
    if target.invariant and not term.is_floating_point and input.device.type not in BARE_TYPES:
        raise Decline("integers have one sum in any order")
    rank = len(input.shape)
    gone = {wrap_dim(dim, input) for dim in dims} if dims else set(range(rank))
    if dims and len(gone) < len(dims):
        raise Decline("a dim appears twice")
    shape = tuple(
        1 if dim in gone else size
        for dim, size in enumerate(input.shape)
        if keepdim or dim not in gone
    )
    dtype = torch.int64 if kind == "place" and not with_values else term
    if term == torch.bool and input.dtype == torch.uint8:  # as `any` and `all` keep it
        dtype = torch.uint8
    if out is not None and out.dtype != dtype:
        raise Decline("out has another dtype than the result")
    result = destination(TensorSpec(shape, dense_strides(shape), dtype, input.device, 0, True), out)

    kept: list[Dim] = []
    folded: list[Dim] = []
    result_strides = list(result.strides)
    for dim in reversed(range(rank)):
        stride = result_strides.pop() if keepdim or dim not in gone else 0
        if dim in gone:
            folded.append((input.shape[dim], (input.strides[dim], 0)))
        else:
            kept.append((input.shape[dim], (input.strides[dim], stride)))
    if kind == "place":  # counts in the order of the dims
        folded = merge_dims(folded)
    elif target.invariant:  # one dim after another, as which of them merge depends on the strides
        folded = [dim for dim in folded if dim[0] > 1]
    else:
        folded = merge_dims(sorted(folded, key=lambda dim: dim[1]))
        folded.sort(key=lambda dim: -dim[0])  # the longest first leaves the fewest partial results
    folded = folded or [(1, (1, 0))]

    itemsize = input.dtype.itemsize
    shape_class = rows_of(folded, kept).class_with(max(NARROW, NARROW_BYTES // itemsize + 1))
    fold = Fold(kind, term, prod(size for size, _ in folded), is_wide(input, result), least)
    extras: list[TensorSpec | None] = [result._replace(dtype=torch.int64)] * with_values
    operands = Operand(input, 0), Operand(result, OUT, extra(0) if with_values else None)
    config = target.config(shape_class)
    launches = fold_launches(target, config, fold, *operands, folded, kept, extras)
    need_room(extras[with_values:])
    size = input.numel * itemsize
    launches = chained(target, launches)
    return Plan(result, launches, shape_class, size, None, tuple(extras), int(with_values))


_reduction = partial(
    op,
    family="reduce",
    bound=Bound.REDUCE,
    classes=CLASSES,
    settings=SETTINGS,
    falls_back_on="empty inputs; rows along more than three dims that do not merge",
)


@_reduction("sum", overloads=("sum.dim_IntList", "sum.IntList_out"), invariant=True)
def plan_sum(
    target: Target,
    input: TensorSpec,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: TensorSpec | None = None,
) -> Plan:
    return _plan(target, "sum", input, dim, keepdim, summed_type(input, dtype), out)


@_reduction("mean", overloads=("mean.dim", "mean.out"), invariant=True)
def plan_mean(
    target: Target,
    input: TensorSpec,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: TensorSpec | None = None,
) -> Plan:
    if (dtype or input.dtype) not in FLOATS:
        raise Decline("the result is not a real floating-point tensor")
    if follows_cpu(input.device) and dtype in HALVES and dtype != input.dtype:
        raise Decline("on the CPU, PyTorch does not round the terms to dtype")
    return _plan(target, "mean", input, dim, keepdim, dtype or input.dtype, out)


@_reduction("amax", overloads=("amax", "amax.out"), matches="values")
def plan_amax(
    target: Target,
    input: TensorSpec,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    out: TensorSpec | None = None,
) -> Plan:
    return _plan(target, "extreme", input, dim, keepdim, input.dtype, out)


@_reduction("amin", overloads=("amin", "amin.out"), matches="values")
def plan_amin(
    target: Target,
    input: TensorSpec,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    out: TensorSpec | None = None,
) -> Plan:
    return _plan(target, "extreme", input, dim, keepdim, input.dtype, out, least=True)


@_reduction("argmax", overloads=("argmax", "argmax.out"), matches="bits")
def plan_argmax(
    target: Target,
    input: TensorSpec,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    out: TensorSpec | None = None,
) -> Plan:
    return _plan_place(target, input, dim, keepdim, out, least=False)


@_reduction("argmin", overloads=("argmin", "argmin.out"), matches="bits")
def plan_argmin(
    target: Target,
    input: TensorSpec,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    out: TensorSpec | None = None,
) -> Plan:
    return _plan_place(target, input, dim, keepdim, out, least=True)


def _plan_place(
    target: Target,
    input: TensorSpec,
    dim: int | None,
    keepdim: bool,
    out: TensorSpec | None,
    least: bool,
) -> Plan:
    if input.dtype == torch.bool:
        raise Decline("no kernel for torch.bool")
    dims = None if dim is None else [dim]
    return _plan(target, "place", input, dims, keepdim, input.dtype, out, least)


def _extreme(name: str, least: bool) -> Op:
    def plan(
        target: Target, input: TensorSpec, dim: int | None = None, keepdim: bool = False
    ) -> Plan:
        if dim is None:
            return _plan(target, "extreme", input, None, False, input.dtype, None, least)
        return _plan(target, "place", input, [dim], keepdim, input.dtype, None, least, True)

    return _reduction(name, overloads=(name, f"{name}.dim"), matches="values")(plan)


def _truth(name: str, least: bool) -> Op:
    def plan(
        target: Target,
        input: TensorSpec,
        dim: int | Dims = None,
        keepdim: bool = False,
        *,
        out: TensorSpec | None = None,
    ) -> Plan:
        dims = [dim] if isinstance(dim, int) else dim
        if dims is not None and not dims:
            raise Decline("no dim is reduced")
        return _plan(target, "extreme", input, dims, keepdim, torch.bool, out, least)

    forms = ("", ".dim", ".dims", ".out", ".dims_out", ".all_out")
    return _reduction(name, overloads=tuple(name + each for each in forms), matches="bits")(plan)


MAX, MIN = _extreme("max", least=False), _extreme("min", least=True)
ANY, ALL = _truth("any", least=False), _truth("all", least=True)


def reduction(
    op: str,
    shape: tuple[int, ...],
    dim: int | list[int] | None,
    dtype: torch.dtype = BF16,
    goal: Goal = NEAR_THE_FLOOR,
) -> Case:
    dims = [dim] if isinstance(dim, int) and op in ("sum", "mean", "amax", "amin") else dim
    over = "all dims" if dim is None else f"dim {dim}"
    name = f"{'x'.join(map(str, shape))} {SHORT_NAMES[dtype]}, {over}"
    return Case(
        op,
        name,
        getattr(torch, op),
        lambda: (random(*shape, dtype=dtype), dims),
        lambda input, _: sector_bytes(input),
        goal,
    )


def _sample(
    op: str, rest: tuple[int, ...], dim: int, dtype: torch.dtype = BF16
) -> Callable[[int], Case]:
    row_bytes = torch.Size(rest).numel() * dtype.itemsize
    return lambda size: reduction(op, (max(1, size // row_bytes), *rest), dim, dtype)


greedy = partial(reduction, "argmax", dim=-1, goal=THRICE_EAGER_AND_AHEAD)


# Means over the hidden dim, sums over experts and tokens, and greedy decoding.
WORKLOADS = Workloads(
    benchmarks=[
        reduction("mean", (16384, 2048), -1, FP32),
        reduction("mean", (4096, 32, 128), -1, FP32),
        reduction("mean", (9000, 5120), -1),
        reduction("sum", (1000000, 64), -1),
        reduction("sum", (20000, 2881), -1, FP16),
        reduction("sum", (8192, 8, 2048), 1),
        reduction("sum", (16384, 2, 4096), 1),
        reduction("sum", (16384, 4096), 0),
        reduction("sum", (30001, 768), 0, FP32),
        reduction("sum", (16, 1000, 2880), 1),
        reduction("sum", (128, 256, 28, 28), [0, 2, 3], FP32),
        reduction("sum", (8192, 8192), None),
        reduction("amax", (16384, 4096), -1),
        reduction("amin", (8192, 7168), 0),
        reduction("argmax", (65536, 1000), -1),
        reduction("argmin", (8192, 4096), 0, FP32),
        greedy((1, 151936), dtype=FP32),
        greedy((32, 128256), dtype=FP32),
        greedy((64, 128256)),
        greedy((1024, 50257)),
    ],
    samples=[
        _sample("sum", (96,), -1),
        _sample("mean", (384,), -1, FP32),
        _sample("mean", (3072,), -1, FP32),
        _sample("amax", (6144,), -1),
        _sample("argmax", (100352,), -1),
        _sample("sum", (65537,), -1, FP32),
        _sample("sum", (4, 3072), 1),
        _sample("amin", (10, 1536), 1),
        _sample("sum", (3072,), 0),
        _sample("argmin", (300, 640), 1, FP32),
        _sample("sum", (12, 6), 1, FP32),
        *[_sample(op, (1000,), -1) for op in ("max", "min", "any", "all")],
    ],
    small=[reduction("mean", (1, 2048), -1, FP32), reduction("sum", (1, 8, 2048), 1)],
    growing=lambda n: reduction("sum", (n, 64), -1),
    edges=[
        *edges_of_rows("sum", lambda x: x.sum(1)),
        *edges_of_rows("argmax", lambda x: x.argmax(1)),
    ],
)
