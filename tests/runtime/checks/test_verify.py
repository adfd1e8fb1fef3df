"""`verify=True` catches wrong kernels, raises no false alarm, and changes no result."""

import os
import re
import runpy
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from planted import spoil_with
from rig import assert_identical, error_of, has_native

import opreg
import opreg.fused
from opreg.runtime import scopes
from opreg.runtime.checks.findings import tally
from opreg.runtime.samples import all_workloads
from opreg.tools.bench.peers import entry_point

pytestmark = pytest.mark.filterwarnings("error::opreg.MismatchWarning")


@pytest.fixture(autouse=True)
def _forget_findings():
    tally.clear()
    yield
    tally.clear()


@pytest.fixture
def careless(one_rig):
    runpy.run_path(
        str(Path(__file__).parents[2] / "support" / "broken_ops.py"), run_name="broken_ops"
    )
    return one_rig.use(include=["careless_add"], verify=True)


@pytest.fixture
def spoil(monkeypatch):
    """Have every kernel's first result changed by a function."""

    return partial(spoil_with, monkeypatch)


def add_one_to_the_last(result):
    result[(-1,) * result.dim()] += 1


def caught(scope, call):
    with pytest.warns(opreg.MismatchWarning) as warned, scope:
        result = call()
    (warning,) = [each for each in warned if each.category is opreg.MismatchWarning]
    return warning, result


