"""`scaled_dot_product_attention`, patched, against PyTorch's own kernels."""

from contextlib import nullcontext
from functools import partial
from inspect import signature
from math import inf

import pytest
import torch
from attended import assert_close, heads, mask_of, with_gradients
from opinfos import Call, difference, differentiated, sample_inputs
from sampled import meta, profile_of, target_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import opreg
from opreg.core.describe import specs_of
from opreg.core.torch_private import aten_overload
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning
from opreg.runtime.planned import plan_specs

pytestmark = pytest.mark.only("scaled_dot_product_attention")

BF16, TOKENS = torch.bfloat16, 75
UNLIKE_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.fixture(params=["default", "without cuDNN"])
def choice(request, one_rig):
    if request.param != "default" and one_rig.simulate:
        pytest.skip("the CPU has one fused kernel")
    with nullcontext() if request.param == "default" else sdpa_kernel(UNLIKE_CUDNN):
        yield


def call_of(rig, kind):
    queries = {"decoding": 1, "not square": 40}.get(kind, TOKENS)
    key_heads = 1 if kind in ("causal", "decoding") else 2
    tensors = [heads(rig, 2, 2, queries, 64, dtype=BF16)]
    tensors += [heads(rig, 2, key_heads, TOKENS, 64, dtype=BF16) for _ in range(2)]
    options = {"is_causal": kind in ("causal", "not square"), "enable_gqa": key_heads == 1}
    if kind in ("padded", "left-padded"):
        options["attn_mask"] = mask_of(kind, TOKENS, rig.device)
    elif kind == "infinite":
        options["attn_mask"] = torch.where(mask_of("left-padded", TOKENS, rig.device), 0, -inf).to(
            BF16
        )
    elif kind == "biased":
        options["attn_mask"] = rig.random(1, 2, TOKENS, TOKENS, dtype=BF16)
    return tensors, options


KINDS = ["causal", "not square", "padded", "left-padded", "infinite", "biased", "decoding"]


@pytest.mark.parametrize("kind", KINDS)
def test_either_pass_may_be_ours(one_rig, choice, kind):
    tensors, options = call_of(one_rig, kind)
    wanted = with_gradients(sdpa, *tensors, **options)
    for forward, backward in (True, True), (True, False), (False, True):
        with opreg.record() as log:
            with one_rig.use() if forward else nullcontext():
                out = sdpa(*tensors, **options)
            with one_rig.use() if backward else nullcontext():
                found = with_gradients(lambda *_, out=out: out, *tensors)
        assert [row.path for row in log.rows] == ["triton"] * (forward + backward), log.rows
        assert_close(found, wanted)
        assert found[0].stride() == wanted[0].stride()


@pytest.mark.parametrize("kind", ["padded", "infinite", "decoding"])
def test_verification_finds_nothing(one_rig, choice, kind):
    tensors, options = call_of(one_rig, kind)
    with one_rig.use(verify="strict"), opreg.record() as log:
        with_gradients(sdpa, *tensors, **options)
    assert [row.path for row in log.rows] == ["triton"] * 2


def test_a_row_of_the_least_float_gives_what_pytorch_gives(one_rig, choice):
    tensors, _ = call_of(one_rig, "padded")
    mask = torch.where(mask_of("left-padded", TOKENS, one_rig.device), 0, torch.finfo(BF16).min)
    call = partial(with_gradients, sdpa, *tensors, mask.to(BF16))
    assert_close(one_rig.run(call), call())


def test_a_checkpoint_may_be_recomputed_outside_the_scope(one_rig, choice):
    tensors, options = call_of(one_rig, "padded")
    out = one_rig.run(lambda: checkpoint(sdpa, *tensors, **options, use_reentrant=False))
    found = with_gradients(lambda *_: out, *tensors)
    assert_close(found, with_gradients(sdpa, *tensors, **options))


@pytest.mark.gpu
def test_a_bias_gets_its_gradient(card):
    tensors, options = call_of(card, "biased")
    call = partial(with_gradients, sdpa, *tensors, options["attn_mask"].requires_grad_())
    with card.use(), opreg.record() as log:
        found = call()
    assert [row.path for row in log.rows] == ["triton"] * 2
    assert_close(found, call())


@pytest.mark.gpu
def test_in_a_graph_every_result_is_on_the_device(card):
    tensors = [each.detach() for each in call_of(card, "padded")[0]]
    call = partial(torch.ops.aten._scaled_dot_product_efficient_attention, *tensors, None, True)
    with card.use():
        assert call()[2].is_cpu
        with opreg.record() as log, torch.cuda.graph(torch.cuda.CUDAGraph()):
            assert not any(each.is_cpu for each in call())
    assert [row.path for row in log.rows] == ["triton"]


def test_a_chosen_kernel_runs(one_rig):
    tensors, options = call_of(one_rig, "causal")
    one_rig.run(lambda: sdpa(*tensors, **options))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), one_rig.use(), opreg.record() as log:
        with_gradients(sdpa, *tensors, **options)
    assert [(row.path, "has chosen" in row.reason) for row in log.rows] == [("native", True)] * 2


def test_dropout_stays_native_unless_forced(one_rig, choice):
    tensors, options = call_of(one_rig, "padded")

    def dropped():
        torch.manual_seed(0)
        return sdpa(*tensors, dropout_p=0.5, **options)

    with one_rig.use(include=["attention"], force=False):
        found = dropped()
    assert found.equal(dropped())


