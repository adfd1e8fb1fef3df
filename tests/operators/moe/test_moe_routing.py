"""Sort, permute and unpermute, against loops and dense formulas that share no code with them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import far_apart
from rig import CARD, assert_identical

import opreg
from opreg.blocks import counting, sorting
from opreg.distributed.steps import Routing, moe_permute, moe_sort, moe_unpermute
from opreg.operators.moe.permute import permute_rows
from opreg.operators.moe.sort import sort_slots
from opreg.operators.moe.unpermute import unpermute_rows

NAN = float("nan")
STEPS = ("moe_sort", "moe_permute", "moe_unpermute", "moe_unpermute_backward")


def some_ids(rig, tokens, topk, experts, dtype=torch.int64):
    """With unrouted slots on both sides of the experts, and repeats."""
    return rig.indices(experts + 3, tokens, topk, dtype=dtype) - 2


def by_hand(ids, buckets, width, checked):
    keys = []
    for token in ids.tolist():
        for k, id in enumerate(token):
            if not 0 <= id < buckets * width:
                keys.append(buckets + (checked and id != -1))
            else:
                keys.append(buckets + 2 if checked and id in token[:k] else id // width)
    order = sorted(range(len(keys)), key=keys.__getitem__)
    slots, tally = [-1] * len(keys), [0] * (buckets + (3 if checked else 1))
    for row, slot in enumerate(order):
        slots[slot] = row if keys[slot] < buckets else -1
        tally[keys[slot]] += 1
    return [order, slots, tally]


@pytest.mark.parametrize(
    ("tokens", "topk", "buckets", "width", "checked"),
    [
        (0, 2, 4, 1, True),
        (1, 1, 1, 1, False),
        (75, 8, 2500, 1, True),  # too many buckets for one launch
        (37, 6, 160, 1, True),
        (301, 1, 3, 2**29 + 5, False),
        (75, 8, 5, 7, True),
    ],
)
def test_sort(rig, tokens, topk, buckets, width, checked, monkeypatch):
    monkeypatch.setattr(sorting, "_schedule", lambda _: (8, [4]))  # so that few keys are merged
    ids = some_ids(rig, tokens, topk, buckets * width)
    ids[:1, :1] = 2**32  # which 32 bits would take for 0
    expected = by_hand(ids, buckets, width, checked)
    for results in (
        rig.run(lambda: sort_slots(ids, buckets, width, checked)),
        sort_slots(ids.cpu(), buckets, width, checked),
    ):
        assert [each.flatten().tolist() for each in results] == expected


@pytest.mark.parametrize(
    "count", [2048, 16_384, 16_385, 40_000, 65_537, 2**22 + 3] if CARD else [3333]
)
def test_sort_through_several_merges(one_rig, count, monkeypatch):
    if not CARD:  # the interpreter would take a minute over enough keys for the real schedule
        monkeypatch.setattr(sorting, "_schedule", lambda _: (8, [2, 4, 2]))
    ids = some_ids(one_rig, count, 1, 600, torch.int32)
    routing = one_rig.run(lambda: moe_sort(ids, 600), "any")
    for ours, expected in zip(routing, moe_sort(ids.cpu(), 600)):
        assert_identical(ours.cpu(), expected)


@pytest.mark.parametrize(
    ("count", "experts"), [(0, 4), (333, 64), (70, 512), *[(2**20 + 5, 160)] * bool(CARD)]
)
def test_sort_by_counting(one_rig, count, experts, planners):
    if not CARD:
        planners.set(counting, MAX_CHUNKS=3)  # so that a chunk has several blocks
    ids = some_ids(one_rig, count, 1, experts)
    routing = one_rig.run(lambda: moe_sort(ids, experts), "few_experts")
    for ours, expected in zip(routing, moe_sort(ids.cpu(), experts)):
        assert_identical(ours.cpu(), expected)


def layer(x, ids, weights, experts):
    routing = moe_sort(ids, experts)
    rows = moe_permute(x, routing)
    expert_of_row = ids.flatten()[routing.order].unsqueeze(1)
    return moe_unpermute(rows * (expert_of_row % 4 + 1).to(x.dtype), routing, weights)


def dense_layer(x, ids, weights, experts):
    scales = torch.where((ids >= 0) & (ids < experts), weights, 0) * (ids % 4 + 1)
    return scales.sum(1, keepdim=True) * x


def with_gradients(function, x, ids, weights, grad):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = function(x, ids, weights, 7)
    return out, *torch.autograd.grad(out, (x, weights), grad)


@settings(max_examples=40 if CARD else 4)
@given(
    tokens=st.integers(0, 19),
    topk=st.sampled_from([1, 2, 11]),
    hidden=st.sampled_from([1, 8, 24, 67, 520]),
    step=st.sampled_from([1, 2]),
    offset=st.sampled_from([0, 1]),
)
def test_a_layer_and_its_gradients(rig, tokens, topk, hidden, step, offset):
    x = rig.random(tokens, 2 * hidden + 8)[:, offset::step][:, :hidden]
    ids, weights = some_ids(rig, topk, tokens, 7).t(), rig.random(topk, tokens).t()
    weights[ids < 0] = NAN
    arguments = (x, ids, weights, rig.random(tokens, 1).expand(tokens, hidden))
    with rig.use(include=[name for name in opreg.ops() if name.startswith("moe_")]):
        ours = rig.run(lambda: with_gradients(layer, *arguments))
    torch.testing.assert_close(ours, with_gradients(dense_layer, *arguments), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("hidden", "dtype", "shape_class"),
    [
        (128, torch.float16, "short_rows"),
        (4104, torch.bfloat16, "long_rows"),
        (1027, torch.bfloat16, "unaligned"),
    ],
)
def test_every_class_skips_unrouted_slots(rig, hidden, shape_class, dtype):
    ids = some_ids(rig, 9, 4, 8)
    routing, routed = moe_sort(ids, 8), ((ids >= 0) & (ids < 8)).unsqueeze(2)
    x, grad = rig.random(2, 9, hidden, dtype=dtype)
    expected = torch.where(routed, x.unsqueeze(1), 0).flatten(0, 1)[routing.order]
    assert_identical(rig.run(lambda: moe_permute(x, routing), shape_class), expected)

    by_slot = torch.where(routed, rig.random(9, 4, hidden, dtype=dtype), NAN)
    rows = by_slot.flatten(0, 1)[routing.order].requires_grad_()
    weights = torch.where(routed[..., 0], rig.random(9, 4), NAN).requires_grad_()
    out = rig.run(lambda: moe_unpermute(rows, routing, weights), shape_class)
    gradients = rig.run(lambda: torch.autograd.grad(out, (rows, weights), grad), shape_class)
    terms, scales = by_slot.double().nan_to_num(), weights.double().nan_to_num().unsqueeze(2)
    upstream = grad.double().unsqueeze(1)
    torch.testing.assert_close(out, (terms * scales).sum(1).to(dtype))
    torch.testing.assert_close(
        gradients[0], (upstream * scales).flatten(0, 1)[routing.order].to(dtype)
    )
    torch.testing.assert_close(
        gradients[1], (upstream * terms).sum(2).float(), atol=1e-4, rtol=1e-5
    )


def test_unpermute_sums_in_fp32_and_rounds_once(rig):
    routing = moe_sort(torch.arange(8, device=rig.device).unsqueeze(0), 8)
    rows = torch.ones(8, 8, dtype=torch.bfloat16, device=rig.device)
    rows[0] = 256
    assert rig.run(lambda: moe_unpermute(rows, routing)).tolist() == [[264] * 8]


def test_rows_that_no_slot_fills_are_zero(rig):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=rig.device)

    x, slots = rig.random(2, 136), ints([[70, -1], [99, 1]])
    sources = ints([2, 3, 7, *[-1] * 67, 0])
    expected = x.new_zeros(71, 136)
    expected[70], expected[1] = x
    assert_identical(rig.run(lambda: permute_rows(x, slots, sources)), expected)
    assert_identical(permute_rows(x.cpu(), slots.cpu(), sources.cpu()), expected.cpu())
    assert_identical(rig.run(lambda: unpermute_rows(expected, slots, sources)), x)


def test_offsets_past_int32_on_a_small_view(rig):
    x, weights = rig.random(3, 8, dtype=torch.bfloat16), rig.random(3, 1).requires_grad_()
    routing, far = moe_sort(torch.tensor([[2], [0], [1]], device=rig.device), 3), far_apart(x, 0)
    assert_identical(rig.run(lambda: moe_permute(far, routing)), x[[1, 2, 0]])
    out = rig.run(lambda: moe_unpermute(far, routing, weights))
    torch.testing.assert_close(out, (x[[2, 0, 1]] * weights).bfloat16())
    (grad,) = rig.run(lambda: torch.autograd.grad(out, weights, far))
    torch.testing.assert_close(grad, (x[[2, 0, 1]].float() * x).sum(1, keepdim=True))


def test_first_and_second_gradients_in_plain_pytorch():
    x, weights = torch.randn(5, 3).double().requires_grad_(), torch.randn(5, 2).double()
    inputs = (x, torch.randint(-1, 5, (5, 2)), weights.requires_grad_(), 4)
    assert torch.autograd.gradcheck(layer, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, inputs)


def test_are_well_formed_custom_ops(one_rig):
    ids, ops = some_ids(one_rig, 3, 2, 4), torch.ops.opreg
    order, slots, _ = moe_sort(ids, 4)
    x, rows, weights = (one_rig.random(*s).requires_grad_() for s in [(3, 8), (6, 8), (3, 2)])
    for op, args in [
        (ops.moe_sort, (ids, 4, 1, True)),
        (ops.moe_permute, (x, slots, order)),
        (ops.moe_unpermute, (rows, slots, order, weights)),
        (ops.moe_unpermute_backward, (x, rows, slots, order, weights)),
    ]:
        torch.library.opcheck(op.default, args)


@pytest.mark.only(*STEPS)
@pytest.mark.usefixtures("on_kernels")
def test_compiles_whole_for_any_number_of_tokens(one_rig):
    backend = "inductor" if CARD else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 9):
        x, grad = one_rig.random(2, tokens, 8)
        arguments = (x, some_ids(one_rig, tokens, 2, 7), one_rig.random(tokens, 2), grad)
        torch.testing.assert_close(
            with_gradients(compiled, *arguments), with_gradients(dense_layer, *arguments)
        )


@pytest.mark.gpu
@pytest.mark.only(*STEPS)
@pytest.mark.usefixtures("on_kernels")
def test_a_graph_replays_other_routings_and_repeats_its_bits(card):
    x, grad = card.random(2, 3000, 512)
    ids, weights = some_ids(card, 3000, 8, 7), card.random(3000, 8)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        with_gradients(layer, x, ids, weights, grad)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = with_gradients(layer, x, ids, weights, grad)
    ids.copy_(some_ids(card, 3000, 8, 7))
    graph.replay()
    for replayed, eager in zip(captured, with_gradients(layer, x, ids, weights, grad)):
        assert_identical(replayed, eager)


def test_errors_name_the_argument(one_rig):
    ids, x = some_ids(one_rig, 3, 2, 4), one_rig.random(3, 8)
    routing, rows = moe_sort(ids, 4), one_rig.random(6, 8)
    swapped = Routing(routing.slots, routing.order, None)
    for call, error, message in [
        (lambda: moe_sort(x, 4), TypeError, "topk_ids must be torch.int32 or torch.int64"),
        (lambda: moe_sort(ids[0], 4), ValueError, r"topk_ids must have shape \[tokens, top_k\]"),
        (lambda: moe_sort(ids, 0), ValueError, "num_experts must be from 1"),
        (lambda: moe_sort(ids, 4.0), TypeError, "num_experts must be an int"),
        (lambda: moe_permute(x, ids), TypeError, "routing must come from moe_sort"),
        (lambda: moe_permute(x, swapped), ValueError, "routing.slots must have shape"),
        (lambda: moe_permute(rows, routing), ValueError, "6 tokens, but the routing is for 3"),
        (lambda: moe_unpermute(x, routing), ValueError, "3 rows, but the routing is for 6"),
        (lambda: moe_unpermute(rows.int(), routing), TypeError, "rows must be torch.float16"),
        (lambda: moe_unpermute(rows, routing, x), ValueError, r"weights must have shape \[3, 2\]"),
        (lambda: moe_permute(x.to("meta"), routing), ValueError, "must be on one device"),
    ]:
        with one_rig.use(), pytest.raises(error, match=message):
            call()
