"""The router and the experts, against loops in fp64 that share no code with them."""

from functools import partial

import pytest
import torch
from rig import CARD
from sampled import distinct, profile_of, target_of
from torch.nn import functional

import opreg
from opreg.fused import grouped, moe_experts, moe_route
from opreg.runtime.samples import all_workloads

NAN, INF = float("nan"), float("inf")
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
STEPS = ("moe_sort", "moe_permute", "swiglu", "geglu", "moe_unpermute", "moe_glu_backward")
STEPS += ("grouped_mm",)


def all_on_kernels(test):
    ops = (*STEPS, "moe_route", "moe_route_backward", "moe_decode")
    return pytest.mark.only(*ops)(pytest.mark.usefixtures("on_kernels")(test))


def assert_near(found, expected, dtype):
    for ours, truth in zip(found, expected, strict=True):
        assert ours.shape == truth.shape
        error = (ours.double() - truth).norm()
        assert error <= max(3 * torch.finfo(dtype).eps, 2e-6) * truth.norm()


def with_gradients(function, *inputs):
    """The result, and each float input's gradient for an upstream one that all dtypes can hold."""
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    result = function(*inputs)
    upstream = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 3
    floats = [each for each in inputs if each.requires_grad]
    return [result, *torch.autograd.grad(result, floats, upstream.to(result.dtype))]


def in_fp64(tensors):
    return [each.double() if each.is_floating_point() else each for each in tensors]


@pytest.mark.only("moe_route", "moe_route_backward")
@pytest.mark.parametrize(
    ("shape", "top_k", "normalize", "dtype", "asked"),
    [
        ((37, 128), 8, True, BF16, None),
        ((3, 5, 60), 4, False, FP16, FP32),
        ((70, 8), 2, True, BF16, FP32),
        ((9, 257), 10, False, FP32, None),
        ((5,), 5, True, FP32, None),
        ((0, 8), 2, True, FP32, None),
    ],
)
def test_route(rig, shape, top_k, normalize, dtype, asked):
    logits = (rig.random(*shape) * 4).round().to(dtype) / 4  # with many ties, and both zeros
    route = partial(moe_route, top_k=top_k, normalize=normalize, dtype=asked)
    weights, ids = rig.run(lambda: route(logits))
    rows = logits.reshape(-1, shape[-1]).tolist()
    by_hand = [sorted(range(len(row)), key=lambda e: -row[e])[:top_k] for row in rows]
    assert ids.reshape(-1, top_k).tolist() == by_hand
    assert (weights.dtype, ids.dtype) == (asked or dtype, torch.int64)

    def plain(x):
        shares = x.softmax(-1).gather(-1, ids)
        return shares / shares.sum(-1, keepdim=True) if normalize else shares

    expected = with_gradients(plain, logits.double())
    assert_near(rig.run(lambda: with_gradients(lambda x: route(x)[0], logits)), expected, dtype)
    assert_near(
        with_gradients(lambda x: route(x)[0], logits.cpu()), [e.cpu() for e in expected], dtype
    )


@pytest.mark.only("moe_route")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("normalize", [False, True])
def test_route_of_logits_that_are_not_finite(one_rig, dtype, normalize):
    rows = [[0, -INF, -INF, -INF], [1, NAN, 2, 3], [INF, 0, 1, 2], [-INF] * 4]
    logits = torch.tensor(rows, dtype=dtype, device=one_rig.device)
    weights, ids = one_rig.run(lambda: moe_route(logits, 2, normalize=normalize))
    assert ids.tolist() == [[0, 1], [1, 3], [0, 3], [0, 1]]
    assert weights[0].tolist() == [1, 0]
    assert weights[1:].isnan().all()


def layer(device, tokens, topk, experts, hidden, inner, dtype, routing_dtype=FP32):
    """Expert 1 gets no token, and a third of the slots are unrouted, with NaN for a weight."""
    with torch.device(device):
        ids = torch.randint(experts, (tokens, topk))
        unrouted = (torch.arange(tokens * topk).view(tokens, topk) % 3 == 2) | (ids == 1)
        ids = torch.where(unrouted, torch.where(ids == 0, -1, ids + experts - 1), ids)
        weights = torch.rand(tokens, topk).masked_fill(unrouted, NAN).to(routing_dtype)
        gate_up = torch.randn(experts, 2 * inner, hidden) / hidden**0.5
        down = torch.randn(experts, hidden, inner)
        return (
            torch.randn(tokens, hidden).to(dtype),
            ids,
            weights,
            gate_up.to(dtype),
            down.to(dtype),
        )


def by_hand(x, ids, weights, gate_up, down, activation="silu"):
    result = torch.zeros_like(x)
    for expert in range(len(down)):
        token, k = torch.where(ids == expert)
        gate, up = (x[token] @ gate_up[expert].T).chunk(2, 1)
        rows = (ACTIVATIONS[activation](gate) * up) @ down[expert].T
        result = result.index_add(0, token, rows * weights[token, k, None])
    return result


