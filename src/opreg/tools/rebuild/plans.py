"""Plan the calls of a workload, with no tensor allocated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch

from opreg.core.op import Op, Target
from opreg.core.plan import Decline
from opreg.formats.workload.calls import RecordedCall
from opreg.runtime.planned import Planned, plan_specs
from opreg.runtime.profile import Profile
from opreg.runtime.router import is_inplace
from opreg.tools.rebuild.calls import cause, op_of, settings_of


class Plans(NamedTuple):
    """Of a workload's calls. Those that the planners decline are in neither."""

    calls: list[tuple[RecordedCall, Planned]]
    unusable: Counter[str]  # how many calls name no op or do not fit theirs, by cause


def plan_all(calls: Iterable[RecordedCall], profile: Profile, device: torch.device) -> Plans:
    plans, target_of = Plans([], Counter()), cache(profile.target)
    for call in calls:
        op = None
        try:
            op = op_of(call, profile.ops)
            plans.calls.append((call, _plan(call, op, target_of(op, device), device)))
        except Decline as decline:
            if op is None:
                plans.unusable[f"{call.op}: {decline}"] += call.count
        except Exception as error:  # planners trust the types that the dispatcher has checked
            plans.unusable[f"{call.op}: the arguments do not fit: {cause(error)}"] += call.count
    return plans


def _plan(call: RecordedCall, op: Op, target: Target, device: torch.device) -> Planned:
    if any(tensor.on_host for tensor in call.tensors):
        raise Decline("the tensors are on different devices")
    args, kwargs = call.arguments(lambda tensor: tensor.spec(device))
    with settings_of(call):
        return plan_specs(op, target, args, kwargs, is_inplace(call.overload))
