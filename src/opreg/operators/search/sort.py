"""sort, along any dim. It is always stable."""

from __future__ import annotations

from typing import Any

import torch

from opreg.blocks.ranking import sort_launches
from opreg.blocks.rows.layout import FLOATS, INTEGERS
from opreg.blocks.strided import MANY_DIMS, SETTINGS, need_dtype, new_like
from opreg.core.geometry import wrap_dim
from opreg.core.op import Bound, Target, op
from opreg.core.plan import Plan, TensorSpec
from opreg.runtime.edges import edges_of_rows
from opreg.runtime.samples import FP32, random, samples


def _with_natives_zeros(
    ours: list[torch.Tensor], native: list[torch.Tensor], *_: Any
) -> list[torch.Tensor]:
    """Where PyTorch's sort is not stable, tied zeros may differ in sign."""
    return [torch.where(ours[0] == native[0], native[0], ours[0]), *ours[1:]]


@op(
    "sort",
    overloads=("sort.stable",),
    aliases=("argsort",),
    settings=SETTINGS,
    matches="values",
    ambiguous=_with_natives_zeros,
    bound=Bound.REDUCE,
    falls_back_on=MANY_DIMS,
)
def plan_sort(
    target: Target,
    input: TensorSpec,
    *,
    stable: bool | None = False,
    dim: int = -1,
    descending: bool = False,
) -> Plan:
    need_dtype(input, FLOATS + INTEGERS)
    dim = wrap_dim(dim, input)
    values, indices = new_like(input, input.dtype), new_like(input, torch.int64)
    extras, launches = [indices], []
    if input.numel:
        launches = sort_launches(target, input, dim, descending, values, indices, extras)
    size = input.numel * input.dtype.itemsize
    return Plan(values, tuple(launches), "any", size, extras=tuple(extras), returned=1)


def _stably(input: torch.Tensor) -> Any:
    return torch.sort(input, stable=True)


@samples(plan_sort, bench=[(8, 128256)], eager=_stably, edges=edges_of_rows("sort", _stably))
def logits(rows: int, vocabulary: int = 1500, dtype: torch.dtype = FP32) -> tuple[Any, ...]:
    return (random(rows, vocabulary, dtype=dtype),)
