"""Plan a call from its metadata, with no tensor allocated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opreg.core.describe import specs_in
from opreg.core.launching import need_plain
from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Config, Decline, Plan, Resize, TensorSpec


class Planned(NamedTuple):
    op: Op
    target: Target
    args: Sequence[Any]
    kwargs: dict[str, Any]
    plan: Plan
    resizes: bool = False  # an empty `out=`, which `kwargs` hold as it will be

    @property
    def entry(self) -> Entry:
        return self.target.entries[self.plan.shape_class]

    @property
    def tensors(self) -> list[TensorSpec]:
        return specs_in([*self.args, *self.kwargs.values()])

    @property
    def written_with(self) -> list[TensorSpec]:
        """As `Prepared` takes it."""
        if self.kwargs.get("inplace"):
            return [*self.tensors, self.tensors[0]]
        return self.tensors if "out" in self.kwargs else []

    @property
    def takes_a_kernel(self) -> bool:
        """Without `force`."""
        return self.entry.why_native(self.plan.size) is None

    def target_with(self, config: Config) -> Target:
        return self.target.with_entry(self.plan.shape_class, Entry(config))

    def plan_with(self, config: Config) -> Plan:
        return plan_call(self.op, self.target_with(config), self.args, self.kwargs).plan


def plan_call(
    op: Op, target: Target, args: Sequence[Any], kwargs: dict[str, Any], inplace: bool = False
) -> Planned:
    """The arguments hold a `TensorSpec` for each tensor."""
    tensors = specs_in([*args, *kwargs.values()])
    for tensor in tensors:
        is_let_in = op.host_scalars and tensor.device.type == "cpu" and not tensor.shape
        if tensor.device != tensors[0].device and not is_let_in:
            raise Decline("the tensors are on different devices")
        if tensor.misalignment % tensor.dtype.itemsize:
            raise Decline("a tensor's address is not a multiple of its element size")
        if tensor.dtype in target.device.limits.lacks:
            raise Decline(f"the chip has no {tensor.dtype}")
    kwargs, resizes = kwargs | {"inplace": True} if inplace else kwargs, False
    try:
        plan = op.plan(target, *args, **kwargs)
    except Resize as request:
        if inplace or not all([tensor.numel for tensor in tensors[:-1]]):
            raise Decline("the tensor to resize may be one of the inputs") from None
        tensors[-1] = request.result._replace(dtype=tensors[-1].dtype)
        kwargs, resizes = kwargs | {"out": tensors[-1]}, True
        plan = op.plan(target, *args, **kwargs)
    for launch in plan.launches:
        need_plain(launch.kernel)
    if target.invariant:  # which products a compiler fuses into sums depends on the tile's layout
        apart = {"enable_fp_fusion": False}
        launches = [each._replace(constants=each.constants | apart) for each in plan.launches]
        plan = plan._replace(launches=tuple(launches))
    plan = plan.located(tensors, tensors[0] if kwargs.get("inplace") else kwargs.get("out"))
    plan = plan._replace(shape_class=plan.shape_class or op.classes[0])
    return Planned(op, target, args, kwargs, plan, resizes)


def plan_specs(
    op: Op, target: Target, args: Sequence[Any], kwargs: dict[str, Any], inplace: bool
) -> Planned:
    """`plan_call`, for tools that have no use for a call that launches nothing."""
    planned = plan_call(op, target, args, kwargs, inplace)
    if not planned.plan.launches:
        raise Decline("the result is empty: nothing to launch")
    return planned
