"""The indexing ops. Each says how its arguments pair up, and leaves the rest to `planner`."""

from __future__ import annotations

from functools import partial
from math import isfinite

import torch

from opreg.core.geometry import dense_like, is_integer, wrap_dim
from opreg.core.op import Bound, Target, op
from opreg.core.plan import OUT, Decline, Plan, TensorSpec
from opreg.core.values import along, below, distinct, fill_distinct
from opreg.operators.index import races
from opreg.operators.index.access import (
    Access,
    Operand,
    Subscript,
    by_elements,
    by_slices,
    dims_of,
    pick_along,
    sliced_shape,
    updated,
    written,
)
from opreg.operators.index.planner import CLASSES, SETTINGS, add, put, take
from opreg.operators.index.subscripts import fill_subscript

indexing = partial(op, family="indexing", classes=CLASSES, settings=SETTINGS, bound=Bound.LOOK_UP)


@indexing(
    "index_select",
    overloads=("index_select", "index_select.out"),
    aliases=("embedding",),
    matches="bits",
    bound=Bound.SELECT,
    falls_back_on="empty results",
    valid={"index": below(along)},
)
def index_select(
    target: Target, input: TensorSpec, dim: int, index: TensorSpec, *, out: TensorSpec | None = None
) -> Plan:
    dim = wrap_dim(dim, input)
    result = written(dense_like(input, sliced_shape(input, dim, index)), out)
    return take(target, by_slices(Operand(0, input), dim, Operand(1, index), result))


@indexing(
    "index",
    overloads=("index.Tensor", "index.Tensor_out"),
    matches="bits",
    bound=Bound.SELECT,
    falls_back_on="masks, indices on the CPU, empty results",
    valid={"indices": fill_subscript},
)
def index(
    target: Target,
    input: TensorSpec,
    indices: list[TensorSpec | None],
    *,
    out: TensorSpec | None = None,
) -> Plan:
    subscript = Subscript(input, indices)
    result = TensorSpec(subscript.shape, subscript.result_strides(), input.dtype, input.device)
    result = target.device.new_result("index", result)
    return take(target, subscript.access(Operand(0, input), written(result, out)))


@indexing(
    "index_put",
    overloads=("_index_put_impl_",),
    ambiguous=races.of_index_put,
    falls_back_on="masks, indices or values on the CPU, deterministic writes",
    valid={"indices": fill_subscript},
)
def index_put(
    target: Target,
    input: TensorSpec,
    indices: list[TensorSpec | None],
    values: TensorSpec,
    accumulate: bool = False,
    unsafe: bool = False,
    *,
    inplace: bool = True,
) -> Plan:
    subscript, table = Subscript(input, indices), updated(input, None, inplace=True)
    access = subscript.access(table, Operand(1 + len(subscript.picks), values))
    if accumulate:  # on a GPU, PyTorch's result never varies from run to run
        return add(target, access, table, in_order=True)
    _refuse_races()
    return put(target, access, table)


@indexing(
    "index_copy",
    overloads=("index_copy", "index_copy_", "index_copy.out"),
    matches="values",
    bound=Bound.UPDATE,
    ambiguous=races.of_index_copy,
    falls_back_on="deterministic mode",
    valid={"index": distinct(along)},
)
def index_copy(
    target: Target,
    input: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    *,
    out: TensorSpec | None = None,
    inplace: bool = False,
) -> Plan:
    if index.dtype != torch.int64:
        raise Decline("index is not int64")
    _refuse_races()
    table, before = _table_and_input(input, out, inplace)
    access = by_slices(table, wrap_dim(dim, input), Operand(1, index), Operand(2, source))
    return put(target, access, before)


@indexing(
    "index_add",
    overloads=("index_add", "index_add_", "index_add.out"),
    invariant=True,
    bound=Bound.UPDATE,
    falls_back_on="bool and complex tensors",
    valid={"index": below(along)},
)
def index_add(
    target: Target,
    input: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    *,
    alpha: float = 1,
    out: TensorSpec | None = None,
    inplace: bool = False,
) -> Plan:
    if alpha != 1 or not is_integer(alpha):
        _check_scalar(alpha, input.dtype)
    table, before = _table_and_input(input, out, inplace)
    access = by_slices(table, wrap_dim(dim, input), Operand(1, index), Operand(2, source))
    return add(target, access, before, _is_in_order(target), alpha)


