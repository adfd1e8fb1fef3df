"""The one comparison, through `verify` and the first-use check: no blind spot, no false alarm."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from planted import first_use, spoil_with
from rig import has_native

import opreg
from opreg import fused
from opreg.core.tensors import map_tensors, twin
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.findings import tally
from opreg.runtime.checks.rounding import rerunning
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import all_workloads
from opreg.tools.bench.peers import entry_point

aten = torch.ops.aten
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(autouse=True)
def _forget_findings():
    yield
    tally.clear()


def alarms(rig, op, call):
    """What `verify` and the first-use check say of the call. Each must have run a kernel."""
    tally.clear()
    try:
        with rig.use(include=[op], verify="strict"):
            call()
        verified = None
    except opreg.MismatchWarning as warning:
        verified = str(warning).splitlines()[0]
    assert tally.checked[op]
    with first_use(rig, include=[op]) as failures, opreg.record() as log:
        call()
    assert failures or any((row.op, row.path) == (op, "triton") for row in log.rows)
    return verified, failures[0] if failures else None


def zero_the_small(result):
    """Leaves the largest tenth, which a tolerance that follows the largest would look at."""
    sizes = result.detach().double().abs()
    limit = sizes[sizes > 0].quantile(0.9, interpolation="lower")
    result.detach().masked_fill_(sizes <= limit, 0)


def skew_the_smallest(result):
    """One element, by a quarter."""
    sizes = result.detach().double().abs()
    limit = sizes[sizes > 0].quantile(0.3, interpolation="lower")
    at = tuple((sizes == limit).nonzero()[0])
    result.detach()[at] = result[at] * 1.25 if result.is_floating_point() else 0


@cache
def sample_of(op):
    cases = (sample(2**11) for each in all_workloads().values() for sample in each.samples)
    return next((case for case in cases if case.op == op), None)


def one_op_of_each_family():
    with_samples = [
        op for op in portable_ops().values() if has_native(op.name) and sample_of(op.name)
    ]
    families = {op.config_name: op.name for op in reversed(with_samples)}
    assert families.keys() == {op.config_name for op in portable_ops().values()}
    # Calls that draw random numbers are not checked as they run.
    return sorted(op for op in families.values() if portable_ops()[op].matches != "distribution")


@pytest.mark.parametrize("op", one_op_of_each_family())
def test_a_planted_fault_is_caught_in_every_family(one_rig, monkeypatch, op):
    case = sample_of(op)
    args = case.arguments(one_rig.device)

    def call():
        return entry_point(case)(*map_tensors(twin, args))

    assert alarms(one_rig, op, call) == (None, None)
    spoil_with(monkeypatch, zero_the_small)
    assert all(alarms(one_rig, op, call))


def small_results(rig, dtype):
    def random(*shape):
        return rig.random(*shape).to(dtype)

    x, weight, tiny = random(4, 64), random(64), random(4, 64) * 1e-6
    outlier, peaked = x.clone(), x * 4
    outlier[0, 0] = 15
    rows, soft = rig.indices(3, 4), x.softmax(1)
    _, mean, rstd = aten.native_layer_norm(x, [64], weight, None, 1e-5)
    return {
        "exp": outlier.exp,
        "softmax": lambda: peaked.softmax(1),
        "silu_backward": lambda: aten.silu_backward(tiny, x),
        "softmax_backward": lambda: aten._softmax_backward_data(tiny, soft, 1, dtype),
        "layer_norm_backward": lambda: aten.native_layer_norm_backward(
            tiny, x, [64], mean, rstd, weight, None, [True, True, False]
        ),
        "sum": lambda: tiny.sum(0),
        "cumsum": lambda: tiny.cumsum(1),
        "index_add": lambda: torch.zeros_like(x).index_add_(0, rows, tiny),
        "swiglu": lambda: fused.swiglu(x, tiny),
    }


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(
    "op",
    [
        *("exp", "softmax", "silu_backward", "softmax_backward", "layer_norm_backward"),
        *("sum", "cumsum", "index_add", "swiglu"),
    ],
)
def test_small_elements_are_checked_as_closely_as_large_ones(one_rig, monkeypatch, op, dtype):
    call = small_results(one_rig, dtype)[op]
    assert alarms(one_rig, op, call) == (None, None)
    for fault in (zero_the_small, skew_the_smallest):
        spoil_with(monkeypatch, fault)
        assert all(alarms(one_rig, op, call)), fault


def hard_data(rig, dtype):
    x = rig.random(6, 96, dtype=torch.float64)
    x[0] = x[0] * 100 - (x[0] * 100).mean()  # cancels
    x[1] = (x[1] * 30).sort().values  # and in order
    x[2] = x[2] * 0.1 + 100  # a variance that is small beside the mean
    x[3] = x[3] * torch.finfo(dtype).smallest_normal  # denormals
    x[4] = torch.linspace(-12, 12, 96)  # tails
    x[5] = x[5].round()  # ties and zeros
    x[5, 0] = 14  # one class takes all
    return x.to(dtype)


def hard_calls(rig, x):
    grad, weight = rig.random(*x.shape).to(x.dtype), rig.random(96).to(x.dtype)
    _, mean, rstd = aten.native_layer_norm(x, [96], weight, None, 1e-5)
    soft, logs, product = x.softmax(1), x.log_softmax(1), -0.3 * x * grad
    rows, labels = rig.indices(2, 96), x.argmax(1)
    return [
        ("sum", lambda: x.sum(1)),
        ("mean", lambda: x.mean(1)),
        ("cumsum", lambda: x.cumsum(1)),
        ("softmax", lambda: x.softmax(1)),
        ("log_softmax", lambda: x.log_softmax(1)),
        ("softmax_backward", lambda: aten._softmax_backward_data(grad, soft, 1, x.dtype)),
        ("log_softmax_backward", lambda: aten._log_softmax_backward_data(grad, logs, 1, x.dtype)),
        ("layer_norm", lambda: F.layer_norm(x, [96], weight, weight)),
        (
            "layer_norm_backward",
            lambda: aten.native_layer_norm_backward(
                grad, x, [96], mean, rstd, weight, weight, [True] * 3
            ),
        ),
        ("topk", lambda: x.topk(9, sorted=False)),
        ("index_add", lambda: x.new_zeros(6, 2).index_add_(1, rows, x)),
        ("addcmul", lambda: product.addcmul(x, grad, value=0.3)),
        ("lerp", lambda: x.lerp(-x, 0.5001)),
        *[(name, lambda name=name: getattr(F, name)(x)) for name in ("gelu", "silu", "mish")],
        ("gelu", lambda: F.gelu(x, approximate="tanh")),
        ("gelu_backward", lambda: aten.gelu_backward(grad, x)),
        ("gelu_backward", lambda: aten.gelu_backward(grad, x, approximate="tanh")),
        ("silu_backward", lambda: aten.silu_backward(grad, x)),
        ("geglu", lambda: fused.geglu(x, grad)),
        ("fused_rms_norm", lambda: fused.rms_norm(x, weight)),
        ("cross_entropy", lambda: fused.cross_entropy(x, labels, reduction="none")),
    ]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hard_data_raises_no_false_alarm(one_rig, dtype):
    calls, found = hard_calls(one_rig, hard_data(one_rig, dtype)), []
    for op, call in calls:
        with one_rig.use(include=[op]), opreg.record() as log:
            call()
        if any(row.path == "triton" for row in log.rows):
            found.append((op, *alarms(one_rig, op, call)))
    assert len(found) >= (len(calls) / 2 if dtype == torch.float64 else len(calls))
    assert [each for each in found if any(each[1:])] == []


def differs(ours, function, *args):
    return mismatch(ours, function(*args), args, rerunning(function, args), exact=False)


def test_a_jump_excuses_no_error():
    x = torch.tensor([3.0, 2.5, 6.0])
    assert differs(torch.tensor([2.0, 2, 6]), torch.floor, x)
    assert differs(torch.tensor([3.0, 3, 6]), torch.round, x)
    assert differs(torch.tensor([0.0, 2.5, 3]), torch.fmod, x, torch.full([3], 3.0))


def test_rounding_may_overflow_but_nothing_else_may():
    x = torch.tensor([[65504, 15.99], [60000, 1], [65504, 65504]], dtype=torch.float16)
    inf = torch.inf
    for sums, right in [
        ([inf, 60000, inf], True),
        ([65504, inf, inf], False),
        ([65504, 60000, 65504], False),
        ([65504, 60000, -inf], False),
        ([65504, torch.nan, inf], False),
    ]:
        assert (differs(torch.tensor(sums).half(), lambda x: x.sum(1), x) is None) == right, sums


def test_a_call_that_has_no_fp64_form_is_still_checked_element_by_element():
    def only_single(x):
        if x.dtype != torch.float32:
            raise RuntimeError("not in fp64")
        return x.cumsum(1)

    x = torch.randn(64, 512) * torch.logspace(-12, 0, 64)[:, None]
    ours = x.flip(1).cumsum(1).flip(1)
    ours = ours[:, :1] - ours + x
    assert differs(ours, only_single, x) is None
    ours[0] = 0
    assert "512 of" in differs(ours, only_single, x)


def test_a_check_leaves_the_random_stream_and_the_inputs_alone():
    x = torch.randn(100)
    before, state = x.clone(), torch.get_rng_state()
    assert mismatch(x, x.exp(), [x], rerunning(torch.Tensor.exp_, [x]), exact=False)
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)
