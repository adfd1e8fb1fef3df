"""The first-use check, on a back end that has not been proven."""

import warnings

import pytest
import torch
from toy_ops import ADD, add, aminmax, register

import opreg
from opreg.core.plan import Plan, TensorSpec
from opreg.runtime import registry, scopes
from opreg.runtime.trial import Call, Trial


@pytest.fixture
def paths(one_rig, monkeypatch):
    """Make calls with the registered ops checked, and tell which way each went."""

    def run(*calls):
        found = []
        with one_rig.use(include=[name for name, _ in registry.registered_ops]):
            profile = scopes.active().profile
            device = profile.device(torch.empty(0, device=one_rig.device).device)
            monkeypatch.setattr(device, "verdicts", {})
            for planner in profile.planners.values():
                planner._verify = True
            for call in calls:
                with opreg.record() as log, warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*failed its check")
                    call()
                found.append("triton" if log.rows[0].path == "triton" else log.rows[0].reason)
        return found

    return run


def off_by_one(target, x, y, *, alpha, **keywords):
    return add(target, x, y, alpha=alpha + 1, **keywords)


def test_an_in_place_call_is_made_once(one_rig, paths):
    register(add, ADD)
    x, y = torch.ones(8, device=one_rig.device), torch.ones(8, device=one_rig.device)
    assert paths(lambda: x.add_(y), lambda: x.add_(2)) == ["triton"] * 2
    assert (x.tolist(), y.tolist(), x._version) == ([4] * 8, [1] * 8, 2)


def test_a_wrong_in_place_kernel_never_touches_the_tensor(one_rig, paths):
    def writes_through_its_input(target, x, y, **keywords):
        plan = off_by_one(target, x, y, **keywords)
        return plan._replace(launches=(plan.launches[0]._replace(pointers=(0, 1, 0)),))

    register(writes_through_its_input, "add_.Tensor")
    x, y = torch.ones(8, device=one_rig.device), torch.ones(8, device=one_rig.device)
    assert "retired" in paths(lambda: x.add_(y))[0]
    assert x.tolist() == [2] * 8


def test_a_call_that_changes_nothing_proves_nothing(one_rig, paths):
    register(off_by_one, ADD)
    x, zeros = torch.ones(8, device=one_rig.device), torch.zeros(8, device=one_rig.device)
    found = paths(*[lambda: x.add_(zeros)] * 8, lambda: x.add_(x))
    assert found[:5] == ["triton"] * 5
    assert ["waits" in reason for reason in found[5:]] == [True] * 3 + [False]
    assert ("retired" in found[-1], x.tolist()) == (True, [2] * 8)


def test_every_result_of_a_tuple_is_checked(one_rig, paths):
    def forgets_the_second(target, x, **keywords):
        plan = aminmax(target, x, **keywords)
        copy, reduce = plan.launches
        reduce = reduce._replace(pointers=(*reduce.pointers[:2], reduce.pointers[0]))
        return plan._replace(launches=(copy, reduce))

    x = one_rig.random(8)
    register(aminmax)
    assert paths(x.aminmax) == ["triton"]
    register(forgets_the_second, "aminmax")
    assert "retired" in paths(x.aminmax)[0]


def test_an_ambiguous_op_goes_native_but_is_not_retired(one_rig, paths):
    def right_for_numbers(target, x, y, **keywords):
        return (off_by_one if isinstance(y, TensorSpec) else add)(target, x, y, **keywords)

    register(right_for_numbers, ADD, ambiguous=True)
    x = one_rig.random(8)
    differs, agrees = paths(lambda: x + x, lambda: x + 1)
    assert ("differed" in differs, agrees) == (True, "triton")


def passes(ours, native, *args, exact=False):
    """The verdict on a kernel that returns `ours`."""
    first = ours[0] if isinstance(ours, tuple) else ours
    spec = TensorSpec(first.shape, first.stride(), first.dtype, first.device)
    trial = Trial(Call(args, {}, native), None, spec, exact)
    trial._bind = lambda *_: lambda: ours
    return trial.passes(Plan(spec))


def test_rounding_is_allowed_and_native_may_be_the_less_accurate():
    def running_sum(x):
        return sum(x.unbind())

    x = torch.ones(1000, 2, dtype=torch.bfloat16)
    assert running_sum(x).tolist() == [256, 256]
    assert passes(x.sum(0), running_sum, x)
    assert not passes(x.sum(0), running_sum, x, exact=True)
    y = torch.randn(100, 8)
    assert passes(y.flip(0).sum(0), running_sum, y)
    assert not passes(y[1:].sum(0), running_sum, y)
    assert not passes(y.sum(0).double(), running_sum, y)


def test_ties_may_fall_either_way():
    x, top2 = torch.tensor([[5.0, 1, 5, 5]]), lambda x: x.topk(2)
    values = torch.tensor([[5.0, 5]])
    for positions, right in [([3, 0], True), ([0, 2], True), ([2, 2], False), ([0, 1], False)]:
        assert passes((values, torch.tensor([positions])), top2, x, exact=True) == right


@pytest.mark.parametrize("lowest", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_mask_excuses_no_error_elsewhere(lowest):
    scores, mask = torch.randn(8, 8), torch.full((8, 8), lowest).triu(1)
    assert passes(scores * (1 + 1e-7) + mask, torch.add, scores, mask)
    assert not passes(scores + 1e-3 * (mask == 0) + mask, torch.add, scores, mask)
