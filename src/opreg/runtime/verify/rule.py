"""Whether a kernel's result counts as equal to native's, on data that opreg did not choose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opreg.core.op import Op
from opreg.runtime.compare import in_fp64, mismatch, tensors_in

# The defaults of `torch.testing.assert_close`: relative, and absolute.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}
_SUMS = ("sum", "mean", "cumsum")


class Unjudged(Exception):
    """The call cannot be checked, for the reason given."""


def difference(
    op: Op,
    native: Callable[..., Any],
    found: Any,
    expected: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> str | None:
    """What is wrong with `found`, if anything. `native` must leave its arguments as they are."""
    ours, theirs = (list(map(_comparable, tensors_in(each))) for each in (found, expected))

    def in_doubles(*args: Any) -> Any:
        try:
            wide_args, wide_kwargs = in_fp64((args, kwargs))
            return native(*wide_args, **wide_kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):  # an argument asks for half precision
            return theirs

    # Repeated writes fall otherwise in fp64, which would pass for native's own error.
    exact = op.exact or (op.name == "index_put" and op.default is None and not args[3])
    # Real data has outliers, which must excuse no error in results that do not depend on them.
    is_pointwise = op.family == "pointwise" and op.default is None
    largest = (lambda sizes: sizes) if is_pointwise else _largest_in_line

    def judged() -> str | None:
        return mismatch(ours, theirs, exact, args[0], lambda: in_doubles(*args), largest)

    if [(each.shape, each.dtype) for each in ours] != [(e.shape, e.dtype) for e in theirs]:
        return judged()
    if not exact:
        ours = list(map(_unless_close, ours, theirs))
    if (error := judged()) is None:
        return None
    is_sum = op.default is None and op.name in _SUMS
    if (is_sum or (is_pointwise and not exact)) and ours[0].is_floating_point():
        # Where terms cancel, which of two orders of adding comes nearer is a matter of luck.
        rounding = torch.finfo(torch.promote_types(ours[0].dtype, torch.float32)).eps
        if is_sum:
            reach = rounding * tensors_in(in_doubles(args[0].abs(), *args[1:]))[0]
        else:
            reach = 4 * rounding * torch.as_tensor(args[0]).double().abs().nan_to_num(0, 0)
        ours[0] = torch.where((ours[0] - theirs[0]).abs() <= reach, theirs[0], ours[0])
        error = judged()
    elif op.ambiguous:
        _set_choices_aside(op, ours, theirs, args)
        error = judged()
    return error and error + _largest_error(ours, theirs)


def _largest_in_line(sizes: Tensor) -> Tensor:
    """Along every dim through each element, since any of them may be the one that was summed."""
    lines = [sizes.amax(dim, keepdim=True) for dim in range(sizes.dim())]
    return reduce(torch.maximum, lines) if lines else sizes


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _unless_close(ours: Tensor, theirs: Tensor) -> Tensor:
    if ours.dtype not in _TOLERANCES:
        return ours
    return torch.where(ours.isclose(theirs, *_TOLERANCES[ours.dtype]), theirs, ours)


def _largest_error(ours: list[Tensor], theirs: list[Tensor]) -> str:
    pairs = [(a, b) for a, b in zip(ours, theirs) if a.is_floating_point() and a.numel()]
    gaps = [(a.double() - b).abs().nan_to_num(0, torch.inf).max().item() for a, b in pairs]
    return f"; the largest error is {max(gaps):.3g}" if any(gaps) else ""


def _set_choices_aside(op: Op, ours: list[Tensor], theirs: list[Tensor], args: Any) -> None:
    """Leave only what both had no choice about."""
    name = op.name if op.default is None else None
    if name == "topk":
        _, _, dim, _, is_sorted = args
        if not is_sorted:
            for results in (ours, theirs):
                results[0], order = results[0].sort(dim)
                results[1] = results[1].gather(dim, order)
        # Tied zeros may differ in sign.
        ours[0] = torch.where(ours[0] == theirs[0], theirs[0], ours[0])
    elif name in _WRITES:
        ours[0] = torch.where(_WRITES[name](*args) > 1, theirs[0], ours[0])
    else:
        raise Unjudged(f"{op.name} has several right results")


def _counters(tensor: Tensor, start: int) -> Tensor:
    return torch.full(tensor.shape, start, dtype=torch.int32, device=tensor.device)


def _writes_of_index_put(
    input: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, *_: Any
) -> Tensor:
    counts = _counters(input, 0)
    if accumulate:
        return counts
    return torch.ops.aten.index_put_(counts, indices, counts.new_ones(()), True)


def _writes_of_index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _counters(input, 0).index_add_(dim, index, _counters(source, 1))


def _writes_of_scatter(input: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    ones = _counters(index, int(isinstance(source, Tensor)))  # a number leaves no choice
    return _counters(input, 0).scatter_add_(dim, index, ones)


# How many values compete for each element of the result.
_WRITES: dict[str, Callable[..., Tensor]] = {
    "index_put": _writes_of_index_put,
    "index_copy": _writes_of_index_copy,
    "scatter": _writes_of_scatter,
}
