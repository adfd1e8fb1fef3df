"""Whole graphs. Every rank compiles for itself, so these tests use few ranks and small graphs."""

import torch
import torch.distributed as dist
from compiled_ranks import check_compiled_layer, check_compiled_table
from dense import Layer, Lookup, assert_equal
from ranks import all_raise, on_ranks, place

from opreg.distributed import ExpertParallel


@on_ranks(0, 2)
def test_exact_and_static_graphs():
    for static in (False, True):
        group = dist.group.WORLD if static and dist.is_initialized() else None
        check_compiled_layer("aot_eager", static, group=group)
        check_compiled_table("aot_eager", static, group=group)


@on_ranks(2)
def test_inductor_keeps_every_exchange_in_its_place():
    """The graph is of ops and matrix products, for which Inductor has no C++ to build."""
    rank, _ = place()
    layer, case = Layer(0, experts=2, top_k=2, hidden=4, tokens=[5, 3]), Lookup(0, tokens=[4, 2])
    ep, module = ExpertParallel(2), case.embedding()

    def forward(x, ids, weights, matrix, indices):
        ep.dispatch(x.detach(), ids)  # unused here, but not by the other rank
        rows, handle = ep.dispatch(x, ids)
        return module(indices), ep.combine(rows @ matrix, handle, weights)

    x, ids, weights = layer.inputs()
    matrix = torch.eye(4) * layer.factors[rank]
    forward = forward if rank else torch.compile(forward, fullgraph=True)
    rows, out = forward(x, ids, weights, matrix, case.indices)
    torch.autograd.backward((rows, out), (case.grad, layer.grad))
    for found, expected in zip((out, x.grad, weights.grad), layer.expected()):
        assert_equal(found, expected)
    assert_equal(module.weight.grad.to_dense(), case.expected_grad())


@on_ranks(2)
def test_bad_arguments_are_refused_when_the_graph_runs():
    """An error in tracing would leave the other rank waiting."""
    ep = ExpertParallel(2)

    def forward(x, ids, weights):
        return ep.combine(*ep.dispatch(x, ids), weights)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager", dynamic=False)
    good = [torch.ones(2, 4, requires_grad=True), torch.tensor([[0], [1]]), torch.ones(2, 1)]
    for position, bad, kind, cause in (
        (0, torch.ones(2, 4, 1, requires_grad=True), ValueError, "x must have shape"),
        (1, [0, 1], TypeError, "topk_ids must be a dense tensor"),
        (2, None, TypeError, "topk_weights must be a dense tensor"),
    ):
        with all_raise(kind, f"rank 1: {cause}"):
            compiled(*good[:position], bad, *good[position + 1 :]) if ep.rank else forward(*good)
    assert_equal((compiled if ep.rank else forward)(*good), good[0])
