"""The one comparison of a result with native's. It runs PyTorch's ops: have none patched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.op import Op
from opreg.core.tensors import comparable, same, tensors_in
from opreg.runtime.checks.rounding import Rerun, beyond_rounding


def mismatch(
    ours: Any,
    native: Any,
    args: Sequence[Any],
    rerun: Rerun,
    exact: bool,
    ambiguous: Callable[..., list[Tensor] | None] | None = None,
    op: Op | None = None,
) -> str | None:
    """What is wrong with `ours`, if anything. `exact` and `ambiguous` are the op's."""
    found, expected = tensors_in(ours), tensors_in(native)
    if (kinds := _kinds(found)) != _kinds(expected):
        return f"the result is {kinds}, not {_kinds(expected)}"
    found, expected = list(map(comparable, found)), list(map(comparable, expected))
    if all(same(mine, theirs).all() for mine, theirs in zip(found, expected)):
        return None
    if ambiguous is not None and (settled := ambiguous(found, expected, *args)) is not None:
        found, exact = settled, True
    for number, (mine, theirs) in enumerate(zip(found, expected)):
        wrong = ~same(mine, theirs)
        if not wrong.any() or (op and op.unset_integers and not mine.is_floating_point()):
            continue
        if not exact and (mine.is_floating_point() or mine.is_complex()):
            wrong = beyond_rounding(mine, theirs, rerun, number, bool(op and op.rounds_midway))
        elif number == 1 and mine.dtype == torch.int64 and _picks(args[0], mine, found[0]):
            continue
        if wrong.any():
            return _told(mine, theirs, wrong, number)
    return None


def stride_mismatch(ours: Any, native: Any) -> str | None:
    """Of results with the same shapes. Only strides that say where some element lies count."""
    for number, (mine, theirs) in enumerate(zip(tensors_in(ours), tensors_in(native))):
        dims = zip(mine.shape, mine.stride(), theirs.stride())
        if mine.numel() and any(size > 1 and a != b for size, a, b in dims):
            return f"result {number} has strides {mine.stride()}, not {theirs.stride()}"
    return None


def _kinds(tensors: list[Tensor]) -> list[str]:
    return [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors]


def _told(ours: Tensor, native: Tensor, wrong: Tensor, number: int) -> str:
    first = tuple(wrong.nonzero()[0].tolist())
    text = (
        f"{int(wrong.sum())} of {wrong.numel()} elements of result {number} differ; "
        f"at {first}, {ours[first].item()} is not {native[first].item()}"
    )
    if ours.is_floating_point():
        gaps = (ours[wrong].double() - native[wrong]).abs().nan_to_num(torch.inf, torch.inf)
        text += f"; the largest error is {gaps.max().item():.3g}"
    return text


def _picks(source: Any, positions: Tensor, values: Tensor) -> bool:
    """Whether distinct positions hold the values, along some dim. Ties may fall either way."""
    if not isinstance(source, Tensor) or source.dtype != values.dtype:
        return False
    if not (positions.shape == values.shape and positions.dim() == source.dim()):
        return False
    for dim, size in enumerate(source.shape):
        fits = source.select(dim, 0).shape == values.select(dim, 0).shape
        if fits and positions.min() >= 0 and positions.max() < size:
            distinct = positions.sort(dim).values.diff(dim=dim).all()
            picked = source.gather(dim, positions)
            if distinct and torch.isclose(picked, values, 0, 0, equal_nan=True).all():
                return True
    return False
