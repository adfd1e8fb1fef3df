"""The plans of the workloads' samples, for a card that need not be present."""

import re
from contextlib import suppress
from functools import cache

import torch

from opreg.core.op import Target
from opreg.core.plan import Decline
from opreg.formats.config.layers import entries_for
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import all_workloads

SIZE = 2**25
FAMILIES = sorted({op.config_name for op in portable_ops().values()})


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def index(*shape, dtype=torch.int64):
    return meta(*shape, dtype=dtype)


def profile_of(backend):
    return profile_for(known_backends()[backend], True, True, None)


def target_of(backend, op, card=None):
    profile = profile_of(backend)
    device = profile.device(torch.device("cpu"))
    return Target(device, entries_for(op, profile.files(op), card or device.name))


def members(backend, family):
    return [op for op in profile_of(backend).ops.values() if op.config_name == family]


@cache
def sample_plans(backend, family, card=None):
    """The first plan of each op in each class, by the two names."""
    ops, plans = {op.name: op for op in members(backend, family)}, {}
    targets = {name: target_of(backend, op, card) for name, op in ops.items()}
    for case in (sample(SIZE) for each in all_workloads().values() for sample in each.samples):
        if case.op in ops:
            with suppress(Decline):
                plan = case.plan(ops[case.op], targets[case.op], case.arguments("meta"))
                plans.setdefault((case.op, plan.shape_class), plan)
    return plans


ONLY_INVARIANT = {"one_unsplit"}  # samples are planned in the default mode


def unreached(backend, family, plans):
    classes = {shape_class for op in members(backend, family) for shape_class in op.classes}
    return classes - ONLY_INVARIANT - {shape_class for _, shape_class in plans}


def distinct(plans):
    """Each variant's launch, with its class."""
    found = {each.variant: (plan.shape_class, each) for plan in plans for each in plan.launches}
    return list(found.values())


def affordable(plans, request):
    """Attention's kernels take seconds each, so only `--whole` compiles all its classes. Those
    that stay have every loop, and the most shared memory.
    """
    whole, kept = request.config.getoption("whole"), ("masked_128", "decode")
    return {
        (op, shape_class): plan
        for (op, shape_class), plan in plans.items()
        if whole
        or not re.search("attention|sdpa", op)
        or (op in ("attention", "attention_backward") and shape_class in kept)
    }
