import pytest
import torch
import torch.distributed as dist
from dense import LOCAL_OPS, Layer, assert_equal, check_layer, on_kernels
from ranks import on_ranks, place, run
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opreg.distributed import ExpertParallel, moe_combine

EXAMPLE = {
    "x": ([[1, 2], [3, 4]], [[5, 6], [7, 8]]),
    "ids": ([[0, 2], [3, 2]], [[2, 1], [0, 3]]),
    "scales": ([[0.5, 0.5], [0.75, 0.25]], [[0.25, 0.75], [0.5, 0.25]]),
    "recv_counts": ([3], [5]),
    "tokens_per_expert": ([2, 1], [3, 2]),
    "assist_info": (
        [[0, 0, 0], [1, 1, 0], [1, 0, 1]],
        [[0, 0, 1], [0, 1, 1], [1, 0, 0], [0, 1, 0], [1, 1, 1]],
    ),
    "expand_x": ([[1, 2], [7, 8], [10, 12]], [[3, 6], [9, 12], [15, 18], [12, 16], [28, 32]]),
    "out": ([[2, 4], [11.25, 15]], [[11.25, 13.5], [10.5, 12]]),
    "dx": ([[2, 2], [3.75, 3.75]], [[2.25, 2.25], [1.5, 1.5]]),
    "dw": ([[3, 9], [28, 21]], [[33, 22], [15, 60]]),
}


@on_ranks(2)
def test_the_worked_example():
    rank, _ = place()
    mine = {name: values[rank] for name, values in EXAMPLE.items()}
    live = mine["recv_counts"][0]
    for max_tokens in (None, 2):
        ep = ExpertParallel(4, max_tokens=max_tokens)
        x = torch.tensor(mine["x"], dtype=torch.bfloat16, requires_grad=True)
        scales = torch.tensor(mine["scales"], requires_grad=True)
        rows, handle = ep.dispatch(x, torch.tensor(mine["ids"]))
        assert len(rows) == (8 if max_tokens else live)
        assert handle.send_splits == ([4, 4] if max_tokens else [[1, 3], [2, 2]][rank])
        factors = (torch.arange(2) + 2 * rank + 1).repeat_interleave(handle.tokens_per_expert)
        y = torch.cat((rows[:live] * factors[:, None], rows[live:]))
        out = ep.combine(y, handle, scales)
        out.sum().backward()
        assert_equal(handle.recv_counts, mine["recv_counts"])
        assert_equal(handle.tokens_per_expert, mine["tokens_per_expert"])
        assert_equal(handle.assist_info[:live], mine["assist_info"])
        assert_equal(y[:live], mine["expand_x"])
        assert_equal(out, mine["out"])
        assert_equal(x.grad, mine["dx"])
        assert_equal(scales.grad, mine["dw"])

    expand_x = torch.full((8, 2), torch.nan, dtype=torch.bfloat16)
    assist_info = torch.full((8, 3), 2**31 - 1, dtype=torch.int32)
    expand_x[:live] = torch.tensor(mine["expand_x"])
    assist_info[:live] = torch.tensor(mine["assist_info"])
    contract = expand_x, assist_info, torch.tensor([live], dtype=torch.int32), scales.detach()
    for group in (None, dist.group.WORLD, dist.group.WORLD.group_name):
        assert_equal(moe_combine(*contract, group), mine["out"])


@on_ranks(0, 1, 2, 3, 4)
def test_random_layers_equal_a_dense_reference():
    for seed in range(12):
        check_layer(seed, static=False)
        check_layer(seed, static=True)


@pytest.mark.parametrize(("ranks", "backend"), [(0, "cambricon"), (2, "portable"), (2, "ascend")])
def test_layers_on_simulated_kernels(ranks, backend):
    run(ranks, simulate, backend)


def simulate(backend):
    _, ranks = place()
    with on_kernels(LOCAL_OPS if ranks > 1 else LOCAL_OPS - {"take_rows"}, backend=backend):
        for static in (False, True) if backend == "portable" else (False,):
            check_layer(1, static, experts=4, top_k=2, hidden=16, tokens=[4, 3][:ranks])


@on_ranks(3)
def test_the_one_sided_transport():
    """Each layer leaves rows in the window, and the later ones make it grow."""
    sizes = {"experts": 6, "top_k": 2, "hidden": 8}
    for seed, tokens in ((0, [2, 0, 1]), (3, [1, 2, 2]), (6, [3, 5, 0])):
        check_layer(seed, static=False, transport="one_sided", tokens=tokens, **sizes)
    check_layer(1, static=True, transport="one_sided", tokens=[2, 3, 0], **sizes)