@pytest.mark.only(*STEPS)
@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("sizes", "dtype", "routing_dtype", "activation"),
    [
        ((9, 2, 4, 32, 24), BF16, FP32, "silu"),
        ((5, 3, 5, 16, 40), FP16, FP16, "gelu_tanh"),
        ((7, 2, 3, 13, 7), FP32, FP32, "gelu"),
    ],
)
def test_experts_and_their_gradients(rig, sizes, dtype, routing_dtype, activation):
    inputs = layer(rig.device, *sizes, dtype, routing_dtype)
    experts = partial(moe_experts, activation=activation)
    found = rig.run(lambda: with_gradients(experts, *inputs))
    expected = with_gradients(partial(by_hand, activation=activation), *in_fp64(inputs))
    assert [each.dtype for each in found] == [dtype, dtype, routing_dtype, dtype, dtype]
    assert_near(found, expected, dtype)
    assert not found[3][1].any()
    assert not found[4][1].any()


@pytest.mark.usefixtures("poisoned")
def test_experts_with_long_rows_on_pytorchs_grouped_matmul(rig):
    inputs = layer(rig.device, 1, 2, 8, 8, 2600, BF16, BF16)
    with rig.use(include=set(STEPS) - {"grouped_mm"}), opreg.record() as log:
        found = with_gradients(moe_experts, *inputs)
    assert {row.op for row in log.rows if row.path == "native"} == {"grouped_mm", "grouped_glu"}
    assert_near(found, with_gradients(by_hand, *in_fp64(inputs)), BF16)


@pytest.mark.only("moe_decode")
@pytest.mark.parametrize(
    ("sizes", "dtype", "activation"),
    [
        ((1, 3, 8, 40, 24), BF16, "silu"),
        ((2, 2, 6, 264, 13), FP16, "gelu_tanh"),
        ((1, 3, 6, 11, 270), FP32, "gelu"),
    ],
)
def test_a_few_tokens_take_one_op(rig, sizes, dtype, activation):
    inputs = layer(rig.device, *sizes, dtype)
    inputs[3][1] = inputs[4][1] = NAN
    found = rig.run(lambda: moe_experts(*inputs, activation=activation))
    assert_near([found], [by_hand(*in_fp64(inputs), activation)], dtype)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64])
@pytest.mark.parametrize("tokens", [0, 1, 18])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts_in_plain_pytorch(tokens, dtype, transposed):
    x, ids, weights, *matrices = layer("cpu", tokens, 2, 4, 16, 8, dtype)
    matrices = [each.mT.contiguous().mT if transposed else each for each in matrices]
    inputs = (x, ids, weights, *matrices)
    expected = with_gradients(by_hand, *in_fp64(inputs))
    found = with_gradients(moe_experts, *inputs)
    assert_near(found, expected, dtype)
    assert [each.stride() for each in found[3:]] == [each.stride() for each in matrices]
    assert_near([moe_experts(*inputs)], expected[:1], dtype)


def block(x, router, gate_up, down):
    weights, ids = moe_route(x @ router, 2)
    return moe_experts(x, ids, weights, gate_up, down)


def block_inputs(device, tokens, dtype):
    x, _, _, gate_up, down = layer(device, tokens, 2, 4, 8, 4, dtype)
    return x, torch.randn(8, 4, dtype=dtype, device=device), gate_up, down


def test_second_derivatives_and_torch_func():
    inputs = [each.requires_grad_() for each in block_inputs("cpu", 3, FP64)]
    assert torch.autograd.gradgradcheck(block, inputs, fast_mode=True)
    expected = torch.autograd.grad(block(*inputs).sum(), inputs)
    graphed = torch.autograd.grad(block(*inputs).sum(), inputs, create_graph=True)
    torch.testing.assert_close(graphed, expected)
    summed = torch.func.grad(lambda *args: block(*args).sum(), (0, 1, 2, 3))
    torch.testing.assert_close(summed(*inputs), expected)


def test_gradients_of_each_sample_with_its_own_routing():
    x, *weights = block_inputs("cpu", 6, FP64)
    gradients = torch.func.grad(lambda *args: block(*args).square().sum(), (0, 1, 2, 3))
    samples = x.view(2, 3, -1)
    found = torch.vmap(gradients, (0, None, None, None))(samples, *weights)
    expected = zip(*(gradients(sample, *weights) for sample in samples))
    torch.testing.assert_close(found, tuple(map(torch.stack, expected)))


