"""How far rounding can move each element of a result, measured on the call itself.

A fixed absolute tolerance is blind to small elements, and one that follows the largest element is
blind beside an outlier. With none, right kernels fail wherever terms cancel. So an element that is
not relatively close to native's is compared with the call in fp64, and may be as far from it as:

- it moves when the inputs move by a few roundings, which is far only where terms cancel;
- native is, on these inputs or on ones nearby, as where it adds in bf16 or takes `1 + erf(x)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.memory import is_out_of_memory
from opreg.core.tensors import comparable, map_tensors, same, tensors_in

# Gives a tensor or dtype among a call's arguments the form that it has in a rerun. It copies.
Change = Callable[[Any], Any]
# Makes the call natively, with each argument changed.
Rerun = Callable[[Change], Any]

ROUNDINGS = 32  # that a kernel may pile up in the precision that it computes in
NEARBY = 2**-6  # of an input: enough for every rounding to fall anew, also in bf16
PROBES = 16  # at most. One may leave an element still by chance; all of them will not.


def rerunning(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None
) -> Rerun:
    def rerun(change: Change) -> Any:
        def changed(value: Any) -> Any:
            if isinstance(value, list | tuple) and tensors_in(value):
                # Such as an optimizer's step counts, which a card reads as fp32 whatever they are.
                if not any(each.dim() for each in tensors_in(value)):
                    return map_tensors(Tensor.clone, list(value))
                return list(map(changed, value))
            return change(value)

        keywords = {name: changed(value) for name, value in (kwargs or {}).items()}
        return function(*map(changed, args), **keywords)

    return rerun


def beyond_rounding(
    ours: Tensor, native: Tensor, rerun: Rerun, number: int, rounds_midway: bool = False
) -> Tensor:
    """Which elements of the call's result `number` are wrong."""
    eps, floor = _working_eps(ours.dtype), _floor(native)
    if rounds_midway:
        eps = max(eps, torch.finfo(ours.dtype).eps / ROUNDINGS)
    doubtful = ~_is_near(ours, native, floor + _of_its_row(native, eps) if rounds_midway else floor)
    if not doubtful.any():
        return doubtful

    def run(change: Change) -> Tensor | None:
        try:
            result = tensors_in(rerun(change))[number]
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return None
        return _wide(comparable(result).to(ours.device)[doubtful])

    mine, theirs = ours[doubtful], _wide(native[doubtful])
    truth = run(_scaling(True))
    widens = truth is not None  # not where an argument asks for half precision
    truth = theirs if truth is None else truth
    allowed = floor + 2 * _gap(theirs, truth) + (truth == 0) * _lost_in_fp64(native)
    errors = _errors(run, truth, widens, eps)
    while not (right := _is_near(mine, truth, allowed)).all():
        if (error := next(errors, None)) is None:
            break
        allowed = allowed.maximum(error)
    return doubtful.masked_scatter(doubtful, ~right)


def _of_its_row(native: Tensor, eps: float) -> Tensor:
    """Rounded terms leave an error that does not shrink where they cancel."""
    sizes = native.abs().nan_to_num(0, 0).to(torch.promote_types(native.dtype, torch.float32))
    everywhere = 8 * _working_eps(native.dtype) * sizes.max()  # for a row that cancels whole
    return ROUNDINGS * (eps * (sizes.amax(-1, keepdim=True) + sizes.mean()) + everywhere)


def _errors(
    run: Callable[[Change], Tensor | None], truth: Tensor, widens: bool, eps: float
) -> Iterator[Tensor]:
    """Errors that rounding alone could cause. Inputs only shrink, so they stay in their ranges."""

    def moved(first: Change, second: Change) -> Tensor:
        """The lesser of two steps, so that a jump, as `floor` has at 3, excuses nothing."""
        near, far = run(first), run(second)
        return _gap(near, truth).minimum(_gap(far, near if near is not None else truth))

    for seed in range(PROBES):
        yield moved(*(_scaling(widens, _random(seed), 2 * ROUNDINGS * eps, n) for n in (1, 2)))
        if widens and (precise := run(_nearby(seed, True))) is not None:
            yield 4 * _gap(run(_nearby(seed, False)), precise)
        if widens and seed == 0:  # for a sum of sorted terms, whose errors do not average out
            yield moved(*(_scaling(True, lambda each: each.real > 0, 4 * eps, n) for n in (1, 2)))


def _scaling(
    widens: bool, share: Callable[[Tensor], Tensor] | None = None, step: float = 0, times: int = 1
) -> Change:
    """Shrink each element by its share of `times` steps."""

    def change(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _wide_dtype(value) if widens else value
        if not isinstance(value, Tensor):
            return value
        wide = value.detach().to(_wide_dtype(value.dtype), copy=True)
        if share is not None and (value.is_floating_point() or value.is_complex()):
            least = 0 if widens else 2 * torch.finfo(value.dtype).eps  # less would round back
            wide *= 1 - share(wide).double() * (max(step, least) * times)
        return wide if widens else wide.to(value.dtype)

    return change


def _nearby(seed: int, widens: bool) -> Change:
    shrink, widen = _scaling(False, _random(seed), NEARBY), _scaling(widens)
    return lambda value: widen(shrink(value))


def _random(seed: int) -> Callable[[Tensor], Tensor]:
    """Shares that repeat for a seed, and leave the program's generators alone."""
    seeds = iter(range(seed << 20, (seed + 1) << 20))

    def share(tensor: Tensor) -> Tensor:
        generator = torch.Generator(tensor.device).manual_seed(next(seeds))
        return torch.rand(
            tensor.shape, generator=generator, dtype=torch.float32, device=tensor.device
        )

    return share


def _is_near(ours: Tensor, other: Tensor, allowed: Tensor | float) -> Tensor:
    info = torch.finfo(ours.dtype)
    relative = max(2 * info.eps, ROUNDINGS * _working_eps(ours.dtype))
    is_rounded = same(ours, other.to(ours.dtype))
    if ours.is_floating_point():  # rounding may be what overflowed
        ours = torch.where(other.isfinite(), ours.clamp(info.min, info.max), ours)
    other = other.to(torch.promote_types(other.dtype, torch.float32))
    is_near = (ours - other).abs() <= allowed + relative * other.abs()
    return is_rounded | (is_near & other.isfinite())


def _working_eps(dtype: torch.dtype) -> float:
    """Kernels compute in fp32 at least. fp64 gets more, as nothing wider shows native's error."""
    return 2**-40 if dtype == _wide_dtype(dtype) else torch.finfo(torch.float32).eps


def _floor(native: Tensor) -> float:
    """The error that any element may have: chips flush denormals, also on the way to a result."""
    if native.dtype == _wide_dtype(native.dtype):
        return _lost_in_fp64(native)
    info, single = torch.finfo(native.dtype), torch.finfo(torch.float32)
    return max(single.smallest_normal / single.eps, info.smallest_normal * info.eps)


def _lost_in_fp64(native: Tensor) -> float:
    """What may cancel away even there. It stays within `torch.testing.assert_close`'s default."""
    largest = float(native.abs().nan_to_num(0, 0).max())
    return min(1e-7, ROUNDINGS * torch.finfo(torch.float64).eps * max(largest, 1))


def _gap(one: Tensor | None, other: Tensor) -> Tensor:
    """Zero where a rerun failed or left the finite numbers."""
    return ((other if one is None else one) - other).abs().nan_to_num(0, 0)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(_wide_dtype(tensor.dtype))


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
