"""However a model with shards is saved, it comes back whole, or the load is refused."""

import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, place, run
from sharded import Spread, Whole, assert_same, fsdp, loaded, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from opreg.distributed import EngramEmbedding, ExpertParallel

# PyTorch reads no checkpoint of a later PyTorch, and a pickled DTensor of its own version only.
VERSION = "2.13" if torch.__version__ >= "2.13" else "2.11"
RELEASED = Path(__file__).parents[1] / "released" / "engram" / f"torch-{VERSION}"


def adagrad(model):
    return [torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-2, foreach=False)]


def adam(model):
    dense = [*model.experts.parameters(), *model.head.parameters()]
    return [
        torch.optim.SparseAdam(model.deep.parameters(), 0.1, eps=1e-2),
        torch.optim.AdamW(dense, 0.1, eps=1e-2),
    ]


def momentum(model, nesterov=False):
    return [torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=nesterov, foreach=False)]


OPTIMIZERS = [adagrad, adam, momentum, partial(momentum, nesterov=True)]


def trained(make, steps):
    whole = Whole(sparse=True)
    train(whole, make(whole), steps, whole=True)
    return whole


def wrapped_for(model, kind):
    if not dist.is_initialized():
        return model
    return (DDP, fsdp)[kind % 2](model)


def restore(model, optimizers, folder):
    state = dict(zip("mo", get_state_dict(model, optimizers)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizers, model_state_dict=state["m"], optim_state_dict=state["o"])


def save_or_resume(saving, folder, size):
    group = dist.new_subgroups(size)[0] if size else None
    for kind, make in enumerate(OPTIMIZERS):
        model = loaded(group) if saving else Spread(group)
        wrapped = wrapped_for(model, kind + saving)
        optimizers = make(model)
        if saving:
            train(wrapped, optimizers, (0, 1))
            state = dict(zip("mo", get_state_dict(wrapped, optimizers)))
            dcp.save(state, checkpoint_id=folder / str(kind))
        else:
            restore(wrapped, optimizers, folder / str(kind))
            train(wrapped, optimizers, (2, 3))
            assert_same(model, trained(make, range(4)))


def test_training_resumes_on_any_number_of_ranks(tmp_path):
    """Also under the other wrapper, and from or into subgroups."""
    for folder, saved, resumed in [
        (tmp_path / "a", (2, 0), [(2, 0), (3, 0), (0, 0)]),
        (tmp_path / "b", (4, 2), [(4, 0)]),
    ]:
        run(saved[0], save_or_resume, True, folder, saved[1])
        for ranks, size in resumed:
            run(ranks, save_or_resume, False, folder, size)


def through_files(state, folder, writer):
    torch.save(state, folder / f"{place()[0]}.pt")
    dist.barrier()
    state = torch.load(folder / f"{writer}.pt", weights_only=True)
    dist.barrier()
    return state


@on_ranks(2)
def test_files(tmp_path):
    a_ranks_file_loads_on_that_rank_alone(tmp_path)
    a_gathered_state_loads_everywhere(tmp_path)
    a_list_of_experts_comes_back(tmp_path)
    a_tied_table_comes_back(tmp_path)
    what_cannot_be_saved_or_read_is_refused()


def a_ranks_file_loads_on_that_rank_alone(folder):
    rank, _ = place()
    model, fresh = loaded(), Spread()
    optimizers, new = adagrad(model), adagrad(fresh)
    train(DDP(model), optimizers, (0,))
    for source, target in ((model, fresh), (optimizers[0], new[0])):
        target.load_state_dict(through_files(source.state_dict(), folder, rank))
        others = through_files(source.state_dict(), folder, 1 - rank)
        refusal = f"only the shard of rank {1 - rank} of 2.*full_state_dict=True"
        with pytest.raises((RuntimeError, ValueError), match=refusal):
            target.load_state_dict(others)
    train(DDP(fresh), new, (1,))
    assert_same(fresh, trained(adagrad, (0, 1)))


def a_gathered_state_loads_everywhere(folder):
    model = loaded()
    optimizers, options = adagrad(model), StateDictOptions(full_state_dict=True, cpu_offload=True)
    train(DDP(model), optimizers, (0,))
    weights, state = through_files(get_state_dict(model, optimizers, options=options), folder, 0)
    assert_close(weights, dict(trained(adagrad, (0,)).state_dict()))
    for options in (None, StateDictOptions(full_state_dict=True)):
        fresh = Spread()
        new = adagrad(fresh)
        copies = pickle.loads(
            pickle.dumps({"model_state_dict": weights, "optim_state_dict": state})
        )
        set_state_dict(fresh, new, **copies, options=options)
        train(DDP(fresh), new, (1,))
        assert_same(fresh, trained(adagrad, (0, 1)))

    fresh.load_state_dict(weights, assign=True)
    table = fresh.deep[0][0].weight
    assert table.untyped_storage().nbytes() == table.nbytes, "it keeps the whole table alive"


def a_list_of_experts_comes_back(folder):
    def make(seed):
        torch.manual_seed(seed + place()[0])
        experts = nn.ModuleList(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)) for _ in range(2))
        experts[0].scale = nn.Parameter(torch.rand(()))
        return ExpertParallel(4).keep_local(experts), torch.optim.Adam(experts.parameters())

    (experts, optimizer), (fresh, new) = make(0), make(2)
    for _ in range(2):
        x = torch.randn(4, 2)
        (experts[0](x) * experts[1](x) * experts[0].scale).exp().sum().backward()
        optimizer.step()
    experts[1](x[: 2 + place()[0]])
    dcp.save(dict(zip("mo", get_state_dict(experts, optimizer))), checkpoint_id=folder / "list")
    restore(fresh, new, folder / "list")
    for tensors in (nn.Module.parameters, nn.Module.buffers):
        assert_close(list(tensors(fresh)), list(tensors(experts)), rtol=0, atol=0)
    assert_close(list(new.state.values()), list(optimizer.state.values()), rtol=0, atol=0)


