"""Compile a layer of experts or a table as one graph, and check it on every rank."""

import torch
from dense import MAX_TOKENS, Layer, Lookup, assert_equal, scale_by_expert
from ranks import all_raise, place
from torch._dynamo.testing import CompileCounterWithBackend

from opreg.distributed import EngramBuffer, ExpertParallel, moe_combine


def check_compiled_layer(backend, static, device="cpu", group=None):
    torch.compiler.reset()
    rank, ranks = place()
    ep = ExpertParallel(4, group, MAX_TOKENS if static else None)
    counter = CompileCounterWithBackend(backend)

    @torch.compile(fullgraph=True, backend=counter)
    def forward(x, ids, weights, factors):
        rows, handle = ep.dispatch(x, ids)
        y = scale_by_expert(rows, handle.tokens_per_expert, factors)
        again = moe_combine(y, handle.assist_info, handle.recv_counts, weights, group)
        return (ep.combine(y, handle, weights) + again) / 2

    # The last routing has no rows. The GPU code of torch 2.11 divides by zero in such experts.
    for seed in (0, 6, 12) if static or device == "cpu" or torch.__version__ >= "2.13" else (0, 6):
        layer = Layer(seed, experts=4, top_k=3, hidden=8, tokens=[5, 3][:ranks])
        layer.ids = layer.ids.long() if seed < 12 else torch.full(layer.ids.shape, -1)
        x, ids, weights = layer.inputs(device)
        factors = layer.factors.view(ranks, -1)[rank].to(device)
        layer.verify(forward(x, ids, weights, factors), x, weights)
    assert counter.frame_count == 1
    ids[0, 0] = 4 if rank == ranks - 1 else 0
    with all_raise(ValueError, f"rank {ranks - 1}: .*out of range"):
        forward(x, ids, weights, factors)
        ep.check()


def check_compiled_table(backend, static, device="cpu", group=None):
    torch.compiler.reset()
    case = Lookup(0, total=6, tokens=[5, 3][: place()[1]])
    buffer = EngramBuffer(group, MAX_TOKENS, static=static)
    buffer.write(case.table[case.mine].to(device))
    module = case.embedding(group, static=static, device=device)

    @torch.compile(fullgraph=True, backend=backend)
    def step(indices, grad):
        rows, ctx = buffer.fetch_train(indices)
        fetched = rows, buffer.fetch(indices), buffer.fetch_async(indices).wait(), module(indices)
        return fetched, buffer.fetch_grad(grad, ctx), buffer.fetch_grad(grad, ctx, narrow=True)

    for passes in (1, 2):
        fetched, padded, narrow = step(case.indices.to(device), case.grad.to(device))
        for rows in fetched:
            assert_equal(rows, case.expected_rows())
        case.verify_grad(*padded)
        case.verify_grad(*narrow)
        fetched[-1].backward(case.grad.to(device))
        assert module.weight.grad.is_sparse
        assert_equal(module.weight.grad.to_dense(), passes * case.expected_grad())
