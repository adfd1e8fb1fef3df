"""A recorded call is made runnable again, in its own layouts and with valid values."""

from dataclasses import replace
from inspect import signature

import pytest
import torch
from opinfos import ONLY_ON_A_CARD
from recorded import tensor
from rig import has_native

import opreg
from opreg.core.describe import specs_of
from opreg.core.plan import Decline
from opreg.core.tensors import tensors_in
from opreg.formats.workload.calls import RecordedCall
from opreg.operators.moe.permute import permute_rows
from opreg.operators.moe.unpermute import unpermute_rows
from opreg.runtime.decide import COMPILING
from opreg.runtime.detect import known_backends
from opreg.runtime.planned import plan_specs
from opreg.runtime.profile import profile_for
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import all_workloads
from opreg.tools.bench.peers import entry_point
from opreg.tools.rebuild.calls import op_of, rebuild, scope_of, settings_of
from opreg.tools.rebuild.plans import plan_all

CPU, INT32, INT64 = torch.device("cpu"), torch.int32, torch.int64


@pytest.fixture
def profile(one_rig):
    return profile_for(known_backends()[one_rig.backend], one_rig.simulate, False, None)


def record(profile, op, function):
    """Unforced, and a custom op left out, so that nothing is interpreted."""
    with scope_of(profile, op.name if op.overloads else None), opreg.record() as log:
        result = function()
    call = next(call for call in log.calls if call.op == op.name)
    if call.reason == COMPILING:
        opreg.wait_for_kernels()
        return record(profile, op, function)
    return call, result


def assert_rebuilds(profile, op, function, device):
    call, expected = record(profile, op, function)
    runnable = rebuild(call, op, device)
    again, result = record(profile, op, runnable.fresh().run)
    assert replace(again, reason=call.reason) == call
    assert all(each.isfinite().all() for each in tensors_in(result))
    return call, runnable, expected, result


def test_every_op_can_be_rebuilt(profile, one_rig):
    """A new op needs a sample, and a rule in `valid` for its integers."""
    device, cases = torch.device(one_rig.device, None if one_rig.simulate else 0), {}
    for workloads in all_workloads().values():
        for case in (*[sample(2**12) for sample in workloads.samples], *workloads.small):
            cases.setdefault(case.op, case)
    for name, case in cases.items():
        if (one_rig.simulate and name in ONLY_ON_A_CARD) or not has_native(name):
            continue
        op, args = profile.ops[name], case.arguments(device)
        call, runnable, *_ = assert_rebuilds(
            profile, op, lambda case=case, args=args: entry_point(case)(*args), device
        )
        plans = plan_all([call], profile, device)
        assert plans.calls, (call, plans.unusable)
        planned = plans.calls[0][1]
        kwargs = dict(zip(runnable.kwargs, specs_of(runnable.kwargs.values(), [])))
        real = plan_specs(op, planned.target, specs_of(runnable.args, []), kwargs, runnable.inplace)
        assert planned.plan.launches == real.plan.launches, name

    def kind(op):
        """Ops of a family that take the same tensors need the same values."""
        if op.family == "pointwise":
            return op.family
        parameters = signature(op.plan).parameters.values()
        tensors = tuple(each.name for each in parameters if "TensorSpec" in str(each.annotation))
        can_be_called = bool(op.overloads) or op.function is not None
        return op.config_name, tensors, bool(op.valid), can_be_called

    covered = {kind(profile.ops[name]) for name in cases}
    uncovered = [op.name for op in portable_ops().values() if kind(op) not in covered]
    assert set(uncovered) <= set(ONLY_ON_A_CARD)
    for op in profile.ops.values():
        assert set(op.valid or ()) <= signature(op.plan).parameters.keys()


X, ROWS = torch.randn(6, 9), torch.tensor([0, 2, 5])
CALLS = {
    "mul": lambda: X[1:, 1::2].t() * 2.5,
    "remainder": lambda: ROWS % ROWS.flip(0).add(1)[:, None],
    "fmod": lambda: torch.fmod(X, 2),
    "add": lambda: X.clone().add_(X[0].expand(6, 9), alpha=2),
    "silu_backward": lambda: torch.ops.aten.silu_backward.grad_input(X, X, grad_input=X.clone()),
    "sum": lambda: X.sum(1, dtype=torch.float64),
    "cat": lambda: torch.cat([X.half(), X[:, 1:3]], 1),
    "gather": lambda: X.gather(0, ROWS[:, None].expand(3, 9)),
    "index": lambda: X[ROWS[:, None], ROWS],
    "index_put": lambda: X.clone().index_put_((X > 0,), X[X > 0]),
    "moe_sum": lambda: opreg.moe_sum(X.view(2, 3, 9), X[:2].clone(), ROWS.repeat(2, 1), ROWS),
}


@pytest.mark.parametrize("name", CALLS)
def test_layouts_numbers_and_outputs_come_back(name):
    profile = profile_for(known_backends()["portable"], True, False, None)
    *_, expected, result = assert_rebuilds(profile, profile.ops[name], CALLS[name], CPU)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)


def arguments(op, overload, *args):
    return rebuild(RecordedCall(op, overload, args), portable_ops()[op], CPU).args


def test_values_are_seeded():
    first, second = (arguments("neg", "neg", tensor(64))[0] for _ in range(2))
    assert first.equal(second)
    assert len(first.unique()) > 32


def test_no_place_is_written_twice():
    table, index = tensor(40, 7), tensor(40, 5, dtype=INT64)
    index = arguments("scatter", "scatter.value", table, 0, index, 1.0)[2]
    assert index.sort(0).values.equal(torch.arange(40)[:, None].expand(40, 5))
    pair = [tensor(280, dtype=INT64)] * 2
    rows, columns = arguments("index_put", "_index_put_impl_", table, pair, tensor(280))[1]
    assert (rows * 7 + columns).sort().values.equal(torch.arange(280))


@pytest.mark.parametrize("rows", [7, 12, 20])
def test_routing_maps_undo_each_other(rows):
    maps = tensor(6, 2, dtype=INT32), tensor(rows, dtype=INT32)
    x, slots, sources = arguments("moe_permute", "", tensor(6, 8), *maps)
    assert (slots >= 0).sum() == min(rows, 12)
    back = unpermute_rows(permute_rows(x, slots, sources), slots, sources, None)
    assert back.equal(x * (slots >= 0).sum(1, keepdim=True))


def test_indices_without_a_rule_are_not_guessed(monkeypatch):
    monkeypatch.delitem(portable_ops()["take_rows"].valid, "index")
    with pytest.raises(Decline, match="take_rows's index"):
        arguments("take_rows", "", tensor(6, 8), tensor(3, dtype=INT32))


def test_a_file_reaches_only_what_opreg_patches():
    call = RecordedCall("Gather", "gather", [])
    assert op_of(call, portable_ops()).name == "gather"
    assert op_of(RecordedCall("vstack", "cat", []), portable_ops()).name == "cat"
    with pytest.raises(Decline, match="does not patch aten::from_file"):
        op_of(replace(call, overload="from_file"), portable_ops())
    with pytest.raises(Decline, match="needs an overload, one of neg, "):
        op_of(RecordedCall("neg", "", []), portable_ops())
    with pytest.raises(Decline, match="did you mean 'gather'"):
        op_of(replace(call, op="gahter"), portable_ops())


def test_global_settings_are_the_calls_for_a_while():
    with settings_of(RecordedCall("div", "div.Tensor", [], default_dtype=torch.float16)):
        assert (ROWS / 2).dtype == torch.float16
    assert (ROWS / 2).dtype == torch.float32