FORMS = {
    "new": lambda x, y: x + y,
    "in place": lambda x, y: x.add_(y),
    "out": lambda x, y: torch.add(x, y, out=torch.zeros_like(x)),
    "empty out": lambda x, y: torch.add(x, y, out=x.new_empty(0)),
    "out is an input": lambda x, y: torch.add(x, y, out=x),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_broken_kernel_is_caught_and_its_script_reproduces_it(one_rig, careless, form):
    x, y = one_rig.random(100), one_rig.random(201)[1::2]
    expected, before = form(x.clone(), y), x.clone()
    warning, result = caught(careless, lambda: form(x, y))
    assert_identical(result, expected)
    assert torch.equal(x, expected if result is x else before)

    message = str(warning.message)
    assert re.search(r"careless_add .* 99 of 100 elements .* largest error is \d", message)
    assert (warning.filename, warning.lineno) == (__file__, form.__code__.co_firstlineno)
    assert "lambda x, y:" in message
    script = warning.message.script
    assert script in message
    assert ".as_strided([100], [2], 1)" in script
    assert "import broken_ops" in script
    assert f"sys.path.append({os.path.abspath(sys.path[0])!r})" in script
    with pytest.raises(opreg.MismatchWarning, match="99 of 100"):
        exec(script, {})


def test_an_op_is_reported_once_and_counted_each_time(one_rig, careless):
    x, y = one_rig.random(8), one_rig.random(16)
    caught(careless, lambda: (x + y[:8], x + y[::2], x + y[1::2]))
    summary = tally.summary()
    assert "verified 3 calls of 1 ops: 2 differed" in summary
    saved = Path(summary.rpartition("python ")[2])
    assert "torch.ops.aten.add.Tensor(x0, x1, alpha=1)" in saved.read_text()
    saved.unlink()


def test_strict_raises_before_anything_is_written(one_rig, careless):
    x, y = one_rig.random(8), one_rig.random(16)[::2]
    before = x.clone()
    with careless, opreg.use(verify="strict"):
        for _ in range(2):
            with pytest.raises(opreg.MismatchWarning, match="careless_add"):
                x.add_(y)
    assert torch.equal(x, before)


def test_checking_begins_and_ends_with_its_scope(one_rig, careless):
    x, y = one_rig.random(8), one_rig.random(16)[::2]
    with careless, opreg.use(verify=False):
        wrong = [x + y, x + y]
        _, right = caught(opreg.use(verify=True), lambda: x + y)
        wrong.append(x + y)
    assert torch.equal(right, x + y)
    assert not any(torch.equal(each, right) for each in wrong)
    with pytest.raises(ValueError, match="verify must be"):
        opreg.enable(verify="yes")


def calls_on(rig):
    x, cube, ids = rig.random(6, 32), rig.random(4, 2, 16), rig.indices(3, 4, 2)
    rows, index, half = rig.indices(3, 6), rig.indices(3, 6, 32), x.bfloat16()
    rows[-1] = index[-1] = 5  # so that one value is left for the last element
    ties = x.round()
    return {
        "silu": lambda: F.silu(half.t()),
        "silu_backward": lambda: torch.ops.aten.silu_backward(x, x, grad_input=x.new_empty(6, 32)),
        "mul": lambda: x.clone().mul_(2.5),
        "bitwise_and": lambda: index & 3,
        "sum": lambda: half.sum(0, dtype=torch.float32),
        "softmax": lambda: half.softmax(1),
        "topk": lambda: ties.topk(5, sorted=False),
        "index_put": lambda: x.clone().index_put_((rows,), x.flip(0)),
        "index_copy": lambda: x.index_copy(0, rows, x.flip(0)),
        "scatter": lambda: x.clone().scatter_(0, index, x.flip(0)),
        "index_add": lambda: half.index_add(0, rows, half),
        "cat": lambda: opreg.cat([x, x[:2]]),
        "gather": lambda: opreg.gather(x, 0, index - 6, negative_indices=True),
        "moe_sum": lambda: opreg.moe_sum(cube, cube.new_empty(4, 16), ids),
        "moe_route": lambda: opreg.fused.moe_route(ties, 4),
    }


OPS = [*("silu", "silu_backward", "mul", "bitwise_and", "sum", "softmax", "topk", "index_put")]
OPS += ["index_copy", "scatter", "index_add", "cat", "gather", "moe_sum", "moe_route"]


@pytest.mark.parametrize("op", OPS)
def test_a_right_kernel_passes_and_a_spoilt_one_does_not(one_rig, spoil, op):
    call = calls_on(one_rig)[op]
    one_rig.run(call, include=[op], verify=True)
    assert (tally.checked, tally.skipped) == ({op: 1}, {})
    spoil(add_one_to_the_last)
    warning, _ = caught(one_rig.use(include=[op], verify=True), call)
    assert warning.message.op == op
    with pytest.raises(opreg.MismatchWarning, match=f"opreg: {op} "):
        exec(warning.message.script, {})


@pytest.mark.parametrize("op", ["index_put", "index_copy", "scatter"])
def test_either_of_two_writes_may_win(one_rig, spoil, op):
    x, rows = torch.zeros(2, 4, device=one_rig.device), one_rig.indices(1, 2)
    values = one_rig.random(2, 4)
    call = {
        "index_put": lambda: x.index_put((rows,), values),
        "index_copy": lambda: x.index_copy(0, rows, values),
        "scatter": lambda: x.scatter(0, rows[:, None].expand(2, 4), values),
    }[op]
    for winner in values:
        spoil(lambda result, winner=winner: result[0].copy_(winner))
        one_rig.run(call, include=[op], verify=True)
    spoil(lambda result: result[0].copy_(values.mean(0)))
    caught(one_rig.use(include=[op], verify=True), call)


def test_an_index_put_that_only_writes_must_be_exact(one_rig, spoil):
    spoil(lambda result: result[-1].mul_(1 + 2**-22))
    caught(one_rig.use(include=["index_put"], verify=True), calls_on(one_rig)["index_put"])


@pytest.mark.gpu
@pytest.mark.parametrize("family", all_workloads())
def test_no_sample_raises_an_alarm(card, family):
    for sample in all_workloads()[family].samples:
        case = sample(2**18)
        if not has_native(case.op):
            continue
        args = case.arguments(card.device)
        with card.use(include=[case.op], verify=True):
            entry_point(case)(*args)
    if family in ("random", "multinomial"):
        assert list(tally.skipped) == ["the call draws random numbers"]
    else:
        assert tally.checked
        assert not tally.skipped


@pytest.mark.parametrize(("dtype", "outlier"), [(torch.bfloat16, 3001), (torch.float32, 1e7)])
@pytest.mark.parametrize("op", ["add", "mul", "cumsum"])
def test_an_outlier_hides_no_error_elsewhere(one_rig, spoil, op, dtype, outlier):
    x, y = one_rig.random(2, 8, 64, dtype=dtype)
    x[0, -1], y[0, -1] = outlier, 7.3
    call = {"add": lambda: x + y, "mul": lambda: x * 0.7, "cumsum": lambda: x.cumsum(1)}[op]
    one_rig.run(call, include=[op], verify=True)
    spoil(lambda result: result[1 if op == "cumsum" else 0, 0].add_(1))
    caught(one_rig.use(include=[op], verify=True), call)


def test_operands_that_cancel_raise_no_alarm(one_rig):
    b, c = one_rig.random(2, 512) * 100
    a = -0.3 * b * c
    one_rig.run(lambda: a.addcmul(b, c, value=0.3), include=["addcmul"], verify=True)


def test_sums_that_cancel_raise_no_alarm(one_rig):
    for _ in range(8):
        x = one_rig.random(2048) * 100
        x -= x.mean()
        one_rig.run(x.sum, include=["sum"], verify=True)


def test_errors_are_pytorchs(one_rig):
    x = one_rig.random(4)
    calls = [lambda: x + x[:3], lambda: x[:1].expand(4).add_(x)]
    if one_rig.simulate:
        calls.append(lambda: x.gather(0, torch.tensor([9])))
    for call in calls:
        with one_rig.use(verify=True):
            found = error_of(call)
        assert repr(found) == repr(error_of(call))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("NPU out of memory.")])
