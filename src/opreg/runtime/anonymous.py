"""Take the program's numbers out of a recorded call. `x / x.max().item()` makes one of its data.

Sizes and dims stay. Any other number gives way to the first of a few stand-ins for which the
planner decides alike, so that the call still reaches its kernel, or is declined as it was.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from math import nan
from typing import Any

from opreg.core.plan import Decline
from opreg.core.torch_private import parameters_of_op
from opreg.formats.workload.calls import RecordedCall, map_leaves
from opreg.runtime.planned import plan_specs
from opreg.runtime.profile import Profile
from opreg.runtime.router import is_inplace

# An ordinary number; those with kernels of their own, as exponents have; those that may not fit.
STAND_INS: dict[type, tuple[Any, ...]] = {
    bool: (True, False),
    int: (5, 1, 0, 2, 3, -1, -2, -5, 2**20, 2**40, 2**63),
    float: (0.25, 1.0, 0.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 0.1, 1e30, 1e300, nan),
    complex: (1j,),
}

_target = lru_cache(maxsize=1024)(Profile.target)


def anonymous(call: RecordedCall, profile: Profile | None) -> RecordedCall:
    """Call it under the global settings that the call was made with."""
    op = profile.ops.get(call.op) if profile else None
    is_users = op is not None and op.default is not None
    if is_users:  # its planner may quote its arguments
        call = replace(call, reason=re.sub(r"(?<![\w.])\d[\d.,e+-]*(?<![.,])", "N", call.reason))
    if not (places := list(_places_of_data(call, is_users))):
        return call
    decide = _decider(call, profile)
    decision = decide(call)
    for place in places:
        options = [_with(call, place, choice) for choice in range(len(STAND_INS[float]))]
        call = next((each for each in options if decide(each) == decision), options[0])
    return call


def _places_of_data(call: RecordedCall, is_users: bool) -> Iterator[int | str]:
    """Positions and keywords. The integers of a user's op may mean anything."""
    parameters = parameters_of_op(
        f"aten::{call.overload}" if call.overload else f"opreg::{call.op}"
    )
    named = dict(enumerate(parameters)) | {each.name: each for each in parameters}
    arguments: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    for place, value in arguments:
        kinds = set(map(type, value)) if type(value) is list else {type(value)}
        if not kinds & STAND_INS.keys():
            continue
        parameter = named.get(place)
        if parameter is None:
            is_data = bool(kinds & {float, complex})
        elif parameter.has_default_value() and repr(value) == repr(parameter.default_value):
            is_data = False
        elif re.search(r"\bint\b", str(parameter.type)):
            is_data = is_users or parameter.name.endswith(("_idx", "_index"))
        else:
            is_data = "bool" not in str(parameter.type)
        if is_data:
            yield place


def _with(call: RecordedCall, place: int | str, choice: int) -> RecordedCall:
    def stand_in(value: Any) -> Any:
        choices = STAND_INS.get(type(value), (value,))
        return choices[choice % len(choices)]

    if isinstance(place, str):
        (value,) = map_leaves(stand_in, [call.kwargs[place]])
        return replace(call, kwargs=call.kwargs | {place: value})
    (value,) = map_leaves(stand_in, [call.args[place]])
    return replace(call, args=[*call.args[:place], value, *call.args[place + 1 :]])


def _decider(call: RecordedCall, profile: Profile | None) -> Callable[[RecordedCall], Hashable]:
    """A function that gives a call's kernels, or why it has none."""
    if profile is None or call.op not in profile.ops or (device := profile.planned_for) is None:
        return lambda _: None
    op = profile.ops[call.op]

    def decide(call: RecordedCall) -> Hashable:
        args, kwargs = call.arguments(lambda tensor: tensor.spec(device))
        try:
            target = _target(profile, op, device)
            plan = plan_specs(op, target, args, kwargs, is_inplace(call.overload)).plan
        except Decline as decline:
            return str(decline)
        except Exception as error:  # the call may be one that no planner was shown
            return type(error).__name__
        return plan.shape_class, *[launch.variant for launch in plan.launches]

    return decide
