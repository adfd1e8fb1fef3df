"""One GPU: alone, in an NCCL group of one, and shared by two ranks that talk through gloo."""

import os

import pytest
import torch
import torch.distributed as dist
from compiled_ranks import check_compiled_layer, check_compiled_table
from dense import (
    LOCAL_OPS,
    MAX_TOKENS,
    Layer,
    Lookup,
    assert_equal,
    check_embedding,
    check_layer,
    check_table,
    on_kernels,
    scale_by_expert,
)
from ranks import all_raise, on_ranks, place, run

from opreg.distributed import EngramBuffer, ExpertParallel

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs CUDA graphs and NCCL"),
]


def through_nccl():
    """A group of one that is given by name still sends, to itself."""
    return dist.group.WORLD.group_name if dist.is_initialized() else None


def in_one_rank(body, nccl, *args):
    run(1 if nccl else 0, body, *args, backend="nccl")


def random_cases(group):
    for seed in range(4):
        for static in (False, True):
            check_layer(seed, static, group, "cuda")
            for storage in ("device", "host"):
                check_table(seed, static, group, "cuda", storage)
                weight = check_embedding(seed, static, group, "cuda", storage).weight
                assert (
                    weight.is_cuda if storage == "device" else weight.is_pinned() or not len(weight)
                )


def eager():
    for group in {None, through_nccl()}:
        random_cases(group)
    ep, x = ExpertParallel(5), torch.ones(1, 4, device="cuda")
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        ids = torch.tensor([[4, -1]], device="cuda")
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)  # the counts come late, and on this stream
        assert len(ep.dispatch(x, ids)[0]) == 1
    with pytest.raises(ValueError, match="token 0 names expert 5"):
        ep.dispatch(x, ids + 1)

    buffer = EngramBuffer(through_nccl(), storage="host")
    buffer.write(shard := torch.ones(2, 3).pin_memory())
    assert buffer.shard.data_ptr() == shard.data_ptr()
    buffer.write(shard.cuda())
    assert buffer.shard.is_pinned()
    if dist.is_initialized():
        with pytest.raises(ValueError, match="x is on device cpu, but the group serves cuda"):
            ExpertParallel(2, through_nccl()).dispatch(shard, torch.zeros(2, 1, dtype=torch.int32))


@pytest.mark.parametrize("nccl", [False, True])
def test_one_rank(nccl):
    in_one_rank(eager, nccl)


@on_ranks(2)
def test_two_ranks_on_one_gpu():
    random_cases(None)
    with on_kernels(LOCAL_OPS | {"merge_rows"}, "cuda"):
        for static in (False, True):
            check_layer(1, static, None, "cuda", experts=4, top_k=2, hidden=16, tokens=[4, 3])
            check_table(1, static, None, "cuda", total=6, tokens=[7, 5])
    x, ids = torch.ones(1, 4, device="cuda"), torch.tensor([[0]], device="cuda")
    with all_raise(ValueError, "rank 1: topk_ids must be on device cuda:0, not cpu"):
        ExpertParallel(2).dispatch(x, ids.cpu() if place()[0] else ids)


@on_ranks(2)
def test_the_one_sided_transport_between_two_ranks_on_one_gpu():
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    sizes = {"experts": 6, "top_k": 2, "hidden": 16}
    for seed, tokens in ((0, [2, 0]), (3, [1, 2]), (1, [7, 5]), (6, [3, 7])):
        for static in (False, True):
            check_layer(seed, static, None, "cuda", "one_sided", tokens=tokens, **sizes)