def test_a_call_goes_unchecked_when_memory_runs_out(one_rig, spoil, error):
    def fail(_):
        raise error

    x = one_rig.random(8)
    spoil(fail)
    with one_rig.use(include=["neg"], verify="strict"):
        result = -x
    assert torch.equal(result, -x)
    assert tally.skipped == {"there was no memory to spare": 1}


def test_a_backward_pass_is_checked_and_traced_to_its_call(one_rig, spoil):
    x = one_rig.random(8).requires_grad_()
    loss = F.silu(x).sum()
    spoil(add_one_to_the_last)
    scope = one_rig.use(include=["silu_backward"], verify=True)
    warning, _ = caught(scope, lambda: loss.backward())
    assert "lambda: loss.backward()" in str(warning.message)
    assert_identical(x.grad, torch.autograd.grad(F.silu(x).sum(), x)[0])


def test_threads_are_checked_side_by_side(one_rig):
    x = one_rig.random(8)
    with one_rig.use(include=["neg"], verify=True):
        threads = [threading.Thread(target=lambda: [-x for _ in range(5)]) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert tally.checked == {"neg": 15}


@pytest.mark.usefixtures("no_gate")
def test_without_the_gate(one_rig, spoil):
    x = one_rig.random(4, 8)
    spoil(add_one_to_the_last)
    _, result = caught(one_rig.use(verify=True), lambda: torch.cat([x, x]))
    assert_identical(result, torch.cat([x, x]))


def test_no_check_is_made_during_graph_capture(one_rig, monkeypatch):
    x = one_rig.random(8)
    with one_rig.use(include=["neg"], verify=True):
        device = scopes.active().profile.device(x.device)
        monkeypatch.setattr(device, "is_capturing", lambda: True)
        result = -x
    assert torch.equal(result, -x)
    assert "1 more went unchecked: a graph was being captured" in tally.summary()


@pytest.mark.gpu
def test_a_graph_is_captured_and_replayed(card):
    x, graph = card.random(64, 64), torch.cuda.CUDAGraph()
    with card.use(verify=True):
        F.silu(x).softmax(1)
        with torch.cuda.graph(graph):
            result = F.silu(x).softmax(1)
    x.normal_()
    graph.replay()
    assert_identical(result, F.silu(x).softmax(1))
    assert tally.checked["softmax"] == 1