@on_ranks(4)
def test_subgroups_work_side_by_side():
    rank, _ = place()
    groups = [dist.new_group(members) for members in ([1, 3], [0, 2], [1, 2, 3], [0])]
    for group in (groups[1 - rank % 2], None, groups[2 if rank else 3]):
        check_layer(rank % 2 if group in groups[:2] else 5, static=False, group=group)
    with pytest.raises(ValueError, match="not a member of the group"):
        ExpertParallel(2, groups[rank % 2])
    if rank % 2:
        with pytest.raises(ValueError, match=r"rank 1 \(global rank 3\): num_experts must be posi"):
            ExpertParallel(0 if rank == 3 else 2, groups[0])


@on_ranks(4, 8)
def test_moe_combine_at_its_reference_size():
    """Each row is one of a few random ones, so that no rank has to make the rows of all."""
    (rank, ranks), hidden, top_k, experts = place(), 5120, 8, 160
    for tokens in (8, 256):
        torch.manual_seed(tokens)
        ids = torch.rand(ranks, tokens, experts).topk(top_k).indices
        palette, picks = torch.randn(61, hidden).bfloat16(), torch.randint(61, ids.shape)
        scales = torch.rand(ids.shape)[rank]
        triples = (ids // (experts // ranks) == rank).nonzero()
        triples = triples[torch.randperm(live := len(triples))]
        capacity = min(top_k * tokens * ranks, tokens * experts)
        expand_x = torch.empty(capacity, hidden, dtype=torch.bfloat16)
        expand_x[:live], expand_x[live : live + 64] = palette[picks[triples.unbind(1)]], torch.nan
        assist_info = torch.zeros(capacity, 3, dtype=torch.int32)
        assist_info[:live] = triples
        out = moe_combine(expand_x, assist_info, torch.tensor([live], dtype=torch.int32), scales)
        mixture = torch.zeros(tokens, 61).scatter_add_(1, picks[rank], scales)
        assert out.dtype == torch.bfloat16
        assert_close(out.float(), mixture @ palette.float(), rtol=2**-8, atol=1e-5)


@on_ranks(0, 2)
def test_what_may_be_passed():
    _, ranks = place()
    layer = Layer(0, experts=4, top_k=3, hidden=6, tokens=[5, 2][:ranks])
    ep, (out, dx, dw) = ExpertParallel(4), layer.expected()

    def forward(x, ids, weights):
        rows, handle = ep.dispatch(x, ids)
        return ep.combine(layer.run_experts(rows, handle).T.contiguous().T, handle, weights)

    x, ids, weights = layer.inputs()
    layer.verify(forward(*(t.T.contiguous().T for t in (x, ids, weights))), x, weights)
    x, ids, weights = layer.inputs()
    layer.verify(checkpoint(forward, x, ids, weights, use_reentrant=False), x, weights)
    with torch.inference_mode():
        assert_equal(forward(layer.x, ids, layer.weights), out)
    assert_equal(torch.autograd.grad(forward(x, ids, layer.weights), x, layer.grad)[0], dx)
    assert_equal(torch.autograd.grad(forward(layer.x, ids, weights), weights, layer.grad)[0], dw)
    assert_equal(forward(layer.x.double(), ids, layer.weights), out)

    # fp8 out, and bf16 of another width back. One handle serves twice, and after a later dispatch.
    rows, handle = ep.dispatch(layer.x.to(torch.float8_e4m3fn), ids)
    ep.dispatch(layer.x[:1], ids[:1])
    y = layer.run_experts(rows.bfloat16(), handle)
    for width in (2, 6):
        assert_equal(ep.combine(y[:, :width], handle, layer.weights), out[:, :width])
    with pytest.raises(AttributeError):
        handle.tokens_per_expert = None

    def tangent():
        return torch.func.jvp(lambda x: forward(x, ids, layer.weights), (layer.x,), (layer.grad,))[
            1
        ]

    if ranks == 1:
        assert_equal(tangent(), dx)
        exact = layer.x.double().requires_grad_()
        assert torch.autograd.gradgradcheck(lambda x: forward(x, ids, layer.weights) ** 2, exact)
    else:
        with pytest.raises(RuntimeError, match="do not cross ranks"):
            tangent()

    # Experts may work in place.
    x, ids, weights = layer.inputs()
    for routing in (ids, torch.arange(3).expand_as(ids)):
        rows, handle = ep.dispatch(x, routing)
        (grad,) = torch.autograd.grad(ep.combine(rows.mul_(2), handle, weights).sum(), x)
        assert_equal(grad[:, 0], 2 * (weights * (routing >= 0)).sum(1))

    # The weight of an unused slot is never read.
    assert (ids < 0).any()
    assert_equal(forward(layer.x, ids, layer.weights.masked_fill(ids < 0, torch.nan)), out)