@indexing(
    "scatter",
    overloads=(
        *("scatter.src", "scatter_.src", "scatter.src_out"),
        *("scatter.value", "scatter_.value", "scatter.value_out"),
    ),
    matches="values",
    bound=Bound.UPDATE,
    ambiguous=races.of_scatter,
    falls_back_on="`reduce=`, a tensor `src` in deterministic mode",
    valid={"index": lambda index, a: fill_distinct(index, along(a), a.dim)},
)
def scatter(
    target: Target,
    input: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: TensorSpec | float,
    *,
    out: TensorSpec | None = None,
    inplace: bool = False,
) -> Plan:
    table, before = _table_and_input(input, out, inplace)
    dim, picks = wrap_dim(dim, input), Operand(1, index)
    if isinstance(src, TensorSpec):
        _refuse_races()
        return put(target, by_elements(table, dim, picks, Operand(2, src)), before)
    if src not in (0, 1) or type(src) is complex:
        _check_scalar(src, input.dtype)
    unread = TensorSpec(index.shape, (0,) * len(index.shape), input.dtype, input.device)
    return put(target, by_elements(table, dim, picks, Operand(OUT, unread)), before, src)


@indexing(
    "scatter_add",
    overloads=("scatter_add", "scatter_add_", "scatter_add.out"),
    invariant=True,
    bound=Bound.UPDATE,
    falls_back_on="bool and complex tensors",
    valid={"index": below(along)},
)
def scatter_add(
    target: Target,
    input: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: TensorSpec,
    *,
    out: TensorSpec | None = None,
    inplace: bool = False,
) -> Plan:
    table, before = _table_and_input(input, out, inplace)
    access = by_elements(table, wrap_dim(dim, input), Operand(1, index), Operand(2, src))
    return add(target, access, before, _is_in_order(target))


@indexing(
    "embedding_dense_backward",
    overloads=("embedding_dense_backward",),
    aliases=("embedding_backward",),
    falls_back_on="`scale_grad_by_freq`",
    valid={"indices": below(lambda a: a.num_weights)},
)
def embedding_dense_backward(
    target: Target,
    grad: TensorSpec,
    indices: TensorSpec,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> Plan:
    if scale_grad_by_freq:
        raise Decline("scale_grad_by_freq is set")
    if not grad.shape or grad.shape[:-1] != indices.shape or not grad.dtype.is_floating_point:
        raise Decline("grad is not a row of floats for each index")
    if num_weights < 0 or not -1 <= padding_idx < num_weights:
        raise Decline("num_weights or padding_idx is out of range")
    table = Operand(OUT, dense_like(grad, (num_weights, grad.shape[-1])))
    strides = (*[0] * len(indices.shape), 1), grad.strides, (*indices.strides, 0)
    pick = pick_along(table.spec, 0, Operand(1, indices))
    access = Access(table, Operand(0, grad), [pick], dims_of(grad.shape, *strides))
    return add(target, access, None, in_order=True, skip=padding_idx)


def _table_and_input(
    input: TensorSpec, out: TensorSpec | None, inplace: bool
) -> tuple[Operand, Operand]:
    table = updated(input, out, inplace)
    return table, table if inplace else Operand(0, input)


def _is_in_order(target: Target) -> bool:
    return target.invariant or torch.are_deterministic_algorithms_enabled()


def _refuse_races() -> None:
    if torch.are_deterministic_algorithms_enabled():
        raise Decline("in deterministic mode, PyTorch settles which of two writes is kept")


def _check_scalar(value: complex, dtype: torch.dtype) -> None:
    """Decline a scalar that `dtype` cannot hold. What PyTorch makes of one varies by device."""
    if isinstance(value, complex) or dtype.is_complex:
        fits = dtype.is_complex
    elif dtype.is_floating_point:
        fits = torch.finfo(dtype).min <= value <= torch.finfo(dtype).max or not isfinite(value)
    elif dtype == torch.bool:
        fits = True
    else:
        fits = is_integer(value) and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    if not fits or (type(value) is bool and dtype != torch.bool):
        raise Decline(f"the scalar is not a {dtype}")
