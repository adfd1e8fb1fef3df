"""A table under PyTorch's ways of differentiating, and with indices that it lacks."""

import copy

import pytest
import torch
from ranks import all_raise, on_ranks, place
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.testing import assert_close

from opreg.distributed import EngramBuffer, EngramEmbedding, ExpertParallel

IDS, TABLE = torch.tensor([3, 0, 3]), torch.arange(8.0).view(4, 2)
COUNTS = torch.tensor([1.0, 0, 0, 2])[:, None].expand(4, 2)


def table(**options):
    module = EngramEmbedding(4, 2, max_tokens=4, **options)
    module.load_state_dict({"weight": TABLE})
    return module


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@on_ranks(0, 2)
def test_a_table():
    an_index_past_the_end_is_an_error()
    a_compiled_gradient_goes_through_autograd()
    padding_moves_no_row()
    tangents_are_right_or_refused()
    the_ops_refuse_tangents()


def an_index_past_the_end_is_an_error():
    rank, ranks = place()
    bad = torch.tensor([4 if rank == ranks - 1 else 0])
    for module in (table(), table(static=True), compiled(table())):
        with all_raise(ValueError, "out of range: 4, in a table of 4 rows"):
            module(bad)
        assert module(torch.tensor([-1, 1])).tolist() == [[0, 0], [2, 3]]
    module = table(static=True)
    module(bad, check=False)
    with all_raise(ValueError, "an index is out of range"):
        module.check()
    assert not table(strict=False)(torch.tensor([4])).any()


def a_compiled_gradient_goes_through_autograd():
    rank, ranks = place()
    module, scale = table(), torch.ones((), requires_grad=True)
    expected = (2 * ranks * COUNTS).chunk(ranks)[rank]
    loss = compiled(lambda module: (module(IDS) * scale + module(IDS)).sum())

    assert torch.autograd.grad(loss(module), scale)[0] == TABLE[IDS].sum()
    loss(module).backward(inputs=[scale])
    (found,) = torch.autograd.grad(loss(module), module.weight)
    assert module.weight.grad is None
    assert found.is_sparse
    assert_close(found.to_dense(), expected)

    exported = torch.export.export(other := table(), (IDS,)).module()
    for run in (exported, compiled(other)):
        (found,) = torch.autograd.grad(2 * run(IDS).sum(), next(run.parameters()))
        assert_close(found.to_dense(), expected)

    module.weight.register_hook(lambda grad: grad * 3)
    (loss(module) + loss(module)).backward()
    assert_close(module.weight.grad.to_dense(), 6 * expected)

    # The gradient goes to whichever weight a table has by now.
    twin = copy.deepcopy(module)
    module.load_state_dict({"weight": TABLE}, assign=True)
    for each, dtype in ((twin, torch.float32), (module, torch.float32), (module, torch.bfloat16)):
        each.to(dtype).zero_grad()
        loss(each).backward()
        assert_close(each.weight.grad.to_dense(), expected.to(dtype))


def padding_moves_no_row():
    module = table(static=True)
    optimizer = torch.optim.SparseAdam(module.parameters())
    module(torch.arange(4), check=False).sum().backward()
    optimizer.step()
    for asked in (1, 2, -1):
        optimizer.zero_grad()
        before = module(torch.arange(4)).detach()
        module(torch.tensor([asked]), check=False).sum().backward()
        optimizer.step()
        moved = (module(torch.arange(4)) != before).any(1)
        assert moved.tolist() == [row == asked for row in range(4)]


def tangents_are_right_or_refused():
    module = table()
    weight = module.weight.detach()

    def lookup(weight, indices=IDS):
        return functional_call(module, {"weight": weight}, indices)

    def dual(primal):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(lookup(forward_ad.make_dual(primal, -weight))).tangent

    ways = [
        lambda: jvp(lookup, (weight,), (-weight,))[1],
        lambda: dual(weight),
        lambda: dual(module.weight),
    ]
    if place()[1] > 1:
        for way in ways:
            with all_raise(RuntimeError, "do not cross ranks"):
                way()
        return
    for way in ways:
        assert_close(way(), -TABLE[IDS])
    each = vmap(grad(lambda *both: lookup(*both).sum()), (None, 0))
    assert_close(each(weight, IDS[:, None]).sum(0), COUNTS)
    with pytest.raises(IndexError, match="out of range"):
        each(weight, IDS[:, None] + 1)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        compiled(ways[0])()


def the_ops_refuse_tangents():
    module, ops = table(), torch.ops.opreg
    x, ids = torch.ones(2, 2), torch.tensor([[0], [1]])
    _, handle = ExpertParallel(2).dispatch(x, ids)
    route = handle.slots, handle.sources, None, None, None
    request = module._table.request(False, True)
    triples = handle.assist_info, handle.recv_counts, torch.ones(2, 1)
    buffer = EngramBuffer(max_tokens=2)
    with pytest.raises(RuntimeError, match=r"keeps no tangent"):
        jvp(buffer.write, (x,), (x,))
    buffer.write(x)
    _, ctx = buffer.fetch_train(ids[:, 0])
    with pytest.raises(RuntimeError, match="no derivative with respect to grad"):
        grad(lambda x: buffer.fetch_grad(x, ctx)[0].sum())(x)
    for call in (
        lambda x: ops.ep_dispatch(x, ids, "", 1, 2, 0, 0, True, False),
        lambda x: ops.ep_combine(x, triples[2], "", 0, 0, "collective", *[False] * 3, *route, None),
        lambda x: ops.moe_combine(x, *triples, "", "collective", "", False, False),
        lambda x: ops.ep_dispatch_backward(x, [2, 2], "", True, *route),
        lambda x: ops.engram_fetch(x, IDS, *request),
        lambda x: ops.engram_embed(x, IDS, *request, "", None),
    ):
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            jvp(call, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
            call(forward_ad.make_dual(x, x))
