"""Plan a call from its metadata, as the runtime would, with no tensor allocated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Config, Decline, Plan, Resize
from opreg.rebuild.calls import cause, op_of, settings_of
from opreg.runtime.profile import Profile
from opreg.runtime.router import is_inplace
from opreg.workload.calls import RecordedCall


class Planned(NamedTuple):
    op: Op
    target: Target
    args: Sequence[Any]
    kwargs: dict[str, Any]
    plan: Plan

    @property
    def entry(self) -> Entry:
        return self.target.entries[self.plan.shape_class]

    @property
    def takes_a_kernel(self) -> bool:
        """Without `force`."""
        return self.entry.why_native(self.plan.size) is None

    def target_with(self, config: Config) -> Target:
        return self.target.with_entry(self.plan.shape_class, Entry(config))

    def plan_with(self, config: Config) -> Plan:
        return self.op.plan(self.target_with(config), *self.args, **self.kwargs)


def plan_specs(
    op: Op, target: Target, args: Sequence[Any], kwargs: dict[str, Any], inplace: bool
) -> Planned:
    """Raises `Decline` for a call that launches nothing."""
    kwargs = kwargs | (op.ambient() if op.ambient else {}) | ({"inplace": True} if inplace else {})
    try:
        plan = op.plan(target, *args, **kwargs)
    except Resize as request:
        kwargs["out"] = request.result._replace(dtype=kwargs["out"].dtype)
        plan = op.plan(target, *args, **kwargs)
    if not plan.launches:
        raise Decline("the result is empty: nothing to launch")
    plan = plan._replace(shape_class=plan.shape_class or op.classes[0])
    return Planned(op, target, args, kwargs, plan)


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
    for tensor in call.tensors:
        is_odd = tensor.on_host or tensor.misalignment % tensor.dtype.itemsize
        if is_odd or tensor.dtype in target.device.limits.lacks:
            raise Decline("no planner is shown such a tensor")
    args, kwargs = call.arguments(lambda tensor: tensor.spec(device))
    with settings_of(call):
        return plan_specs(op, target, args, kwargs, is_inplace(call.overload))
