"""A plan for every op, and for every class that the workloads' samples reach."""

from functools import partial

import torch
from sampled import SIZE, meta

from opreg.core.arguments import grid_of, words_of
from opreg.core.describe import specs_of
from opreg.core.plan import Decline
from opreg.runtime.planned import plan_specs
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import all_workloads
from opreg.runtime.variants import variants_of

X = meta(4096, 128)
# As the table of ops tells their users.
NEVER_ON_FEW_CORES = {
    name for name, op in portable_ops().items() if "chips with few cores" in op.falls_back_on
}


def _pointwise_call(op):
    """Arguments for its first overload, by the schema."""
    name, _, overload = op.overloads[0].partition(".")
    schema = getattr(getattr(torch.ops.aten, name), overload or "default")._schema
    args = []
    for each in schema.arguments:
        if each.name in ("condition", "mask"):
            args.append(X.bool())
        elif str(each.type) == "Tensor":
            args.append(X.int() if name.startswith("bitwise") else X)
        elif not each.kwarg_only:
            args.append(False if str(each.type) == "bool" else 3)
    return args


def _plan(args, op, target):
    return plan_specs(op, target, specs_of(args, []), {}, op.name.endswith("_")).plan


def every_plan(profile, device):
    """The plans by op and class, and the reasons for which calls were declined, by op."""
    cases = [sample(SIZE) for each in all_workloads().values() for sample in each.samples]
    sampled = {case.op for case in cases}
    for each in all_workloads().values():
        firsts = {case.op: case for case in reversed([*each.benchmarks, *each.small])}
        cases += [case for name, case in firsts.items() if name not in sampled]
    calls = [(case.op, partial(case.plan, args=case.arguments("meta"))) for case in cases]
    pointwise = [op for op in profile.ops.values() if op.family == "pointwise"]
    calls += [(op.name, partial(_plan, _pointwise_call(op))) for op in pointwise]
    plans, declined = {}, {}
    for name, make in calls:
        op = profile.ops[name]
        target = profile.target(op, device)
        try:
            plan = make(op, target)
            target.device.admit(plan)
            plans.setdefault((name, plan.shape_class), plan)
        except Decline as decline:
            declined.setdefault(name, set()).add(str(decline))
    return plans, declined


def unplanned(profile, plans):
    return set(profile.ops) - {name for name, _ in plans}


def made_up_addresses():
    """One for any position that a launch names."""
    return [2**40 + 4096 * n for n in range(64)]


def flat(value):
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in flat(item)]
    return [value]


def arguments_of(launch, addresses):
    return [addresses[n] for n in flat(launch.pointers)] + flat(launch.scalars)


def words_with(launch, addresses):
    words, pointers = words_of(launch)
    for place, position in pointers:
        words[place] = addresses[position]
    return words


def run_launch(device, launch, addresses):
    (launcher,) = variants_of(device).launchers([launch])
    launcher(grid_of(launch), words_with(launch, addresses))
