"""The planners of the grouped products.

Their references are made of other families' ops, so `fused.grouped` defines their functions.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.activations import activation_named
from opreg.blocks.division import magic
from opreg.blocks.row_tiles import need_dense
from opreg.core.geometry import cdiv, dense_like
from opreg.core.op import Bound, Op, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.core.values import Rule, scaled, spread
from opreg.operators.matmul.grouped import gated, kernels
from opreg.operators.matmul.grouped.bands import banded
from opreg.operators.matmul.operands import SETTINGS, Matrices, Stored, Tiling, need_floats

CLASSES = ("rows", "rows_back", "outer", "gated", "other")
MOST_ROWS = 2**26  # so that bands are counted in 32 bits, whatever `ends` holds


def _late(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(import_module("opreg.fused.grouped"), name)(*args)


def _skip_unused_rows(
    ours: list[Tensor], native: list[Tensor], a: Tensor, b: Tensor, ends: Tensor, *_: Any
) -> None:
    """Any values are right past the last group, so take native's."""
    if b.dim() == 3 and len(ends):
        used = int(ends[-1])
        for mine, theirs in zip(ours, native):
            mine[used:] = theirs[used:]


def _even_groups(ends: Tensor, a: SimpleNamespace) -> None:
    rows = len(a.sources) if hasattr(a, "sources") else len(a.a if a.b.dim() == 3 else a.b)
    ends.copy_(torch.arange(1, len(ends) + 1) * rows // max(len(ends), 1))


def _any_order(sources: Tensor, _: SimpleNamespace) -> None:
    sources.copy_(spread(len(sources), len(sources), sources))


def _inverse(slots: Tensor, a: SimpleNamespace) -> None:
    slots.copy_(a.sources.argsort().view(slots.shape))


def _gradient_call(
    _: Plan, x: TensorSpec, gate_up: TensorSpec, ends: TensorSpec, slots: TensorSpec, *rest: Any
) -> tuple[str, tuple[TensorSpec, ...]]:
    return "grouped_mm", (dense_like(x, (slots.numel, gate_up.shape[1])), gate_up, ends)


_FAMILY: dict[str, Any] = {
    "family": "grouped_mm",
    "classes": CLASSES,
    "settings": SETTINGS,
    "ambiguous": _skip_unused_rows,
    "reads_flags": True,
    "invariant": True,
}


def _grouped(
    name: str, valid: dict[str, Rule], **fields: Any
) -> Callable[[Callable[..., Plan]], Op]:
    return op(
        name,
        function=_late(name),
        reference=_late(f"{name}_natively"),
        valid={"ends": _even_groups, **valid},
        **_FAMILY,
        **fields,
    )


def _rows(tensor: TensorSpec) -> Stored:
    return Matrices.of(tensor).stored(may_flip=False)


def _need_groups(a: TensorSpec, b: TensorSpec, ends: TensorSpec, rank: int = 3) -> None:
    need_floats(a, b)
    need_dense(ends, 1, (torch.int32,))
    if (len(a.shape), len(b.shape)) != (2, rank) or (rank == 3 and b.shape[0] != ends.shape[0]):
        raise Decline("the shapes do not match")
    if not all([0 < size < MOST_ROWS for size in (*a.shape, *b.shape, *ends.shape)]):
        raise Decline("a tensor is empty, or has too many rows")


def _tiling(target: Target, usual: str, *operands: Stored) -> tuple[Tiling, str]:
    is_usual = operands[0].tensor.dtype.itemsize == 2 and all([it.is_aligned for it in operands])
    shape_class = usual if is_usual else "other"
    config = target.config(shape_class)
    return Tiling.of(target, config, *operands, gathers=usual == "gated"), shape_class


def _size(a: TensorSpec, b: TensorSpec) -> int:
    return (a.numel + b.numel) * a.dtype.itemsize


@_grouped("grouped_mm", {}, falls_back_on="fp64; empty tensors")
def grouped_mm(
    target: Target, a: TensorSpec, b: TensorSpec, ends: TensorSpec, widens: bool = False
) -> Plan:
    _need_groups(a, b, ends, 2 if len(b.shape) == 2 else 3)
    if a.shape[1] != b.shape[-2]:
        raise Decline("the shapes do not match")
    like = a._replace(dtype=torch.float32) if widens else a
    if len(b.shape) == 2:
        return _outer(target, a, b, ends, like)
    (rows, depth), width = a.shape, b.shape[2]
    result = dense_like(like, (rows, width))
    left, right, out = _rows(a), Matrices.of(b).stored(), _rows(result)
    tiling, shape_class = _tiling(
        target, "rows" if right.flipped else "rows_back", left, right, out
    )
    arguments = (
        left.described(tiling.describes("inputs"), ragged=True).named("a")
        | right.described(tiling.describes("inputs")).named("b")
        | out.described(tiling.describes("all"), ragged=True).named("out")
        | {"rows": rows, "width": width, "depth": depth}
    )
    across = cdiv(width, tiling.columns)
    bands, launches = banded(tiling, kernels.grouped_mm_kernel, ends, across, arguments)
    return Plan(result, launches, shape_class, _size(a, b), extras=(bands,))


def _outer(
    target: Target, a: TensorSpec, b: TensorSpec, ends: TensorSpec, like: TensorSpec
) -> Plan:
    (height, rows), width, groups = a.shape, b.shape[1], ends.shape[0]
    result = dense_like(like, (groups, height, width))
    left, right, out = Matrices.of(a).transposed.stored(may_flip=False), _rows(b), _rows(result)
    tiling, shape_class = _tiling(target, "outer", left, right, out)
    arguments = (
        left.described(tiling.describes("inputs"), ragged=True).named("a")
        | right.described(tiling.describes("inputs"), ragged=True).named("b")
        | out.described(tiling.describes("all")).named("out")
        | {"ends": ends, "groups": groups, "rows": rows, "height": height, "width": width}
    )
    tasks = groups * cdiv(height, tiling.rows) * cdiv(width, tiling.columns)
    launches = (tiling.launch(kernels.grouped_outer_kernel, tasks, arguments),)
    return Plan(result, launches, shape_class, _size(a, b) + result.numel * a.dtype.itemsize)


@op(
    "grouped_matmul",
    overloads=("_grouped_mm",),
    bound=Bound.NONE,
    falls_back_on="a batch of first factors; a bias; what PyTorch's own kernel refuses or pads",
    valid={"ends": _even_groups},
    **_FAMILY,
)
def grouped_matmul(
    target: Target,
    a: TensorSpec,
    b: TensorSpec,
    ends: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    out_dtype: torch.dtype | None = None,
) -> Plan:
    """`torch.nn.functional.grouped_mm`, which transformers' own experts call."""
    if ends is None or bias is not None or out_dtype not in (None, a.dtype):
        raise Decline("there are no offsets, or there is a bias or another dtype")
    plan = grouped_mm.plan(target, a, b, ends)
    if not all([Matrices.of(each).stored().is_aligned for each in (a, b, plan.result)]):
        raise Decline("the rows of a matrix are not on 16-byte boundaries")
    return plan


@_grouped(
    "grouped_glu",
    {"gate_up": scaled, "sources": _any_order, "slots": _inverse},
    gradient_call=_gradient_call,
    falls_back_on="fp64; empty tensors; transposed weights",
)
def grouped_glu(
    target: Target,
    x: TensorSpec,
    gate_up: TensorSpec,
    ends: TensorSpec,
    slots: TensorSpec,
    sources: TensorSpec,
    activation: str,
    keeps: bool,
) -> Plan:
    _need_groups(x, gate_up, ends)
    need_dense(slots, 2, (torch.int32,))
    need_dense(sources, 1, (torch.int32,))
    (tokens, top_k), (_, both, depth), rows = slots.shape, gate_up.shape, sources.numel
    if x.shape != (tokens, depth) or both % 2 or not 0 < rows == slots.numel < MOST_ROWS:
        raise Decline("the shapes do not match")
    result = dense_like(x, (rows, both // 2))
    projected = dense_like(x, (rows, both)) if keeps else None
    left, right, out = _rows(x), _rows(gate_up), _rows(result)
    if left.run == 0 or right.run == 0 or right.stride == 0:
        raise Decline("the tokens or the weights are transposed or expanded")
    tiling, shape_class = _tiling(target, "gated", left, right, out)
    arguments = (
        left.named("a")
        | right.described(tiling.describes("inputs")).named("b")
        | out.described(tiling.describes("all"), ragged=True).named("out")
        | dict(zip(("top_k", "multiplier", "code"), magic(top_k)))
        | {"projected": projected, "sources": sources, "rows": rows, "width": both // 2}
        | {"depth": depth, "ACTIVATION": activation_named(activation)[0], "FIXED": target.invariant}
    )
    across = cdiv(both, tiling.columns)
    bands, launches = banded(tiling, gated.grouped_glu_kernel, ends, across, arguments)
    extras = (projected, bands)
    return Plan(result, launches, shape_class, _size(x, gate_up), extras=extras, returned=1)