def test_forced_dropout_has_its_gradients_after_the_scope(one_rig):
    (q, k, _), options = call_of(one_rig, "padded")
    v = torch.eye(TOKENS, dtype=BF16, device=one_rig.device).expand(2, 2, -1, -1).requires_grad_()
    with one_rig.use(include=["attention"]), opreg.record() as log:
        weights = sdpa(q, k, v, dropout_p=0.25, **options)
    assert [(row.op, row.path) for row in log.rows] == [("attention", "triton")]
    is_seen = sdpa(q, k, v, **options) != 0
    assert (weights != 0)[is_seen].float().mean().item() == pytest.approx(0.75, abs=0.02)
    grad = torch.randn_like(weights)
    assert_close(torch.autograd.grad(weights, v, grad), [weights.double().mT @ grad.double()])


def test_gradients_repeat_in_deterministic_mode(one_rig):
    tensors, options = call_of(one_rig, "padded")
    torch.use_deterministic_algorithms(True)
    try:
        runs = [one_rig.run(lambda: with_gradients(sdpa, *tensors, **options)) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_opinfo(rig, dtype, request):
    """With gradients. Simulation takes a few samples, unless `--whole` is given."""
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = [each for each in op_db if each.name.endswith(".scaled_dot_product_attention")]
    calls = [Call.of(info, each) for each in sample_inputs(info, rig.device, dtype, True)]
    calls = [call for call in calls if call.args[0].dim() == 4]  # the rest take the math back end
    step = (
        (11 if rig.has_own_kernels else 5)
        if rig.simulate and not request.config.getoption("whole")
        else 1
    )
    op = profile_of("portable").ops["cpu_attention"]
    with opreg.record() as log:
        for call in calls[::step]:
            for each in call, differentiated(call):
                assert difference(each, rig.use(), False, op=op) is None, each
    assert {"backward" in row.op for row in log.rows if row.path == "triton"} == {False, True}


def overload_arguments(name, queries, keys, wants_bias=True):
    q, k = (meta(2, tokens, 4, 64).transpose(1, 2) for tokens in (queries, keys))
    bias, seed = meta(2, 1, queries, keys).expand(2, 4, -1, -1), meta(dtype=torch.int64)
    lse, wanted = meta(2, 4, queries, dtype=torch.float32), [True] * 3 + [wants_bias]
    start, rest = (q, q, k, k), (None, None, queries, keys, 0.0, False)
    return {
        "flash_attention": (q, k, k),
        "cudnn_attention": (q, k, k, bias, True),
        "efficient_attention": (q, k, k, bias, True),
        "cpu_attention": (q, k, k),
        "overrideable_attention": (q, k, k, bias),
        "flash_attention_backward": (*start, q, lse, *rest, seed, seed),
        "cudnn_attention_backward": (*start, q, lse[..., None], seed, seed, bias, *rest),
        "efficient_attention_backward": (*start, bias, q, lse, seed, seed, 0.0, wanted),
        "cpu_attention_backward": (*start, q, lse, 0.0, False),
        "overrideable_attention_backward": (*start, bias, wanted, q, lse, *rest, seed, seed),
    }[name]


OVERLOADS = [op for op in profile_of("nvidia").ops.values() if op.family.startswith("sdpa")]


def plan_of(op, args):
    return plan_specs(op, target_of("nvidia", op), specs_of(args, []), {}, False).plan


@pytest.mark.parametrize("op", OVERLOADS, ids=lambda op: op.name)
def test_results_are_laid_out_as_torch_compile_expects(op):
    if op.name == "overrideable_attention_backward" and torch.__version__ < "2.13":
        pytest.skip("torch 2.11 has no shapes for the op, so cannot compile it")
    args = overload_arguments(op.name, 75, 90)
    plan, results = plan_of(op, args), aten_overload(op.overloads[0])(*args)
    assert list(plan.integers) == [each for each in results if isinstance(each, int)]
    specs = [each and tuple(each[:3]) for each in (plan.result, *plan.extras[: plan.returned])]
    tensors = [each for each in results if not isinstance(each, int)]
    assert specs == [None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]


@pytest.mark.parametrize("op", OVERLOADS, ids=lambda op: op.name)
def test_a_new_length_needs_no_new_kernel(op):
    lengths = 9, 64, 96, 127, 1024, 4099
    assert len({plan_of(op, overload_arguments(op.name, n, n)).variants for n in lengths}) == 1
    assert (
        len({plan_of(op, overload_arguments(op.name, 1, n)).variants for n in (2, *lengths)}) == 1
    )


@pytest.mark.parametrize("op", [op for op in OVERLOADS if op.gradient_call], ids=lambda op: op.name)
def test_the_kernels_that_compile_ahead_are_those_of_the_backward_pass(op):
    bound = signature(op.plan).bind(None, *overload_arguments(op.name, 75, 90))
    bound.apply_defaults()
    forward = plan_specs(op, target_of("nvidia", op), specs_of(bound.args[1:], []), {}, False)
    name, guessed = op.gradient_call(forward.plan, *forward.args)
    backward = profile_of("nvidia").ops[name]
    ahead = plan_specs(backward, target_of("nvidia", backward), guessed, {}, False).plan
    real = overload_arguments(name, 75, 90, wants_bias=False)
    assert ahead.variants == plan_of(backward, real).variants


@pytest.mark.parametrize("fault", ["a key is missed", "the scale is off"])
def test_the_allowance_for_rounded_weights_hides_no_fault(fault):
    q, k, v = (torch.randn(1, 2, TOKENS, 64, dtype=BF16) for _ in range(3))
    wrong = sdpa(q, k[:, :, 1:], v[:, :, 1:]) if "key" in fault else sdpa(q, k, v, scale=0.135)
    op, rerun = profile_of("portable").ops["cpu_attention"], rerunning(sdpa, (q, k, v))
    assert mismatch(wrong, sdpa(q, k, v), (q, k, v), rerun, False, op=op)
