"""`fused.linear_cross_entropy` and `token_logprobs`, against a linear layer and PyTorch's own."""

from collections import Counter
from functools import partial

import pytest
import torch
from rig import CARD
from stock_loss import TERMS, stock, stock_logprobs
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opreg
from opreg.fused import linear_cross_entropy, linear_loss, loss_chunks, token_logprobs

pytestmark = pytest.mark.only("linear_cross_entropy")

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
DEVICE = CARD.device if CARD else "cpu"
on_kernels = pytest.mark.usefixtures("on_kernels")
# The interpreter takes 10 ms a token, so without a card these walk their chunks on the references.
on_kernels_of_a_card = on_kernels if CARD else lambda test: test


# One chunk; four that round a 16-bit sum; and many, which are summed in fp32.
SIZES = [(100, 32, 501), (1000, 32, 501), (20_000, 8, 67)]
if CARD:
    SIZES += [(8000, 512, 5001), (1024, 2048, 50257)]


def unfused(hidden, weight, target, bias=None, **options):
    logits = functional.linear(hidden, weight, bias)
    return stock(logits.to(torch.promote_types(logits.dtype, FP32)), target, **options)


def head(tokens, width, classes, dtype=FP32, bias=True):
    """Hidden states, weight, target and bias. Every fifth target is ignored."""
    with torch.device(DEVICE):
        hidden, weight = torch.randn(tokens, width), torch.randn(classes, width) * width**-0.5
        target, bias = torch.randint(classes, (tokens,)), torch.randn(classes) if bias else None
    target[1::5] = -100
    return cast((hidden, weight, target, bias), dtype)


def cast(args, dtype):
    return [
        each.detach().to(dtype).requires_grad_()
        if each is not None and each.is_floating_point()
        else each
        for each in args
    ]


def leaves(args):
    return [each for each in args if each is not None and each.requires_grad]


def step(function, args, factor=0.3, **options):
    """The loss, and the gradients of a multiple of it."""
    loss = function(*args, **options)
    weights = torch.linspace(1, 2, loss.numel(), device=DEVICE).view(loss.shape)
    return [loss.detach(), *torch.autograd.grad((loss * weights).sum() * factor, leaves(args))]


def errors(found, right):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found[1:], right[1:])])


@pytest.fixture
def tiny_chunks(monkeypatch):
    for name, value in {
        "ALIGNMENT": 1,
        "FEWEST_TOKENS": 2,
        "FROZEN_TOKENS": 2,
        "SUMMING_TOKENS": 2,
    }.items():
        monkeypatch.setattr(loss_chunks, name, value)


@pytest.fixture
def products(monkeypatch):
    """How often each shape of gradient has had a product added to it."""
    shapes, add = Counter(), loss_chunks._add_product

    def counting(total, *args, **keywords):
        shapes[tuple(total.shape)] += 1
        add(total, *args, **keywords)

    monkeypatch.setattr(loss_chunks, "_add_product", counting)
    return shapes


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize(
    ("reduction", "factor", "softcap"), [("mean", 1, None), ("sum", 0.3, 2.0), ("none", 0.3, None)]
)
def test_the_kernels_agree_with_the_stock_layers(rig, reduction, factor, softcap):
    args, options = head(3, 8, 37), {"reduction": reduction, "softcap": softcap, "factor": factor}
    with rig.use(), opreg.record() as log:
        found = step(linear_cross_entropy, args, **options)
    ops = {"cross_entropy", "cross_entropy_backward"} | (
        {"rescale"} if reduction != "none" else set()
    )
    assert {(row.op, row.path) for row in log.rows} == {(op, "triton") for op in ops}
    torch.testing.assert_close(found, step(unfused, args, **options))


@pytest.mark.parametrize(("reduction", "dtype"), [("mean", FP32), ("none", FP32), ("sum", FP16)])
@pytest.mark.usefixtures("tiny_chunks")
@on_kernels
def test_smoothing_z_loss_and_class_weights(reduction, dtype):
    args, options = head(5, 8, 37, dtype), {"reduction": reduction, **TERMS}
    options["class_weight"] = 9 * torch.rand(37, device=DEVICE)
    found, right = step(linear_cross_entropy, args, **options), step(unfused, args, **options)
    close = {"rtol": 0.01, "atol": 0.01} if dtype == FP16 else {}
    torch.testing.assert_close(found, right, **close)


def mixed(function, shares):
    """A function like a loss, of the log-probabilities and the entropy."""

    def loss(*args, **options):
        return sum(share * each for share, each in zip(shares, function(*args, **options)) if share)

    return loss


