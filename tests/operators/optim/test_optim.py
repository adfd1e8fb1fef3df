"""AdamW and clipping on lists, and what the runtime does for ops that update many tensors."""

from math import inf

import pytest
import torch
from planted import first_use
from torch.nn.utils import clip_grad_norm_

import opreg
from opreg.core.tensors import map_tensors, twin
from opreg.operators.optim.adam import step as benchmark
from opreg.operators.optim.lists import Chunks
from opreg.runtime.checks.findings import MismatchWarning, tally
from opreg.runtime.decide import DISABLED, Decider

pytestmark = pytest.mark.only("adam", "clipping")

BF16, FP32 = torch.bfloat16, torch.float32
OPTIONS = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.2, "eps": 1e-8}
OPTIONS |= {"amsgrad": False, "maximize": False}


def tensors(device, dtype=FP32):
    """Of several chunks, ragged, empty, without dims, transposed and misaligned."""
    *plain, matrix, long = [
        torch.randn(shape, dtype=dtype, device=device)
        for shape in [(17003,), (0,), (), (4, 16), (5, 3), (33,)]
    ]
    return [*plain, matrix.t(), long[1:]]


def state(device, dtype=FP32, amsgrad=False):
    lists = [tensors(device, dtype) for _ in range(5)]
    for square in (*lists[3], *lists[4]):
        square.abs_()
    steps = [torch.tensor(float(step), device=device) for step in (1, 1, 2, 9, 300, 10**6)]
    return [*lists[:4], lists[4] * amsgrad, steps]


def versions(lists):
    return map_tensors(lambda tensor: tensor._version, lists)


def check_step(rig, function, lists, **options):
    ours, native = map_tensors(twin, lists), map_tensors(twin, lists)
    assert rig.run(lambda: function(*ours, **OPTIONS | options)) is None
    function(*native, **OPTIONS | options)
    close = (
        {"rtol": 2e-5, "atol": 1e-5} if lists[0][0].dtype == FP32 else {"rtol": 0.02, "atol": 0.01}
    )
    torch.testing.assert_close(ours, native, **close)
    assert versions(ours) == versions(native)
    return ours


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_adamw(rig, dtype):
    check_step(rig, torch._fused_adamw_, state(rig.device, dtype))


@pytest.mark.parametrize("function", [torch._fused_adamw_, torch._fused_adam_])
@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_every_option_at_once(one_rig, function, found_inf):
    lists = state(one_rig.device, amsgrad=True)
    lr, scale, found = torch.tensor([0.3, 8, found_inf], device=one_rig.device)
    options = {"lr": lr, "grad_scale": scale, "found_inf": found, "amsgrad": True, "maximize": True}
    after = check_step(one_rig, function, lists, **options)
    assert torch.equal(after[0][0], lists[0][0]) == bool(found_inf)


def test_a_schedule_is_planned_once(one_rig, monkeypatch):
    plans, decide = [], Decider.decide
    monkeypatch.setattr(Decider, "decide", lambda *args: plans.append(1) or decide(*args))
    lists = [each[2:] for each in state(one_rig.device)]
    for step in range(1, 4):
        check_step(one_rig, torch._fused_adamw_, lists, lr=0.1 / step, beta1=0.95 - step / 20)
    assert len(plans) == 1


@pytest.mark.parametrize("order", [1, 2, inf])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_norms(rig, order, dtype):
    listed = [each for each in tensors(rig.device, dtype) if each.numel() or order != inf]
    listed[-1][3] = torch.nan
    found = rig.run(lambda: torch._foreach_norm(listed, order))
    expected = [each.double().norm(order).to(dtype) for each in listed]
    torch.testing.assert_close(list(found), expected, equal_nan=True)


@pytest.mark.parametrize("most", [0.5, 1e9])
def test_clipping(rig, most):
    def clipped(grads):
        params = [torch.empty_like(grad) for grad in grads]
        for param, grad in zip(params, grads):
            param.grad = grad
        return clip_grad_norm_(params, most, foreach=True), grads

    grads = tensors(rig.device)
    ours = rig.run(lambda: clipped(map_tensors(twin, grads)))
    native = clipped(map_tensors(twin, grads))
    torch.testing.assert_close(ours, native)
    assert versions(ours[1]) == versions(native[1])


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_scaling_gives_pytorchs_bits(one_rig, dtype):
    ours, factor = tensors(one_rig.device, BF16)[3:], torch.tensor(0.777, device=one_rig.device)
    native = map_tensors(twin, ours)
    one_rig.run(lambda: torch._foreach_mul_(ours, factor.to(dtype)))
    torch._foreach_mul_(native, factor.to(dtype))
    torch.testing.assert_close(ours, native, rtol=0, atol=0)