def a_tied_table_comes_back(folder):
    def make():
        model = nn.Sequential(EngramEmbedding(4, 2, max_tokens=4), nn.Linear(2, 2, bias=False))
        for _ in range(2):
            model[1].weight = model[0].weight
        return wrapped_for(model.append(nn.Linear(2, 2)), 1)

    model, fresh = make(), make()
    dcp.save(model.state_dict(), checkpoint_id=folder / "tied")
    dcp.load(state := fresh.state_dict(), checkpoint_id=folder / "tied")
    fresh.load_state_dict(state)
    assert fresh[1].weight is fresh[0].weight
    assert torch.equal(fresh[0].weight, model[0].weight)


def what_cannot_be_saved_or_read_is_refused():
    model = loaded()
    with pytest.raises(TypeError, match="save its state_dict"):
        pickle.dumps(model.experts)
    with pytest.raises(RuntimeError, match="all ranks' experts, in shape"):
        model.load_state_dict(model.state_dict(keep_vars=True), strict=False)
    state = Spread().state_dict()
    assert state._metadata["experts"]["opreg_format"] == 1
    state._metadata["deep.0.0"]["opreg_format"] = 2
    with pytest.raises(RuntimeError, match=r"deep.0.0.weight has format 2"):
        model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.experts.parameters())
    optimizer.state[model.experts.weight]["columns"] = torch.ones(1, 3)
    with pytest.raises(RuntimeError, match="cannot save SGD's columns"):
        optimizer.state_dict()


@on_ranks(2)
def test_safetensors_takes_only_a_gathered_state():
    safetensors = pytest.importorskip("safetensors.torch")
    model, fresh = loaded(), Spread()
    with pytest.raises((RuntimeError, ValueError)):
        safetensors.save(model.state_dict())
    whole, _ = get_state_dict(model, [], options=StateDictOptions(full_state_dict=True))
    fresh.load_state_dict(safetensors.load(safetensors.save(whole)))
    assert_same(fresh, Whole())


@on_ranks(0, 2, 3)
def test_checkpoints_of_format_1_load_whole():
    """Version 0.1.0 wrote them on two ranks, after a step in which row i had gradient 2(i + 1)."""
    rank, ranks = place()

    def make():
        model = nn.ModuleDict({"table": EngramEmbedding(5, 2, max_tokens=5)})
        return model, model["table"], torch.optim.Adagrad(model.parameters())

    def check(table, optimizer):
        assert_close(table(torch.arange(5)), torch.arange(10.0).view(5, 2))
        sums = (2.0 * torch.arange(1, 6)).square()[table.first_row :][: len(table.weight)]
        assert_close(optimizer.state[table.weight]["sum"], sums[:, None].expand(-1, 2))
        assert optimizer.param_groups[0]["lr"] == 0.1

    for by_hand in (False, True):
        model, table, optimizer = make()
        weights, state = get_state_dict(model, optimizer)
        if by_hand:
            own = state["state"]["table.weight"]
            own["sum"] = table.sharded(own["sum"])
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=RELEASED / "distributed")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        check(table, optimizer)

    if ranks and torch.__version__.startswith(VERSION):
        model, table, optimizer = make()
        saved = torch.load(RELEASED / f"rank{rank % 2}.pt", weights_only=True)
        if ranks == 2:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            check(table, optimizer)
            saved = torch.load(RELEASED / f"rank{1 - rank}.pt", weights_only=True)
        with pytest.raises(RuntimeError, match="holds only the shard of rank"):
            model.load_state_dict(saved["model"])
