"""The fused norms, rotary and gated activations, against the models' formulas in fp64."""

from dataclasses import replace
from functools import partial

import ascend_offline as ascend
import pytest
import torch
from offline import plan_for, ptx_of
from rig import CARD, WIDE_CORES, assert_kernels_ran
from sampled import meta, profile_of, target_of
from torch.nn.functional import gelu, silu

import opreg
from opreg import fused
from opreg.core.describe import specs_of
from opreg.operators.layers.glu.ops import swiglu_backward

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
pytestmark = pytest.mark.only("fused_norm", "fused_norm_backward", "glu", "rotation")


@pytest.fixture(autouse=True)
def _three_cores(monkeypatch):
    """So that small inputs give each core several tasks, and few idle ones are interpreted."""
    for backend in () if CARD else WIDE_CORES:
        device = profile_of(backend).device(torch.device("cpu"))
        monkeypatch.setattr(device, "limits", replace(device.limits, cores=3))


def norm(x, weight, eps=1e-6, offset=0.0, dtype=None):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * (offset + weight)


def add_norm(x, residual, weight, **options):
    return norm(x + residual, weight, **options), x + residual


def glu(activation, gate, up=None):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return activation(gate) * up


def rotate(q, k, cos, sin, q_weight=None, k_weight=None, interleaved=False):
    """As Llama does it, after DeepSeek-V3's reordering or Qwen3's norms."""
    rot, results = cos.shape[-1], []
    if interleaved:
        cos, sin = (table[..., : rot // 2].repeat(1, 1, 2) for table in (cos, sin))
    for x, weight in ((q, q_weight), (k, k_weight)):
        x, rest = (x if weight is None else norm(x, weight)).split([rot, x.shape[-1] - rot], -1)
        if interleaved:
            x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
        turned = torch.cat((-x[..., rot // 2 :], x[..., : rot // 2]), -1)
        results.append(torch.cat((x * cos[:, None] + turned * sin[:, None], rest), -1))
    return tuple(results)


def rotary(q, k, cos, sin, q_weight=None, k_weight=None, **options):
    return fused.rotary(q, k, cos, sin, q_weight=q_weight, k_weight=k_weight, **options)


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def check(rig, ours, formula, inputs, frozen=(), upstream=torch.randn_like, roundings=1):
    """Kernels give the results and gradients, within a rounding of the truth. Returns them."""
    inputs = [x.detach().requires_grad_(n not in frozen) for n, x in enumerate(inputs)]
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    before = [x.detach().clone() for x in inputs]
    expected = as_tuple(formula(*exact))
    with rig.use(), opreg.record() as log:
        results = as_tuple(ours(*inputs))
        grads = [upstream(each) for each in results]
        found = torch.autograd.grad(results, [x for x in inputs if x.requires_grad], grads)
    assert_kernels_ran(log)
    assert [row.op.endswith("_backward") for row in log.rows] == [False, True]
    assert all(map(torch.equal, inputs, before))
    expected += torch.autograd.grad(expected, [x for x in exact if x.requires_grad], grads)
    for mine, truth in zip(results + found, expected, strict=True):
        eps, largest = torch.finfo(mine.dtype).eps, truth.abs().max().item()
        atol = largest * (4e-6 + (roundings - 1) * eps)
        torch.testing.assert_close(mine.double(), truth, rtol=eps / 2, atol=atol)
    return results, found


def sliced(x):
    """The same values, in rows that start off the 16-byte grid."""
    return torch.cat((x[..., :3], x), -1)[..., 3:]


def transposed(x):
    return x.mT.contiguous().mT


def expanded(x):
    return x.new_full((), 0.75).expand_as(x)


WIDTHS = [1, 37, 576, 2880, 17000] + ([128, 4096, 5120, 7168, 8192, 16384] if CARD else [])
TOKENS = 1001 if CARD else 3


@pytest.mark.parametrize("hidden", WIDTHS)
def test_norms_of_any_width(rig, hidden):
    x, residual = (rig.random(TOKENS, hidden) for _ in range(2))
    # With one feature, a gradient is nothing but the error of cancelling, unless eps is large.
    ours, formula = (partial(f, eps=0.5, offset=1.0) for f in (fused.add_rms_norm, add_norm))
    check(rig, ours, formula, [x, residual, rig.random(hidden)])
    if CARD or hidden == 576:
        ours, formula = (partial(f, eps=0.5) for f in (fused.rms_norm, norm))
        check(rig, ours, formula, [x.to(BF16), rig.random(hidden, dtype=BF16)])


@pytest.mark.parametrize("layout", [sliced, transposed, lambda x: x.transpose(0, 1)[:, ::2]])
def test_norms_take_any_strides(rig, layout):
    x, weight = layout(rig.random(5, 3, 40, dtype=FP16)), rig.random(40, dtype=FP16)
    (result,), _ = check(rig, fused.rms_norm, norm, [x, weight], upstream=expanded)
    assert result.is_contiguous()
    inputs = [rig.random(*x.shape), layout(rig.random(5, 3, 40)), weight]
    check(rig, fused.add_rms_norm, add_norm, inputs, upstream=lambda y: transposed(y.detach() + 1))


def test_a_weights_gradient_is_summed_over_many_tasks_and_repeats(rig):
    x, weight = rig.random(50_001 if CARD else 301, 200), rig.random(200)
    first, again = (check(rig, fused.rms_norm, norm, [x, weight], (), expanded) for _ in range(2))
    assert torch.equal(first[1][1], again[1][1])


def test_norms_under_autocast_with_a_frozen_weight(rig):
    x, residual, weight = rig.random(9, 64, dtype=BF16), rig.random(9, 64), rig.random(64)
    ours = partial(fused.add_rms_norm, dtype=BF16)
    for terms in ([x, residual], [residual, x]):
        (normed, total), _ = check(rig, ours, add_norm, [*terms, weight], frozen=[2])
        assert (normed.dtype, total.dtype) == (BF16, FP32)


def test_the_sum_is_rounded_before_it_is_normalized(rig):
    x, residual, weight = (rig.random(*shape, dtype=BF16) for shape in ((9, 64), (9, 64), (64,)))
    normed, total = rig.run(lambda: fused.add_rms_norm(x, residual, weight))
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, rig.run(lambda: fused.rms_norm(total, weight)))


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_the_add_may_go_unused(one_rig, used):
    inputs = [one_rig.random(*shape).requires_grad_() for shape in ((3, 8), (3, 8), (8,))]

    def gradients(function):
        return torch.autograd.grad(function(*inputs)[used].sum(), inputs, allow_unused=True)

    torch.testing.assert_close(
        one_rig.run(lambda: gradients(fused.add_rms_norm)), gradients(add_norm)
    )


GLUS = {
    "swiglu": (fused.swiglu, silu),
    "geglu": (fused.geglu, partial(gelu, approximate="tanh")),
    "exact geglu": (partial(fused.geglu, approximate="none"), gelu),
}


@pytest.mark.parametrize("name", GLUS)
def test_gated_activations(rig, name):
    ours, formula = GLUS[name][0], partial(glu, GLUS[name][1])
    gate, up = (4 * rig.random(2, TOKENS, 4400, dtype=BF16) for _ in range(2))
    check(rig, ours, formula, [gate, up])
    for width in (2, 74, 1536):
        check(rig, ours, formula, [rig.random(TOKENS, width)])


def test_gated_activations_take_any_strides_and_mixed_dtypes(rig):
    gate, up = rig.random(3, 5, 40, dtype=FP16), rig.random(3, 5, 40)
    formula = partial(glu, silu)
    check(rig, fused.swiglu, formula, [sliced(gate), transposed(up)], upstream=expanded)
    check(rig, fused.swiglu, formula, [transposed(gate)])
    check(rig, fused.swiglu, formula, up.chunk(2, -1), frozen=[0])


def test_the_backward_can_give_the_product_again(rig):
    grad, both = rig.random(5, 24, dtype=BF16), rig.random(5, 48, dtype=BF16)
    for gate, up in ((both, None), both.chunk(2, -1)):
        *grads, product = rig.run(partial(swiglu_backward, grad, gate, up, True))
        *expected, nothing = rig.run(partial(swiglu_backward, grad, gate, up, False))
        assert nothing is None
        torch.testing.assert_close(grads, expected)
        torch.testing.assert_close(product, rig.run(partial(fused.swiglu, gate, up)))


def test_large_gates_saturate(rig):
    gate = torch.tensor([[-1e4, -100, 100, 1e4]], device=rig.device)
    for ours, activation in GLUS.values():
        check(rig, ours, partial(glu, activation), [gate, torch.ones_like(gate)])


def heads(rig, batch, count, seq, dim, dtype=FP32):
    return rig.random(batch, seq, count, dim, dtype=dtype).transpose(1, 2)


SEQ = 777 if CARD else 17
ROTATIONS = {  # batch, heads of q and of k, seq, dim, rot, and the batch of cos
    "grouped": (2, 3, 1, SEQ, 64, 64, 1),
    "one token each": (3, 1, 1, 1, 128, 128, 3),
    "partial": (1, 1, 1, SEQ, 80, 24, 1),
    "one pair": (1, 1, 1, 2, 3, 2, 1),
}


@pytest.mark.parametrize("interleaved", [None, True])
@pytest.mark.parametrize("shape", ROTATIONS)
def test_rotary(rig, shape, interleaved):
    batch, q_heads, k_heads, seq, dim, rot, angles = ROTATIONS[shape]
    dtype = BF16 if shape == "grouped" else FP32
    q, k = (heads(rig, batch, count, seq, dim, dtype) for count in (q_heads, k_heads))
    tables = [rig.random(angles, seq, rot) for _ in range(2)]
    ours, formula = (partial(f, interleaved=interleaved) for f in (rotary, rotate))
    check(rig, ours, formula, [q, k, *tables], frozen=[2, 3])
    results, grads = check(rig, ours, formula, [q, k, *tables, rig.random(dim), rig.random(dim)])
    assert all(each.transpose(1, 2).is_contiguous() for each in results + grads[:2])


@pytest.mark.parametrize("upstream", [torch.Tensor.contiguous, transposed, sliced, expanded])
def test_rotary_takes_slices_and_any_gradient(rig, upstream):
    q = heads(rig, 2, 2, 5, 48, BF16)[..., 32:]
    k = rig.random(2, 5, 72, dtype=BF16)[..., 56:].view(2, 1, 5, 16)
    tables = [rig.random(1, 9, 16, dtype=BF16)[:, 4:].expand(2, 5, 16) for _ in range(2)]
    weights = [rig.random(16, dtype=BF16) for _ in range(2)]
    inputs, gradient = [q, k, *tables, *weights], lambda y: upstream(torch.randn_like(y))
    check(rig, rotary, rotate, inputs, frozen=[2, 3, 4, 5], upstream=gradient)


def samples(random):
    """Each function with small arguments."""
    q, k, tables = random(2, 2, 3, 6), random(2, 1, 3, 6), [random(1, 3, 4) for _ in range(2)]
    return [
        (partial(fused.rms_norm, offset=1.0), [random(3, 4), random(4)]),
        (fused.add_rms_norm, [random(3, 4), random(3, 4), random(4)]),
        (fused.swiglu, [random(3, 4)]),
        (fused.geglu, [random(3, 4), random(3, 4)]),
        (rotary, [q, k, *tables]),
        (partial(rotary, interleaved=True), [q, k, *tables, random(6), random(6)]),
    ]


def test_the_plain_forms_have_first_and_second_derivatives():
    for function, inputs in samples(partial(torch.randn, dtype=FP64, requires_grad=True)):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_second_derivatives_after_a_kernel_equal_the_plain_ones(one_rig):
    def second(function, inputs):
        loss = sum(each.sin().sum() for each in as_tuple(function(*inputs)))
        grads = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), inputs)

    for function, inputs in samples(lambda *shape: one_rig.random(*shape).requires_grad_()):
        expected = second(function, [x.detach().cpu().double().requires_grad_() for x in inputs])
        for mine, truth in zip(one_rig.run(partial(second, function, inputs)), expected):
            assert (mine.cpu() - truth).abs().max() < 1e-4 * truth.abs().max()


def test_batched_gradients_equal_single_ones(one_rig):
    for function, inputs in samples(lambda *shape: one_rig.random(*shape).requires_grad_()):
        with one_rig.use():
            found = torch.autograd.functional.jacobian(function, tuple(inputs), vectorize=True)
        on_host = tuple(x.cpu() for x in inputs)
        expected = torch.autograd.functional.jacobian(function, on_host)
        torch.testing.assert_close(found, expected, check_device=False)


def test_empty_inputs(one_rig):
    def random(*shape):
        return one_rig.random(*[0 if size == 3 else size for size in shape]).requires_grad_()

    for function, inputs in samples(random):
        with one_rig.use():
            loss = sum(each.sum() for each in as_tuple(function(*inputs)))
            grads = torch.autograd.grad(loss, inputs)
        assert all(grad.shape == x.shape and not grad.any() for grad, x in zip(grads, inputs))


def test_the_registered_ops(one_rig):
    def random(*shape, dtype=FP32):
        return transposed(one_rig.random(1, *shape, dtype=dtype))[0].requires_grad_()

    x, weight, tables = random(3, 8), random(8), [one_rig.random(1, 3, 8) for _ in range(2)]
    q, k = random(2, 2, 3, 8), random(2, 1, 3, 8)
    for name, *args in [
        ("fused_rms_norm", x, weight, 1e-6, 0.0, None),
        ("add_rms_norm", random(3, 8, dtype=BF16), x, weight, 1e-6, 1.0, BF16),
        ("swiglu", x, None),
        ("geglu", x, random(3, 8), "none"),
        ("rotary", q, k, *tables, weight, random(8), 1e-6, False),
    ]:
        with one_rig.use():
            torch.library.opcheck(getattr(torch.ops.opreg, name).default, args)


def test_a_new_token_count_selects_no_new_kernel():
    def variants(batch, seq):
        x, weight, table = meta(batch, seq, 2048), meta(2048), meta(1, seq, 128)
        q = x.view(batch, seq, 16, 128).transpose(1, 2)
        turned = q, q, table, table, weight[:128], weight[:128]
        plans = [
            plan_for("add_rms_norm", x, x, weight, 1e-6, 0.0, None),
            plan_for("fused_rms_norm_backward", x, x, weight, x, 1e-6, 0.0, True, None),
            plan_for("swiglu", x, None),
            plan_for("rotary", *turned, 1e-6, False),
            plan_for("rotary_backward", *turned, q, q, 1e-6, False, True),
        ]
        return [launch.variant for plan in plans for launch in plan.launches]

    assert variants(1, 1) == variants(8, 1) == variants(1, 777) == variants(4, 2048)


LONG, PAIRS = meta(2**16, 2**16), meta(2**12, 2**12, 4, 96)
RARE_VARIANTS = [
    ("add_rms_norm", LONG, LONG, meta(2**16), 1e-6, 0.0, FP32),
    ("fused_rms_norm_backward", LONG, LONG, meta(2**16), None, 1e-6, 0.0, False, FP32),
    ("geglu_backward", LONG, LONG, LONG, "none", True),
    ("rotary", PAIRS, PAIRS, meta(1, 4, 64), meta(1, 4, 64), None, None, 1e-6, True),
]


@pytest.mark.parametrize("call", RARE_VARIANTS, ids=lambda call: call[0])
def test_wide_variants_compile_to_vector_code(call):
    for launch in plan_for(*call).launches:
        assert launch.wide
        assert "ld.global.v" in ptx_of(launch, may_divide=True)


@pytest.mark.skipif(not ascend.PYTHON, reason="OPREG_ASCEND_PYTHON is not set")
def test_every_piece_of_rotary_compiles_for_ascend():
    op = profile_of("ascend").ops["rotary_backward"]
    x, table, weight = meta(2, 3, 99, 80), meta(1, 99, 24), meta(80)
    args = specs_of((x, x, table, table, weight, weight, x, x, 1e-6, True, True), [])
    (answer,) = ascend.compile_all(op.plan(target_of("ascend", op), *args).launches[:1])
    assert "error" not in answer, answer["error"]


X, TABLE = torch.ones(1, 2, 3, 4), torch.ones(1, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, t: fused.rms_norm(x, t), ValueError, r"weight must have shape \[4\]"),
        (lambda x, t: fused.rms_norm(x, None), TypeError, "weight must be a tensor"),
        (lambda x, t: fused.rms_norm([1.0], t[0, 0]), TypeError, "x must be a tensor"),
        (lambda x, t: fused.rms_norm(x.long(), t[0, 0]), TypeError, "x must be .* not torch.int64"),
        (lambda x, t: fused.rms_norm(x, t[0, 0], None), TypeError, "eps must be a number"),
        (lambda x, t: fused.rms_norm(x, t[0, 0], dtype=torch.int8), TypeError, "dtype must be"),
        (lambda x, t: fused.rms_norm(x.sum(), t[0, 0]), ValueError, "at least one dim"),
        (lambda x, t: fused.add_rms_norm(x, t, t[0, 0]), ValueError, "residual must have shape"),
        (lambda x, t: fused.add_rms_norm(x, None, t[0, 0]), TypeError, "residual must be a tensor"),
        (lambda x, t: fused.swiglu(x[..., :3]), ValueError, "must be even, not 3"),
        (lambda x, t: fused.swiglu(x, t), ValueError, "up must have shape"),
        (lambda x, t: fused.swiglu(x, 2.0), TypeError, "up must be a tensor"),
        (lambda x, t: fused.geglu(x, approximate="fast"), ValueError, "'tanh' or 'none'"),
        (lambda x, t: fused.rotary(x[0], x, t, t), ValueError, r"\[batch, heads, seq, dim\]"),
        (lambda x, t: fused.rotary(x, x[:, :, :2], t, t), ValueError, "k must have shape"),
        (lambda x, t: fused.rotary(x, x, t[:, :2], t), ValueError, "cos must have shape"),
        (lambda x, t: fused.rotary(x, x, t[..., :3], t[..., :3]), ValueError, "must be even"),
        (lambda x, t: fused.rotary(x, x, t, t, q_weight=t[0, 0]), ValueError, "together"),
    ],
)
def test_bad_arguments_are_named(one_rig, call, error, message):
    with one_rig.use(), pytest.raises(error, match=message):
        call(X.to(one_rig.device), TABLE.to(one_rig.device))


def test_a_first_argument_that_is_no_tensor_is_named_outside_a_scope_too():
    with pytest.raises(TypeError, match="gate must be a tensor, not list"):
        fused.swiglu([1.0, 2.0])
