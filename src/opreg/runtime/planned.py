"""Plan a call from its metadata, as the runtime would, with no tensor allocated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Config, Decline, Plan, Resize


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
