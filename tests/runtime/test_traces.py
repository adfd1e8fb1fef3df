"""A trace gives what its planner would, at any size, and few traces serve all lengths."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
import torch

from opreg.core.arguments import grid_of, words_of
from opreg.core.describe import specs_of
from opreg.core.interpreter import SimulatedDevice
from opreg.core.plan import Decline
from opreg.core.tensors import map_tensors, tensors_in
from opreg.runtime import gate
from opreg.runtime.detect import known_backends
from opreg.runtime.planned import plan_call
from opreg.runtime.profile import profile_for
from opreg.runtime.router import Router
from opreg.runtime.samples import all_workloads

SAMPLES = {
    f"{family}-{number}": sample
    for family, workloads in all_workloads().items()
    for number, sample in enumerate(workloads.samples)
}


class Noting(SimulatedDevice):
    """Notes its launches, and runs none."""

    def __init__(self, like):
        super().__init__(like.name, like.limits)
        self.runs_ptx = self.looks_ahead = not like.limits.has_few_cores
        self.onchip_bytes = 192 * 1024 * self.runs_ptx
        self.launched = []

    def load(self, launch):
        places = {place for place, _ in words_of(launch)[1]}

        def note(grid, words):
            scalars = [0 if place in places else word for place, word in enumerate(words)]
            self.launched.append((launch.variant, grid, scalars))

        return note

    def admit(self, plan):
        super(SimulatedDevice, self).admit(plan)


@cache
def noting(name):
    backend = known_backends()[name]
    return replace(backend, simulate=lambda: Noting(backend.simulate()))


def unfilled(tensor):
    """Memory that is never touched costs nothing."""
    memory = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Traced:
    def __init__(self, op, backend="nvidia", force=True, inplace=False):
        assert gate.why_missing() is None
        self.decider = profile_for(noting(backend), True, force, None).deciders[op]
        self.router = Router(self.decider, None, inplace=inplace)
        self.target = self.decider.target(torch.device("cpu"))
        self.has_tables = False

    def check(self, *args, **kwargs):
        """The gate does what the planner says on plain integers. Returns whether a kernel ran."""
        args = tuple(list(each) if isinstance(each, tuple) else each for each in args)
        launched, plan = self.target.device.launched, None
        launched.clear()
        result = self.router.routes.serve(self.router, args, kwargs, False)
        specs = specs_of(args, []), dict(zip(kwargs, specs_of(kwargs.values(), [])))
        with suppress(Decline):
            planned = plan_call(self.decider.op, self.target, *specs, self.router.inplace)
            self.target.device.admit(planned.plan)
            plan = planned.plan if self.decider.force or planned.takes_a_kernel else None
        if plan is None:
            assert (result, launched) == (None, [])
            return False
        self.has_tables |= plan.table is not None
        assert launched == [(it.variant, grid_of(it), words_of(it)[0]) for it in plan.launches]
        due = filter(None, (plan.result, *plan.extras[: plan.returned]))
        layouts = [(each.shape, each.stride()) for each in tensors_in(result)]
        assert layouts == [each[:2] for each in due]
        return True

    def __len__(self):
        return len(self.router.routes)


@pytest.mark.parametrize("backend", ["nvidia", "ascend"])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_a_trace_equals_its_planner(sample, backend):
    choose, first = random.Random(0), sample(2**20)
    if first.fills:
        pytest.skip("a direct call, as these are, must start with a tensor")
    traced = Traced(first.op, backend, inplace=first.inplace)
    cases = [sample(int(2 ** choose.uniform(22, 24))) for _ in range(12)]
    for case in cases:
        args, keywords = map_tensors(unfilled, (case.arguments("meta"), dict(case.keywords)))
        traced.check(*args, **keywords)
    # A planner that fixes a size needs a trace for each. One that uploads a table of sizes must.
    sizes = len({case.name for case in cases})
    # So must a step of decoding, whose tensors the gate takes for a long list. Its sizes are few.
    is_untraced = traced.has_tables or first.op == "attention_step"
    assert 0 < len(traced) < sizes or sizes < 10 or is_untraced


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ids(*shape):
    return empty(*shape, dtype=torch.int64)


# What a model's layers bring for `n` tokens.
STEPS = {
    "add": lambda n: (empty(1, n, 2048), empty(2048)),
    "mul": lambda n: (empty(1, n, 32, 64).transpose(1, 2), empty(1, 1, n, 64)),
    "mean": lambda n: (empty(1, n, 2048, dtype=torch.float32), [-1], True),
    "sum": lambda n: (empty(1, n, 2048), [0, 1], True),
    "softmax": lambda n: (empty(n, 32000), -1, False),
    "log_softmax": lambda n: (empty(n, 128, dtype=torch.float32), -1, False),
    "layer_norm": lambda n: (empty(1, n, 768), [768], empty(768), empty(768), 1e-5),
    "cat": lambda n: ([empty(1, 8, n, 64), empty(1, 8, 1, 64)], 2),
    "gather": lambda n: (empty(n, 4096), 1, ids(n, 1024)),
    "index_select": lambda n: (empty(32000, 2048), 0, ids(n)),
    "index": lambda n: (empty(n, 2048), [ids(8 * n)]),
    "index_add": lambda n: (empty(n, 2048), 0, ids(8 * n), empty(8 * n, 2048)),
    "embedding_dense_backward": lambda n: (empty(1, n, 256), ids(1, n), 32000, -1, False),
    "topk": lambda n: (empty(n, 128, dtype=torch.float32), 8),
    "cumsum": lambda n: (empty(n, 32000, dtype=torch.float32), -1),
    "moe_sum": lambda n: (empty(n, 8, 2048),),
    "moe_sort": lambda n: (ids(n, 8), 128),
    "fused_rms_norm": lambda n: (empty(1, n, 2048), empty(2048), 1e-6, 0.0, None),
    "swiglu": lambda n: (empty(1, n, 8192), empty(1, n, 8192)),
    "cross_entropy": lambda n: (empty(n, 32000), ids(n), -100, "mean", 30.0),
}


@pytest.mark.parametrize("force", [True, False])
@pytest.mark.parametrize("op", STEPS)
def test_few_traces_serve_every_length(op, force):
    traced = Traced(op, force=force)
    ran = [traced.check(*STEPS[op](n)) for n in range(300, 4096, 13)]
    assert all(ran) or not force
    assert len(traced) <= 16


@pytest.mark.parametrize(
    "dtype", [torch.half, torch.bfloat16, torch.float, torch.double, torch.int]
)
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "lt", "clamp_min"])
def test_a_scalar_that_changes_at_each_step_needs_no_trace(op, dtype):
    traced, x, choose = Traced(op), empty(64, 64, dtype=dtype).t(), random.Random(0)
    for _ in range(100):
        assert traced.check(x, choose.uniform(-9, 9) * 10 ** choose.randint(-9, 3))
        assert traced.check(x, choose.randint(-999, 999))
    assert len(traced) <= 6
    for odd in (0.0, -0.0, float("inf"), float("nan"), 1e300, 65519.0, 2**62, -(2**63), True):
        traced.check(x, odd)
