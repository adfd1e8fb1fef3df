"""The first-use check, on a back end that has not been proven."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from planted import first_use, spoil_with
from toy_ops import ADD, add, aminmax, register

import opreg
from opreg.core.plan import Plan, TensorSpec
from opreg.runtime import registry
from opreg.runtime.checks.aside import Call
from opreg.runtime.checks.trial import Trial


@pytest.fixture
def paths(one_rig):
    """Make calls with the registered ops checked, and tell which way each went."""

    def run(*calls):
        found = []
        with first_use(one_rig, include=[name for name, _ in registry.registered_ops]):
            for call in calls:
                with opreg.record() as log:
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
    assert "disabled" in paths(lambda: x.add_(y))[0]
    assert x.tolist() == [2] * 8


def test_a_call_that_changes_nothing_proves_nothing(one_rig, paths):
    register(off_by_one, ADD)
    x, zeros = torch.ones(8, device=one_rig.device), torch.zeros(8, device=one_rig.device)
    found = paths(*[lambda: x.add_(zeros)] * 8, lambda: x.add_(x))
    assert found[:8] == ["triton"] * 8
    assert ("disabled" in found[-1], x.tolist()) == (True, [2] * 8)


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
    assert "disabled" in paths(x.aminmax)[0]


def test_other_strides_than_natives_fail_also_in_a_variant_that_has_passed(one_rig):
    x = one_rig.random(4, 8)
    with first_use(one_rig, include=["neg"]) as failures, opreg.record() as log:
        x.neg()
        with pytest.MonkeyPatch.context() as patch:  # as on a vendor whose results are row-major
            patch.setattr(Call, "natively", lambda call: call.native(*call.args).contiguous())
            x.t().neg(), x[:2].neg()
    assert [row.path for row in log.rows] == ["triton", "native", "triton"]
    assert "has strides (1, 8), not (4, 1)" in failures[0]


def failing(error):
    def fail(_):
        raise error

    return fail


def test_the_warning_says_what_a_launch_raised(one_rig, monkeypatch):
    x = one_rig.random(8)
    spoil_with(monkeypatch, failing(OSError("acl.h is missing")))
    with first_use(one_rig, include=["neg"]) as failures:
        result = -x
    assert torch.equal(result, -x)
    assert "OSError: acl.h is missing" in failures[0]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("NPU out of memory.")])
def test_running_out_of_memory_puts_the_check_off(one_rig, error):
    x = one_rig.random(8)
    with first_use(one_rig, include=["neg"]) as failures, opreg.record() as log:
        with pytest.MonkeyPatch.context() as patch:
            spoil_with(patch, failing(error))
            x.neg()
        x.neg()
    assert [(row.path, "no memory" in row.reason) for row in log.rows] == [
        ("native", True),
        ("triton", False),
    ]
    assert not failures


def test_a_bad_index_that_only_the_kernel_notices_is_an_error_and_retires_nothing(one_rig):
    x, good = one_rig.random(4, 8), one_rig.indices(4, 3)
    bad, unchecked = good + 4, x[:3].clone()
    with first_use(one_rig, include=["index_select"]) as failures, opreg.record() as log:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Call, "natively", lambda call: unchecked)
            patch.setattr(Trial, "_bind", lambda *_: partial(failing(IndexError()), None))
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                x.index_select(0, bad)
        x.index_select(0, good)
    assert (failures, log.rows[-1].path) == ([], "triton")


def test_a_kernel_that_leaves_out_unwritten_fails(one_rig, paths):
    def writes_nothing(target, x, y, **keywords):
        plan = add(target, x, y, **keywords)
        return plan._replace(launches=(plan.launches[0]._replace(programs=0),))

    register(writes_nothing, ADD)
    x = one_rig.random(8)
    assert "disabled" in paths(lambda: torch.add(x, x, out=torch.empty_like(x)))[0]


def passes(ours, native, *args, exact=False):
    """The verdict on a kernel that returns `ours`."""
    first = ours[0] if isinstance(ours, tuple) else ours
    spec = TensorSpec(first.shape, first.stride(), first.dtype, first.device)
    op = SimpleNamespace(exact=exact, ambiguous=None, overloads=())
    op.rounds_midway = op.unset_integers = False
    trial = Trial(Call(args, {}, native), None, spec, op)
    trial._bind = lambda *_: lambda: ours
    return trial.fault(Plan(spec)) is None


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


def test_what_the_cpu_lacks_takes_its_keyword_tensors_back_to_the_device():
    def native(*, out):
        if out.is_cpu:
            raise RuntimeError("not implemented for the CPU")
        return out

    device = SimpleNamespace(device=torch.device("meta"), limits=SimpleNamespace(lacks=()))
    assert Call((), {"out": torch.ones(2)}, native).on_host(device).natively().is_meta
