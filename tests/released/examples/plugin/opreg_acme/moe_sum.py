"""The portable moe_sum, except where this chip's own kernel is better."""

from opreg.plugin import Decline, Plan, Target, TensorSpec, override, portable_op

SHARED = portable_op("moe_sum")


@override(SHARED)
def plan(target: Target, input: TensorSpec, *, out: TensorSpec | None = None) -> Plan:
    shared = SHARED.plan(target, input, out=out)
    if shared.shape_class == "any_k":
        raise Decline("Acme's own reduction is faster past top-8")
    return shared