@pytest.mark.parametrize("verify", [False, True])
def test_tensors_that_overlap_go_native(one_rig, verify):
    memory, two = torch.ones(40, device=one_rig.device), torch.tensor(2.0, device=one_rig.device)
    with one_rig.use(verify=verify), opreg.record() as log:
        for second in memory[16:32], memory[8:24], memory[16:32]:
            torch._foreach_mul_([memory[:16], second], two)
    assert [(row.path, row.count) for row in log.rows] == [("triton", 2), ("native", 1)]
    assert "overlap" in log.rows[1].reason


def test_an_update_ends_copy_on_write(one_rig):
    original = torch.ones(8, device=one_rig.device)
    shared, two = original._lazy_clone(), original[0] * 2
    one_rig.run(lambda: torch._foreach_mul_([shared], two))
    assert (original.sum(), shared.sum()) == (8, 16)


@pytest.fixture
def wrong_decay(monkeypatch):
    """A kernel that forgets the weight decay."""

    launch = Chunks.launch
    monkeypatch.setattr(
        Chunks,
        "launch",
        lambda *args, **constants: launch(*args, **constants | {"DECAYS": "never"}),
    )


def test_verify_steps_once_and_passes_a_right_kernel(one_rig):
    lists = [each[1:] for each in state(one_rig.device, BF16)]
    ours, native = map_tensors(twin, lists), map_tensors(twin, lists)
    one_rig.run(lambda: torch._fused_adamw_(*ours, **OPTIONS), verify="strict")
    torch._fused_adamw_(*native, **OPTIONS)
    torch.testing.assert_close(ours, native, rtol=0, atol=0)
    assert "verified" in tally.summary()
    tally.clear()


def test_verify_finds_a_wrong_update(one_rig, wrong_decay):
    lists = [each[3:5] for each in state(one_rig.device)]
    with one_rig.use(verify="strict"), pytest.raises(MismatchWarning, match="adamw"):
        torch._fused_adamw_(*lists, **OPTIONS)
    tally.clear()


@pytest.mark.parametrize("is_right", [True, False])
def test_the_first_use_is_checked_on_copies(one_rig, request, is_right):
    is_right or request.getfixturevalue("wrong_decay")
    lists = [each[3:] for each in state(one_rig.device)]
    native = map_tensors(twin, lists)
    with first_use(one_rig) as failures, opreg.record() as log:
        torch._fused_adamw_(*lists, **OPTIONS)
    torch._fused_adamw_(*native, **OPTIONS)
    torch.testing.assert_close(lists, native, rtol=2e-5, atol=1e-5)
    assert len(failures) == (not is_right)
    assert [row.reason for row in log.rows] == ["supported" if is_right else DISABLED]


@pytest.mark.gpu
def test_a_captured_step_goes_native_and_replays(card):
    lists, graph = state(card.device), torch.cuda.CUDAGraph()
    native = map_tensors(twin, lists)
    with card.use(), opreg.record() as log:
        torch._fused_adamw_(*lists, **OPTIONS)
        with torch.cuda.graph(graph):
            torch._fused_adamw_(*lists, **OPTIONS)
    graph.replay()
    for _ in range(2):
        torch._fused_adamw_(*native, **OPTIONS)
    torch.testing.assert_close(lists, native, rtol=1e-4, atol=1e-4)
    assert [row.path for row in log.rows] == ["triton", "native"]


@pytest.mark.gpu
def test_thousands_of_tensors_on_a_side_stream(card):
    lists = [[*torch.rand(2000, 24, device=card.device)] for _ in range(4)]
    lists += [[], [*torch.ones(2000, device=card.device)]]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for count in 2000, 500:  # the larger table is sent from pinned memory
            ours = [[each.clone() for each in listed[:count]] for listed in lists]
            native = [[each.clone() for each in listed[:count]] for listed in lists]
            card.run(lambda: torch._fused_adamw_(*ours, **OPTIONS))  # noqa: B023
            torch._fused_adamw_(*native, **OPTIONS)
            torch.testing.assert_close(*[torch.cat(it[0]) for it in (ours, native)])


@pytest.mark.gpu
def test_the_benchmark_judges_the_step_right(card):
    case = benchmark(1, 256, FP32)
    args = case.arguments(card.device)
    judge, fresh = case.judge(args, exact=False), case.fresh(args)
    assert judge(card.run(lambda: case.function(*fresh))) is None
