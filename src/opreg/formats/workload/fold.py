"""Bound a workload, by letting one call stand for similar ones. No count is lost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from opreg.formats.workload.calls import RecordedCall, RecordedTensor, leaves

SMALL = 8  # dims, exponents and their like, which may select a kernel


def weight(call: RecordedCall) -> int:
    """At least the number of values that the call takes in a file."""
    values = leaves([*call.args, *call.kwargs.values()])
    return 32 + sum(12 + 2 * len(v.shape) if type(v) is RecordedTensor else 4 for v in values)


def fold(calls: Sequence[RecordedCall], room: int) -> list[RecordedCall]:
    """Calls that weigh `room` at most, or else one for each op and path.

    The most frequent calls stay as they are. The rest are folded by ever coarser likenesses, the
    largest group first, so that a growing cache does not crowd out the sizes that never change.
    """
    if (excess := sum(map(weight, calls)) - room) <= 0:
        return list(calls)
    frequent, rest, spare = [], [], room // 4
    for call in sorted(calls, key=_exact_count, reverse=True):
        spare -= weight(call)
        if spare >= 0:
            frequent.append(call)
        else:
            rest.append(call)
    for likeness in _LIKENESSES:
        if excess <= 0:
            break
        groups: defaultdict[Hashable, list[RecordedCall]] = defaultdict(list)
        for call in rest:
            groups[call.op, call.path, likeness(call)].append(call)
        rest = []
        for group in sorted(groups.values(), key=len, reverse=True):
            if excess > 0 and len(group) > 1:
                excess -= sum(map(weight, group))
                group = [_standing_for(group)]
                excess += weight(group[0])
            rest += group
    return frequent + rest


def _exact_count(call: RecordedCall) -> int:
    return call.count - call.similar


def _standing_for(group: list[RecordedCall]) -> RecordedCall:
    """The call of median size, so that the bytes moved stay about what they were."""
    total = sum(call.count for call in group)
    passed = 0
    for chosen in sorted(group, key=lambda call: call.bytes):
        passed += chosen.count
        if 2 * passed >= total:
            break
    return replace(chosen, count=total, similar=total - _exact_count(chosen))


def _outcome(call: RecordedCall) -> Hashable:
    return call.overload, call.reason, call.shape_class, call.deterministic, call.default_dtype


def _blurring(blur: Callable[[RecordedTensor], Hashable]) -> Callable[[RecordedCall], Hashable]:
    def blurred(value: Any) -> Hashable:
        if type(value) is RecordedTensor:
            return blur(value)
        if type(value) is int:
            return value if abs(value) <= SMALL else (int, value.bit_length())
        if type(value) is float:
            return repr(value) if abs(value) <= SMALL and (2 * value).is_integer() else float
        return repr(value)

    def likeness(call: RecordedCall) -> Hashable:
        values = leaves([*call.args, *call.kwargs.values()])
        return _outcome(call), *call.kwargs, *map(blurred, values)

    return likeness


def _rough_layout(tensor: RecordedTensor) -> Hashable:
    """What planners choose kernels by: powers of two, whole vectors, and the order of dims."""
    whole = [n * tensor.dtype.itemsize % 16 == 0 for n in (*tensor.shape[-1:], *tensor.strides)]
    powers = [(size - 1).bit_length() for size in tensor.shape]
    order = [sum(other < stride for other in tensor.strides) for stride in tensor.strides]
    return tensor.dtype, tensor.misalignment, tensor.on_host, *whole, *powers, *order


def _rough_size(call: RecordedCall) -> Hashable:
    kinds = frozenset((tensor.dtype, len(tensor.shape)) for tensor in call.tensors)
    return _outcome(call), kinds, call.bytes.bit_length()


_LIKENESSES: tuple[Callable[[RecordedCall], Hashable], ...] = (
    _blurring(lambda tensor: tensor),
    _blurring(_rough_layout),
    _rough_size,
    _outcome,
    lambda call: None,
)