def test_experts_where_the_host_cannot_read_the_routing(monkeypatch):
    monkeypatch.setattr(grouped, "_compute", lambda *args: grouped._masked(*args[:3]))
    inputs = layer("cpu", 9, 2, 4, 16, 8, FP32)
    assert_near(
        with_gradients(moe_experts, *inputs), with_gradients(by_hand, *in_fp64(inputs)), FP32
    )
    for op in (torch.ops.opreg.grouped_mm, torch.ops.opreg.moe_experts):
        assert torch.Tag.cudagraph_unsafe in op.default.tags


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "dtype"), [(2, FP16), (40, FP16), (40, BF16)])
@all_on_kernels
def test_a_captured_graph_follows_new_routings(card, tokens, dtype):
    inputs, others = (layer(card.device, tokens, 2, 8, 64, 32, dtype) for _ in range(2))
    moe_experts(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = moe_experts(*inputs)
    for each, other in zip(inputs, others):
        each.copy_(other)
    graph.replay()
    assert_near([result], [by_hand(*in_fp64(others))], dtype)


@all_on_kernels
def test_autocast_multiplies_in_its_dtype(one_rig):
    inputs = layer(one_rig.device, 9, 2, 4, 16, 8, FP32)
    with torch.autocast(one_rig.device, BF16):
        found = with_gradients(moe_experts, *inputs)
    assert {each.dtype for each in found} == {FP32}
    x, ids, weights, gate_up, down = inputs
    expected = with_gradients(
        moe_experts, x.to(BF16), ids, weights, gate_up.to(BF16), down.to(BF16)
    )
    assert all(ours.to(theirs.dtype).equal(theirs) for ours, theirs in zip(found, expected))
    assert not found[-1].equal(expected[-1].float())  # which was never rounded


@all_on_kernels
def test_compiles_whole(one_rig):
    backend = "inductor" if CARD else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (7, 9):
        inputs = block_inputs(one_rig.device, tokens, FP32)
        torch.testing.assert_close(
            with_gradients(compiled, *inputs), with_gradients(block, *inputs)
        )
    for tokens in (1, 17):
        inputs = block_inputs(one_rig.device, tokens, FP32)
        torch.testing.assert_close(compiled(*inputs), block(*inputs))


def test_the_registered_ops(one_rig):
    x, ids, weights, gate_up, down = layer(one_rig.device, 2, 2, 4, 8, 4, FP32)
    ops, routing = torch.ops.opreg, (ids.clamp(0, 3), weights.nan_to_num())
    check = partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))
    check(ops.moe_decode, (x, *routing, gate_up, down, "silu"))
    check(ops.moe_experts, (x.requires_grad_(), *routing, gate_up, down, "silu"))
    check(ops.moe_route, (x, 2, True, BF16))


def test_training_keeps_only_the_first_projection():
    inputs = [t.requires_grad_(t.is_floating_point()) for t in layer("cpu", 50, 4, 4, 64, 8, FP32)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        moe_experts(*inputs)
    own = [t for t in kept if t.is_floating_point() and not any(t is each for each in inputs)]
    assert [t.shape for t in own] == [(200, 16)]


@pytest.mark.parametrize(
    "name", ["moe_route", "moe_route_backward", "moe_sort", "moe_decode", "moe_glu_backward"]
)
def test_a_new_number_of_tokens_compiles_nothing(name):
    op = profile_of("nvidia").ops[name]
    cases = [all_workloads()[name].growing(tokens) for tokens in (1, 7, 1500, 70_001)]
    plans = [case.plan(op, target_of("nvidia", op), case.arguments("meta")) for case in cases]
    assert len(distinct(plans)) == len(plans[0].launches)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 2500])
@all_on_kernels
def test_real_sizes_never_wait_for_the_card(card, tokens):
    inputs = layer(card.device, tokens, 4, 32, 1024, 384, BF16)
    expected = with_gradients(by_hand, *in_fp64(inputs))
    with_gradients(moe_experts, *inputs), moe_experts(*inputs)
    torch.full((2**26,), NAN, device=card.device)  # for the allocator to hand out again
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [*with_gradients(moe_experts, *inputs), moe_experts(*inputs)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(found, [*expected, expected[0]], BF16)


@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[None], r"x must have shape \[tokens, hidden\]"),
        (1, lambda ids: ids.tolist(), "topk_ids must be a tensor, not list"),
        (1, lambda ids: ids.float(), "topk_ids must be torch.int32 or torch.int64"),
        (2, lambda weights: weights[:, :1], r"topk_weights must have shape \[\d+, 2\]"),
        (3, lambda gate_up: gate_up[:, 1:], r"gate_up must have shape \[4, 16, 8\], not \[4, 15"),
        (4, lambda down: down.half(), "down must be torch.float32, not torch.float16"),
        (5, lambda _: "relu", "activation must be one of 'silu', 'gelu', 'gelu_tanh', not 'relu'"),
    ],
)
def test_bad_arguments_of_the_experts(one_rig, tokens, position, change, message):
    args = [*layer(one_rig.device, tokens, 2, 4, 8, 8, FP32), "silu"]
    args[position] = change(args[position])
    with one_rig.use(include=["moe_decode"]), pytest.raises((TypeError, ValueError), match=message):
        moe_experts(*args[:5], activation=args[5])


@pytest.mark.only("moe_route")
def test_bad_arguments_of_the_router(one_rig):
    logits = one_rig.random(3, 4)
    with one_rig.use():
        with pytest.raises(ValueError, match="top_k must be from 1 to the 4 experts, not 5"):
            moe_route(logits, 5)
        with pytest.raises(TypeError, match="top_k must be an int, not float"):
            moe_route(logits, 2.0)
        with pytest.raises(TypeError, match="logits must be a floating-point tensor"):
            moe_route(logits.long(), 2)
        with pytest.raises(TypeError, match="dtype must be a floating-point dtype"):
            moe_route(logits, 2, dtype=torch.int32)
