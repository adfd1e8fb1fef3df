"""Copies, casts, fills and selections. Without a cast, every bit is kept."""

from __future__ import annotations

import torch

from opreg.core.kernel_names import shown_as
from opreg.core.language import jit, tl
from opreg.core.plan import Decline
from opreg.operators.pointwise.declare import pointwise
from opreg.operators.pointwise.formula import Formula, Input, Number, Operand, promote, same_dtype


@shown_as("copy")
@jit
def _same(x: tl.tensor) -> tl.tensor:
    return x


@shown_as("where")
@jit
def _select(mask: tl.tensor, chosen: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where(mask != 0, chosen, other)


@pointwise("copy_", "copy_", matches="bits", aliases=("clone", "contiguous", "to"))
def copy_(input: Input, source: Input, non_blocking: bool = False) -> Formula:
    if not isinstance(source, Input):
        raise Decline("the source is a number")
    if source.dtype != input.dtype or input.dtype.is_complex:
        promote(input, source)
    return Formula(_same, (source,), input.dtype, moves=True)


@pointwise("fill_", "fill_.Scalar", matches="bits")
def fill_(input: Input, value: Number) -> Formula:
    return Formula(_same, (value,), promote(input), moves=True)


@pointwise("where", "where.self where.self_out", matches="bits", falls_back_on="a uint8 condition")
def where(condition: Input, input: Operand, other: Operand) -> Formula:
    return _selection(condition, input, other, promote(input, other))._replace(converts_first=True)


@pointwise(
    "masked_fill",
    "masked_fill.Scalar masked_fill_.Scalar masked_fill.Tensor masked_fill_.Tensor",
    matches="bits",
    falls_back_on="a value that is a tensor of another dtype, or does not fit",
)
def masked_fill(input: Input, mask: Input, value: Operand) -> Formula:
    dtype = promote(input)
    if isinstance(value, Input) and (value.spec.shape or value.dtype != dtype):
        raise Decline("the value is not a 0-dim tensor of the input's dtype")
    return _selection(mask, value, input, dtype)._replace(clones_first=True)


def _selection(mask: Input, chosen: Operand, other: Operand, dtype: torch.dtype) -> Formula:
    same_dtype(mask, among=(torch.bool,))
    return Formula(_select, (mask, chosen, other), dtype, moves=True, selects=True)
