"""Reductions and scans that have no kernel, and the calls that the kernels decline."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from opreg.core.plan import Decline
from opreg.runtime.bare.rules.table import rule

Dims = list[int] | tuple[int, ...] | int | None


def _over_rows(reduce: Callable[[Tensor], Tensor], input: Tensor, dim: Dims, keep: bool) -> Tensor:
    """`reduce` gets a contiguous matrix, with a row for each element of the result."""
    dims = [dim] if isinstance(dim, int) else dim or range(input.dim())
    shape = torch.empty_like(input, device="meta").sum(tuple(dims), keep).shape  # checks them too
    dims = [each % input.dim() for each in dims if input.dim()]
    moved = input.movedim(dims, tuple(range(-len(dims), 0)))
    rows = moved.reshape(prod(shape), prod(input.shape[each] for each in dims))
    return reduce(rows.contiguous()).view(shape)


def _summed_type(input: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (input.dtype if input.is_floating_point() or input.is_complex() else torch.long)


def _widened(input: Tensor) -> Tensor:
    return input.float() if input.is_floating_point() and input.itemsize < 4 else input


@rule("sum.dim_IntList")
def sum_(input: Tensor, dim: Dims, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    def total(rows: Tensor) -> Tensor:
        return rows.sum(1, dtype=rows.dtype) if rows.numel() else rows.new_zeros(len(rows))

    return _over_rows(total, input.to(_summed_type(input, dtype)), dim, keepdim)


@rule("amax")
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _over_rows(lambda rows: rows.amax(1), input, dim, keepdim)


@rule("amin")
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _over_rows(lambda rows: rows.amin(1), input, dim, keepdim)


@rule("prod", "prod.dim_int")
def product(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    def by_halves(rows: Tensor) -> Tensor:
        while rows.shape[1] != 1:
            if rows.shape[1] % 2 or not rows.shape[1]:
                rows = torch.cat([rows, rows.new_ones(len(rows), 1)], 1)
            else:
                rows = torch.mul(*rows.chunk(2, 1))
        return rows

    dtype = _summed_type(input, dtype)
    return _over_rows(by_halves, _widened(input.to(dtype)), dim, keepdim).to(dtype)


@rule("var_mean.correction")
def var_mean(
    input: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    if not input.is_floating_point():
        raise Decline(f"the variance of {input.dtype} is not supported")
    wide = _widened(input)
    mean = wide.mean(dim, True)
    squares = (wide - mean).square().sum(dim, keepdim)
    count = input.numel() // max(1, squares.numel()) - (1 if correction is None else correction)
    return (squares / max(0, count)).to(input.dtype), mean.view(squares.shape).to(input.dtype)


@rule("var.correction")
def var(input: Tensor, dim: Dims = None, **options: Any) -> Tensor:
    return var_mean(input, dim, **options)[0]


def _scan(combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int) -> Tensor:
    """In as many steps as the length has bits. `combine` takes the earlier elements first."""
    result, reach = torch.atleast_1d(input).transpose(dim, -1).clone(), 1
    while reach < result.shape[-1]:
        result[..., reach:] = combine(result[..., :-reach], result[..., reach:])
        reach *= 2
    return result.transpose(dim, -1).reshape(input.shape).contiguous()


@rule("cumprod")
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    dtype = _summed_type(input, dtype)
    return _scan(torch.mul, _widened(input.to(dtype)), dim).to(dtype)


@rule("_logcumsumexp")
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _scan(torch.logaddexp, _widened(input), dim).to(input.dtype)


@rule("topk")
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if not 0 <= k <= torch.atleast_1d(input).shape[dim]:
        raise RuntimeError("selected index k out of range")
    values, places = input.sort(dim=dim, descending=largest, stable=True)
    if not input.dim():
        return values, places
    return values.narrow(dim, 0, k).contiguous(), places.narrow(dim, 0, k).contiguous()


@rule("histc")
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The CPU, which the kernel is checked against, counts only floats."""
    if input.is_floating_point():
        raise Decline
    return input.float().histc(bins, min, max).to(input.dtype)


@rule("randperm.generator_out")
def randperm(n: int, *, generator: torch.Generator | None, out: Tensor) -> Tensor:
    keys = out.new_empty(n, dtype=torch.int64).random_(generator=generator)
    return out.resize_(n).copy_(keys.argsort())