def captured(step):
    """A graph of `step`, and its results."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


def replay_layers():
    sizes = {"experts": 4, "top_k": 3, "hidden": 16, "tokens": [5]}
    ep, first = ExpertParallel(4, through_nccl(), MAX_TOKENS), Layer(0, **sizes)
    (x, ids, weights), grad, factors = first.inputs("cuda"), first.grad.cuda(), first.factors.cuda()

    def step():
        rows, handle = ep.dispatch(x, ids)
        out = ep.combine(scale_by_expert(rows, handle.tokens_per_expert, factors), handle, weights)
        return out.detach(), *torch.autograd.grad(out, (x, weights), grad)

    graph, results = captured(step)
    for layer in (Layer(3, **sizes), Layer(6, **sizes)):
        for into, new in ((x, layer.x), (ids, layer.ids), (weights, layer.weights)):
            into.detach().copy_(new)
        grad.copy_(layer.grad)
        graph.replay()
        for found, expected in zip(results, layer.expected()):
            assert_equal(found, expected)
    ep.check()
    for expert in (4, -1):
        ids[0, 0] = expert
        graph.replay()
    with pytest.raises(ValueError, match="rank 0: topk_ids has an id that is out of range"):
        ep.check()

    exact = ExpertParallel(4, through_nccl())
    with pytest.raises(RuntimeError, match="only static mode"):
        captured(lambda: exact.dispatch(x.detach() + 1, ids))


def replay_tables():
    first = Lookup(0, total=6, tokens=[7])
    buffer = EngramBuffer(through_nccl(), MAX_TOKENS, strict=True, static=True)
    buffer.write(first.table.cuda())
    module = first.embedding(through_nccl(), device="cuda")
    indices, grad = first.indices.cuda(), first.grad.cuda()

    def step():
        rows, ctx = buffer.fetch_train(indices)
        sparse = torch.autograd.grad(module(indices), module.weight, grad)[0]
        return rows, buffer.fetch_async(indices).wait(), buffer.fetch_grad(grad, ctx), sparse

    graph, (rows, awaited, merged, sparse) = captured(step)
    for new in ([5, 5, 0, -1, 2, 5, 0], [-1, 9, 3, 3, 3, 3, 3]):
        first.indices.copy_(torch.tensor(new))
        indices.copy_(first.indices)
        graph.replay()
        assert_equal(rows, first.expected_rows())
        assert_equal(awaited, first.expected_rows())
        first.verify_grad(*merged)
        assert_equal(sparse.to_dense(), first.expected_grad())
    with pytest.raises(ValueError, match="rank 0: an index is out of range"):
        buffer.check()


def replay():
    replay_tables()
    replay_layers()


@pytest.mark.parametrize("nccl", [False, True])
def test_graph_capture(nccl):
    in_one_rank(replay, nccl)


def compiled(static):
    check_compiled_layer("inductor", static, "cuda", through_nccl())
    check_compiled_table("inductor", static, "cuda", through_nccl())


@pytest.mark.parametrize(("nccl", "static"), [(False, False), (False, True), (True, False)])
def test_inductor(nccl, static):
    in_one_rank(compiled, nccl, static)


def reduce_overhead():
    layer = Layer(0, experts=4, top_k=3, hidden=16, tokens=[5])
    ep, factors = ExpertParallel(4, max_tokens=MAX_TOKENS), layer.factors.cuda()

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def forward(x, ids, weights):
        rows, handle = ep.dispatch(x, ids)
        return ep.combine(scale_by_expert(rows, handle.tokens_per_expert, factors), handle, weights)

    for _ in range(4):
        x, ids, weights = layer.inputs("cuda")
        layer.verify(forward(x, ids, weights), x, weights)
    ep.check()
    forward(x, ids + 9, weights)
    with pytest.raises(ValueError, match="out of range"):
        ep.check()

    case = Lookup(0, total=6, tokens=[7])
    module = case.embedding(static=True, device="cuda")
    lookup = torch.compile(lambda indices: module(indices) * 2, mode="reduce-overhead")
    for _ in range(4):
        module.zero_grad()
        lookup(case.indices.cuda()).backward(case.grad.cuda())
        assert_equal(module.weight.grad.to_dense(), 2 * case.expected_grad())


def test_inductors_own_graphs():
    run(0, reduce_overhead)
