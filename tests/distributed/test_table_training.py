"""What training loops do around these layers: hooks, DDP, optimizers, penalties and retries."""

from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, place
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from opreg.distributed import EngramBuffer, EngramEmbedding, ExpertParallel, fetch

IDS, TABLE = torch.tensor([[0, 3], [2, 1]]), torch.arange(8.0).view(4, 2)


def table(**options):
    module = EngramEmbedding(4, 2, max_tokens=4, **options)
    module.load_state_dict({"weight": TABLE})
    return module


@on_ranks(2)
def test_a_rank_that_fails_after_the_header_sends_nothing_more():
    rank, _ = place()
    buffer = EngramBuffer(dist.new_group(timeout=timedelta(seconds=2)))
    buffer.write(TABLE)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            buffer.fetch(IDS[0] + 4)
    else:
        no_memory = patch.object(fetch, "_gather", side_effect=torch.OutOfMemoryError("full"))
        with no_memory, pytest.raises(torch.OutOfMemoryError):
            buffer.fetch(IDS[0])
        with pytest.raises(RuntimeError, match=r"out of step.*OutOfMemoryError: full"):
            buffer.fetch(IDS[0])
    dist.barrier()


@on_ranks(2)
def test_around_the_layers():
    a_second_derivative_is_refused()
    fp8_with_a_gradient_is_refused()
    ddp_leaves_an_ignored_table_alone()
    only_fetched_rows_have_a_gradient()
    another_ranks_shard_does_not_load()
    a_block_of_one_row_is_dense()
    a_compiled_table_keeps_its_gradient_under_checkpointing()


def a_second_derivative_is_refused():
    ep, x = ExpertParallel(4), torch.ones(2, 3, requires_grad=True)
    out = ep.combine(*ep.dispatch(x, IDS), torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def fp8_with_a_gradient_is_refused():
    x = torch.ones(2, 4, requires_grad=True).to(torch.float8_e4m3fn)
    with pytest.raises(TypeError, match="can have no gradient"):
        ExpertParallel(4).dispatch(x, IDS)


def ddp_leaves_an_ignored_table_alone():
    model = torch.nn.Sequential(table(), torch.nn.Linear(2, 1))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.weight"])
    wrapped = DistributedDataParallel(model)
    wrapped(IDS).sum().backward()
    assert torch.equal(model[0](torch.arange(4)), TABLE)
    assert torch.equal(model[0].weight.grad.to_dense(), model[1].weight.expand(2, 2))


def only_fetched_rows_have_a_gradient():
    module = table(static=True)
    module(torch.tensor([3])).sum().backward()
    assert module.weight.grad.coalesce().indices().tolist() == [[[], [1]][place()[0]]]


def another_ranks_shard_does_not_load():
    with pytest.raises(RuntimeError, match="the whole table's 4 rows"):
        table().load_state_dict({"weight": TABLE[:2]})


def a_block_of_one_row_is_dense():
    """As its fake kernel says, which Inductor checks."""
    _, handle = ExpertParallel(2, max_tokens=1).dispatch(torch.ones(1, 4), torch.tensor([[0, 1]]))
    assert handle.labels.is_contiguous()


def a_compiled_table_keeps_its_gradient_under_checkpointing():
    module = table()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    checkpoint(compiled, IDS, use_reentrant=False).sum().backward()
    assert torch.equal(module.weight.grad.to_dense(), torch.full((2, 2), 2.0))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        out = compiled(IDS)
    out.sum().backward()
    assert torch.equal(module.weight.grad.to_dense(), torch.full((2, 2), 4.0))