@pytest.mark.parametrize("shares", [(1, 0), (0, 1), (1, -0.4)], ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.usefixtures("tiny_chunks")
@on_kernels
def test_token_logprobs_and_entropy_with_their_gradients(products, shares, is_frozen):
    hidden, weight, tokens, bias = head(4, 8, 37)
    frozen = [each.requires_grad_(not is_frozen) for each in (weight, bias)]
    args = [hidden.view(2, 2, 8), frozen[0], tokens.view(2, 2), frozen[1]]
    options = {"temperature": 0.7, "softcap": 3.0 if shares[1] else None}
    found, right = (
        step(mixed(f, shares), args, **options) for f in (token_logprobs, stock_logprobs)
    )
    torch.testing.assert_close(found, right)
    # Of two chunks, in two parts of the classes. The entropy's gradient is never found ahead.
    assert products[2, 8] == (8 if is_frozen and shares[1] else 4)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
@on_kernels_of_a_card
def test_token_logprobs_in_bf16_are_as_accurate_as_the_stock_layers(size, is_frozen):
    args, shares = head(*size, BF16, bias=False), (1, 0 if is_frozen else 0.5)
    wide = cast(args, FP64)
    for each in (args, wide):
        each[1].requires_grad_(not is_frozen)
    right = step(mixed(stock_logprobs, shares), wide)
    ours, theirs = (step(mixed(f, shares), args) for f in (token_logprobs, stock_logprobs))
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    assert (
        errors([None, *ours], [None, *right]) <= 2 * errors([None, *theirs], [None, *right])
    ).all()


@on_kernels
def test_tokens_that_cannot_occur_leave_the_entropy_finite():
    hidden, weight, tokens, bias = head(3, 8, 20)
    bias.data[10:], tokens = -torch.inf, tokens.clamp(max=9)
    loss = mixed(token_logprobs, (1, 1))
    found = step(loss, [hidden, weight, tokens, bias])
    right = step(loss, cast([hidden, weight[:10], tokens, bias[:10]], FP32))
    torch.testing.assert_close([*found[:2], found[2][:10], found[3][:10]], right)
    assert not found[2][10:].any()


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_invariant_token_logprobs_are_those_of_a_sampler(one_rig, monkeypatch, dtype):
    count = 700 if CARD else 5
    if not CARD:
        monkeypatch.setattr(loss_chunks, "chunking", lambda *_: (2, False))
    hidden, weight, tokens, _ = head(count, 32, 50_001 if CARD else 40, dtype, bias=False)
    options = {"temperature": 0.7, "softcap": 4.0}
    with one_rig.use(invariant=True):
        together = token_logprobs(hidden, weight, tokens, **options)
        with torch.no_grad():
            alone = token_logprobs(hidden[-1:], weight, tokens[-1:], **options)
            logits = (functional.linear(hidden[-1:], weight) / 4).tanh() * 4
            sampled = (logits.float() / 0.7).log_softmax(-1)[0, tokens[-1]]
    assert [each[-1] for each in together] == [each[0] for each in alone]
    assert alone.logprobs[0] == sampled


@pytest.mark.parametrize(("source", "dtype"), [(BF16, BF16), (FP32, FP16), (BF16, FP32)])
@pytest.mark.parametrize(("size", "factor"), [(5000, 1.0), (77, 1 / 3)])
def test_rescale_rounds_once(rig, source, dtype, size, factor):
    x, factor = rig.random(size, dtype=source), torch.tensor(factor, device=rig.device)
    right = (x.float() * factor).to(dtype)
    assert rig.run(lambda: linear_loss.rescale(x, factor, dtype)).equal(right)
    assert rig.run(lambda: linear_loss._scaled(x, factor, dtype)).equal(right)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_kernels_of_a_card
def test_bf16_is_as_accurate_as_the_stock_layers(size, reduction):
    args = head(*size, BF16)
    right = step(unfused, cast(args, FP64), reduction=reduction)
    ours, theirs = (step(f, args, reduction=reduction) for f in (linear_cross_entropy, unfused))
    assert [each.dtype for each in ours] == [FP32, BF16, BF16, BF16]
    assert (errors(ours, right) <= 2 * errors(theirs, right)).all()
    # In a single number, the stock layers' errors may happen to cancel.
    allowed = 2 * (theirs[0] - right[0]).norm() if reduction == "none" else 3e-4 * right[0]
    assert (ours[0] - right[0]).norm() <= allowed


@pytest.mark.parametrize(("dtype", "loss_scale"), [(BF16, 1), (FP16, 2**20)])
@pytest.mark.parametrize("hidden_dtype", ["fp32", "autocast's"])
@on_kernels_of_a_card
def test_autocast_with_fp32_weights(dtype, loss_scale, hidden_dtype, monkeypatch):
    """Most classes are too unlikely for fp16, unless their gradients are scaled before rounding."""
    hidden, weight, target, bias = head(600, 16, 300)
    bias = (bias.detach() - 14 * (torch.arange(300, device=DEVICE) >= 10)).requires_grad_()
    target = torch.where(target < 0, target, target % 10)
    args = [hidden if hidden_dtype == "fp32" else cast([hidden], dtype)[0], weight, target, bias]
    right = step(unfused, cast(args, FP64), loss_scale)
    ours, theirs = (
        step(torch.autocast(DEVICE, dtype)(f), args, loss_scale)
        for f in (linear_cross_entropy, unfused)
    )
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    assert (errors(ours, right) <= 2 * errors(theirs, right)).all()
    unlikely = [[None, each[2][10:]] for each in (ours, theirs, right)]
    assert errors(unlikely[0], unlikely[2]) <= 2 * errors(unlikely[1], unlikely[2])
    if dtype == FP16 and not CARD:  # the path of a card, with its matmul in plain PyTorch
        monkeypatch.setattr(linear_loss, "has_wide_matmul", lambda device: True)
        monkeypatch.setattr(loss_chunks, "_add_product", wide_product)
        ahead = step(torch.autocast(DEVICE, dtype)(linear_cross_entropy), args, loss_scale)
        assert (errors(ahead, right) <= 2 * errors(theirs, right)).all()
        assert errors([None, ahead[2][10:]], unlikely[2]) <= 2 * errors(unlikely[1], unlikely[2])


def wide_product(total, a, b, overwrite):
    total.addmm_(a.float(), b.float(), beta=not overwrite)


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias", "hidden weight bias", ""])
@on_kernels_of_a_card
def test_only_the_gradients_that_are_needed_are_computed(products, trained):
    hidden, weight, target, bias = args = head(1024, 8, 24)
    for name, leaf in {"hidden": hidden, "weight": weight, "bias": bias}.items():
        leaf.requires_grad_(name in trained or not trained)
    with torch.set_grad_enabled(bool(trained)):
        loss = linear_cross_entropy(hidden, weight, target, bias)
    torch.testing.assert_close(loss, unfused(*args))
    if trained:
        found, right = (torch.autograd.grad(each, leaves(args)) for each in (loss, unfused(*args)))
        torch.testing.assert_close(found, right)
    assert products == +Counter(
        {(256, 8): 4 * ("hidden" in trained), (24, 8): 4 * ("weight" in trained)}
    )


@pytest.mark.parametrize("has_bias", [False, True])
@on_kernels_of_a_card
def test_every_length_is_served_by_few_shapes_of_matmul(products, has_bias):
    for tokens in (129, 300, 383):
        args = head(tokens, 8, 24, bias=has_bias)
        torch.testing.assert_close(step(linear_cross_entropy, args), step(unfused, args))
    assert set(products) == {(128, 8), (256, 8), (24, 8)}


def plain_criterion(target):
    return linear_loss.Criterion(target, None, None, -100, None, 0.0)


def test_no_tensor_holds_more_than_a_quarter_of_the_logits():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    hidden, weight, target, bias = head(2048, 8, 256)
    shared, criterion = loss_chunks.Head(hidden, weight, bias, FP32), plain_criterion(target)
    with torch.no_grad(), Largest() as largest:
        loss_chunks.walk(
            shared, linear_loss._visit(criterion, torch.ones((), device=DEVICE)), [FP32] * 3
        )
    assert largest.elements == 2048 * 256 // 4


@on_kernels
@pytest.mark.usefixtures("tiny_chunks")
def test_a_backward_is_right_each_time_and_gives_its_memory_away():
    args = head(5, 8, 20)
    loss, right = linear_cross_entropy(*args), step(unfused, args, 5)[1:]
    computed_ahead = loss.grad_fn.ahead[2].data_ptr()
    (loss * 2).backward(retain_graph=True)
    assert args[1].grad.data_ptr() == computed_ahead
    (loss * 3).backward()
    torch.testing.assert_close([each.grad for each in leaves(args)], right)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("tokens", [0, 4])
@pytest.mark.parametrize(("reduction", "factor"), [("mean", 1), ("sum", torch.inf), ("none", 1)])
def test_no_target_counts(request, tokens, reduction, factor):
    if tokens:
        request.getfixturevalue("on_kernels")
    args = head(tokens, 8, 20)
    args[2].fill_(-100)
    ours, right = (
        step(f, args, factor, reduction=reduction) for f in (linear_cross_entropy, unfused)
    )
    torch.testing.assert_close(ours, right, equal_nan=True)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@on_kernels
@pytest.mark.usefixtures("tiny_chunks")
def test_views_with_leading_dims_under_a_checkpoint(reduction):
    def shifted(function):
        def loss(hidden, weight, target, bias):
            views = hidden.view(2, 4, 8)[:, :-1], weight.t(), target.view(2, 4)[:, 1:].int()
            return function(*views, reduction=reduction)

        return lambda *args: checkpoint(loss, *args, use_reentrant=False)

    args = head(8, 8, 20, bias=False)
    args[1] = args[1].detach().t().contiguous().requires_grad_()
    ours, right = (step(shifted(f), args) for f in (linear_cross_entropy, unfused))
    torch.testing.assert_close(ours, right, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_kernels
def test_a_loss_can_be_scaled_in_place(reduction):
    def plain_head(hidden, weight, target, bias, **options):
        return opreg.fused.cross_entropy(functional.linear(hidden, weight, bias), target, **options)

    args = head(5, 8, 20)
    right = step(lambda *args: unfused(*args, reduction=reduction) / 4, args)
    for function in (linear_cross_entropy, plain_head):
        found = step(lambda *args, f=function: f(*args, reduction=reduction).div_(4), args)
        torch.testing.assert_close(found, right)


def test_higher_and_forward_derivatives():
    hidden, weight, target, bias = head(3, 2, 4, FP64)

    def loss(hidden, weight, bias):
        return linear_cross_entropy(hidden, weight, target, bias, softcap=2.0)

    def tied(weight):
        return loss(weight[:3] * 2, weight, None)

    assert torch.autograd.gradcheck(loss, (hidden, weight, bias), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, (hidden, weight, bias))
    for is_frozen in (False, True):
        given = hidden, weight.detach().requires_grad_(not is_frozen)
        for check in (
            partial(torch.autograd.gradcheck, check_forward_ad=True),
            torch.autograd.gradgradcheck,
        ):
            assert check(partial(token_logprobs, tokens=target, temperature=0.7), given)
    once, twice = (torch.autograd.grad(tied(weight), weight, create_graph=c) for c in (False, True))
    torch.testing.assert_close(once, twice)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_registered_op(reduction):
    (hidden, weight, target, bias), ahead = head(130, 8, 20, BF16), reduction == "mean"
    arguments = (hidden, weight, bias, BF16, *plain_criterion(target), reduction, [ahead] * 3)
    torch.library.opcheck(torch.ops.opreg.linear_cross_entropy, arguments)
    arguments = (hidden, weight.requires_grad_(not ahead), None, BF16, target, -100, 1.0, None, 2.0)
    torch.library.opcheck(torch.ops.opreg.token_logprobs, (*arguments, ahead))


@on_kernels
@pytest.mark.usefixtures("tiny_chunks")
def test_one_compile_serves_every_length():
    def both(hidden, weight, target, bias):
        fused = linear_cross_entropy(hidden, weight, target, bias, reduction="sum", softcap=9.0)
        fused = fused / 7 + sum(token_logprobs(hidden, weight, target, temperature=2)).sum()
        fused = fused + linear_cross_entropy(hidden, weight, target, **TERMS)
        return fused + opreg.fused.cross_entropy(hidden, target.clamp(max=7))

    backend = "inductor" if CARD else "aot_eager"
    compiled = torch.compile(both, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        args = head(tokens, 8, 20)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, args), step(both, args))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@on_kernels
def test_the_host_never_waits(dtype):
    args = head(600, 64, 1001, dtype)
    step(linear_cross_entropy, args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(linear_cross_entropy, args)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(3, 5)}, ValueError, r"weight must have shape \[classes, 3\]"),
        ({"weight": torch.ones(5, 3, dtype=BF16)}, TypeError, "outside autocast"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must have shape \[5\]"),
        ({"target": torch.ones(3, dtype=torch.int64)}, ValueError, r"target must have shape \[2\]"),
        ({"target": torch.tensor([0, 5])}, IndexError, "out of bounds"),
        ({"reduction": None}, ValueError, "reduction must be"),
    ],
)
def test_bad_arguments(change, error, message):
    target = torch.ones(2, dtype=torch.int64)
    arguments = {"hidden": torch.ones(2, 3), "weight": torch.ones(5, 3), "target": target}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**arguments | change)


@pytest.mark.parametrize(("temperature", "error"), [(0, ValueError), (None, TypeError)])
def test_a_bad_temperature(temperature, error):
    with pytest.raises(error, match="token_logprobs: temperature must be"):
        token_logprobs(*head(2, 3, 5), temperature=temperature)


def test_the_logprobs_of_no_tokens():
    found = step(mixed(token_logprobs, (1, 1)), head(0, 8, 20))
    assert [each.shape for each in found] == [(0,), (0, 8), (20, 8), (20,)]
    assert not found[2].any()


@on_kernels
@pytest.mark.usefixtures("tiny_chunks")
def test_what_fresh_memory_holds_reaches_no_gradient():
    args = head(7, 32, 301, BF16)
    expected = step(linear_cross_entropy, args)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
    try:
        found = step(linear_cross_entropy, args)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, expected)
