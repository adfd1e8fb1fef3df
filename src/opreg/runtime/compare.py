"""Whether a result is right. Everything stays on its device, so call this with nothing patched."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Another order of summing in fp32 errs in proportion to the largest values, not to each result.
SUMMING_ERROR = 32
# Values from here down are taken for an attention mask's, and excuse no error in the others.
MASKED = -9e3

Largest = Callable[[Tensor], Tensor]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple) and tensors_in(value):
        mapped = [map_tensors(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value) if isinstance(value, Tensor) else value


def twin(tensor: Tensor, device: torch.device | str | None = None) -> Tensor:
    """A copy that keeps gaps, offsets and zero strides, as `clone` and `to` do not."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = tensor.detach().as_strided((count,), (1,), 0).to(device or tensor.device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def in_fp64(value: Any) -> Any:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)

    return map_tensors(widened, value)


def mismatch(
    ours: Any,
    native: Any,
    exact: bool,
    source: Any,
    precisely: Callable[[], Any],
    largest: Largest = Tensor.max,
) -> str | None:
    """What is wrong with `ours`, if anything.

    Unless `exact`, a result may differ from native's by rounding. Native may be the less accurate
    one, as where it adds in bf16, so a larger difference is settled by `precisely`: the same call
    in fp64. `source` is the call's first argument, which returned positions point into.
    `largest` gives, for each element, the largest of the magnitudes that can excuse its error.
    """
    found, expected = tensors_in(ours), tensors_in(native)
    if (kinds := _kinds(found)) != _kinds(expected):
        return f"the result is {kinds}, not {_kinds(expected)}"
    precise = cache(lambda: tensors_in(precisely()))
    for number, (mine, theirs) in enumerate(zip(found, expected)):
        wrong = ~_same(mine, theirs)
        if not wrong.any():
            continue
        if mine.is_floating_point() and not exact:
            wrong = ~_close(mine, theirs, largest)
            if wrong.any():
                truth = precise()[number].to(mine.device)
                wrong &= ~_close(mine, truth, largest, theirs.double() - truth)
        elif number == 1 and mine.dtype == torch.int64 and _picks(source, mine, expected[0]):
            continue
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements of result {number} differ; "
                f"at {first}, {mine[first].item()} is not {theirs[first].item()}"
            )
    return None


def _kinds(tensors: list[Tensor]) -> list[str]:
    return [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors]


def _same(ours: Tensor, native: Tensor) -> Tensor:
    """A cast may give a NaN any payload, but a zero keeps its sign."""
    if not ours.is_floating_point():
        return (ours == native) | ((ours != ours) & (native != native))
    return (ours == native) & (ours.signbit() == native.signbit()) | (ours.isnan() & native.isnan())


def _close(ours: Tensor, other: Tensor, largest: Largest, error: Tensor | None = None) -> Tensor:
    """`error` is native's own against `other`. Ours may be twice the largest of it."""
    wide = torch.promote_types(other.dtype, torch.float32)
    summing = SUMMING_ERROR * torch.finfo(torch.promote_types(ours.dtype, torch.float32)).eps
    eps, subnormal = torch.finfo(ours.dtype).eps, torch.finfo(ours.dtype).smallest_normal
    ours, other = ours.to(wide), other.to(wide)

    def size(tensor: Tensor, counted: Tensor) -> Tensor:
        return largest(tensor.nan_to_num(0, 0, 0).abs_().where(counted, 0))

    def close(counted: Tensor) -> Tensor:
        slack = 0.0 if error is None else 2 * size(error, counted)
        atol = summing * size(other, counted) + slack + eps * subnormal
        return (ours - other).abs_() <= atol + 2 * eps * other.abs()

    masked = other <= MASKED
    near = torch.where(masked, close(masked), close(~masked)) if masked.any() else close(~masked)
    return torch.where(other.isfinite(), near, _same(ours, other))


def _picks(source: Tensor, positions: Tensor, values: Tensor) -> bool:
    """Whether distinct positions hold the values, along some dim. Ties may fall either way."""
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
