import copy
import gc
import pickle
from itertools import permutations

import pytest
import torch
import torch.distributed as dist
from dense import Lookup, assert_equal, check_embedding, check_table, on_kernels
from ranks import on_ranks, place, run
from torch.testing import assert_close

from opreg.distributed import EngramBuffer, EngramEmbedding, engram_fetch_grad


@on_ranks(2)
def test_the_worked_example():
    rank, _ = place()
    table = (torch.arange(1, 7)[:, None] * torch.tensor([1, 10])).bfloat16()
    indices = torch.tensor([[4, 0, 4, -1], [2, 4, 3, 0]][rank], dtype=torch.int32)
    grad = (torch.arange(1, 5) * 10**rank)[:, None].expand(4, 2).bfloat16()
    for static in (False, True):
        with EngramBuffer(dist.group.WORLD, max_tokens=4, static=static) as buffer:
            buffer.write(table[3 * rank : 3 * rank + 3])
            rows, ctx = buffer.fetch_train(indices)
        assert_equal(rows, [[n, 10 * n] for n in [[5, 1, 5, 0], [3, 5, 4, 1]][rank]])
        assert_equal(ctx.perm, [[1, 0, 2, 3], [0, 3, 1, 2]][rank])
        assert_equal(ctx.send_counts, [[1, 2], [2, 2]][rank])
        assert_equal(ctx.recv_counts, [[1, 2], [2, 2]][rank])
        assert_equal(ctx.recv_local_entry, [[0, 2, 0, -1], [1, 1, 1, 0]][rank] + [-1] * 4)
        assert_equal(ctx.num_recv, [3 + rank])
        sums, entries, count = engram_fetch_grad(grad, ctx)  # the buffer is no longer needed
        assert_equal(entries, [[0, 2], [0, 1]][rank] + [-1] * 6)
        assert_equal(sums, [[n, n] for n in [[42, 10], [30, 24]][rank] + [0] * 6])
        assert_equal(count, [2])


@on_ranks(1)
def test_a_group_of_one_rank_is_the_same_by_name_and_as_an_object():
    compiled = torch.compile(engram_fetch_grad, fullgraph=True, backend="eager")
    for made_with, given in permutations([dist.group.WORLD, dist.group.WORLD.group_name]):
        buffer = EngramBuffer(made_with, max_tokens=3)
        buffer.write(torch.zeros(4, 1))
        _, ctx = buffer.fetch_train(torch.tensor([2, 0, 2]))
        for function in (engram_fetch_grad, compiled):
            sums, entries, _ = function(torch.ones(3, 1), ctx, given)
            assert_equal(entries, [0, 2, -1])
            assert_equal(sums, [[1], [2], [0]])


@on_ranks(0, 1, 2, 3, 4)
def test_random_tables_equal_a_dense_reference():
    for seed in range(12):
        for static in (False, True):
            storage = "host" if seed % 5 == 0 else "device"
            check_table(seed, static, storage=storage)
            check_embedding(seed, static, storage=storage)


@on_ranks(0, 2)
def test_tables_on_simulated_kernels():
    with on_kernels({"moe_sort", "take_rows", "merge_rows"}, backend="portable"):
        for static in (False, True):
            check_table(1, static, total=6, tokens=[7, 5][: place()[1]])


@on_ranks(0, 2)
def test_gradients_are_summed_in_fp32():
    rank, ranks = place()
    buffer = EngramBuffer(max_tokens=1000)
    buffer.write(torch.zeros(2, 3, dtype=torch.bfloat16))
    rows, ctx = buffer.fetch_train(torch.ones(1000, dtype=torch.int32))
    sums, _, _ = buffer.fetch_grad(torch.ones_like(rows), ctx, narrow=True)
    assert sums.tolist() == ([] if rank else [[1000 * ranks] * 3])


@on_ranks(0, 2)
def test_the_life_of_a_buffer():
    rank, ranks = place()
    buffer, indices = EngramBuffer(), torch.tensor([2 * ranks - 1, 0, 2**40, -(2**40)])
    with pytest.raises(RuntimeError, match=r"call write\(\) first"):
        buffer.fetch(indices)
    shard = torch.ones(2, 1) + rank
    buffer.write(shard)
    shard += 1
    assert_equal(buffer.fetch(indices), [[ranks + 1], [2], [0], [0]])
    with pytest.raises(ValueError, match="need a buffer with max_tokens"):
        buffer.fetch_train(indices)

    pending = buffer.fetch_async(indices)
    with pytest.raises(RuntimeError, match="fetch_async is pending"):
        buffer.fetch(indices)
    buffer.barrier(sync_device=True)
    buffer.write(torch.full((3, 4), 7.0).T)
    assert pending.wait() is pending.wait()
    assert_equal(pending.wait(), [[ranks + 1], [2], [0], [0]])
    assert_equal(buffer.fetch(indices[:1]), [[7, 7, 7]])

    buffer.destroy()
    buffer.destroy()
    for use in (buffer.fetch, buffer.fetch_async, buffer.fetch_train, buffer.write, buffer.barrier):
        with pytest.raises(RuntimeError, match="has been destroyed"):
            use(indices[0] if use == buffer.barrier else indices)
    with pytest.raises(RuntimeError, match="has been destroyed"):
        buffer.fetch_grad(shard, None)

    # Neither destroying nor collecting a buffer involves another rank.
    dropped, destroyed = EngramBuffer(), EngramBuffer()
    if rank == 0:
        destroyed.destroy()
        del dropped
        gc.collect()
    check_table(0, static=False)


def test_size_hint():
    assert EngramBuffer.size_hint(2**16, 16, torch.bfloat16) == 2**21
    assert EngramBuffer.size_hint(2**16, 17, torch.bfloat16) == 2**22
    assert EngramBuffer.size_hint(2**16 + 1, 1, torch.float32) == 2**22
    assert EngramBuffer.size_hint(0, 128, torch.float16) == 0
    with pytest.raises(ValueError, match=r"shape \[-1, 8\]"):
        EngramBuffer.size_hint(-1, 8, torch.float16)


@on_ranks(0, 3)
def test_an_embedding_is_an_ordinary_module():
    rank, ranks = place()
    module = EngramEmbedding(3000, 4, max_tokens=8)
    assert abs(module.weight.std() - 1) < 0.1
    assert len(module(torch.tensor([0, 1000, 2000])).unique()) == 12, "ranks drew the same rows"
    assert copy.deepcopy(module).half()(torch.tensor(5)).dtype == torch.float16
    with pytest.raises(TypeError, match="save its state_dict"):
        pickle.dumps(module)

    case = Lookup(0, total=10, tokens=[7] * ranks)
    module, whole = case.embedding(), torch.nn.Embedding.from_pretrained(case.table.clone(), False)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (module, whole)]
    for _ in range(2):  # gradients add up
        module(case.indices).square().sum().backward()
        indices = torch.cat(case.all_indices)
        whole(indices[case.inside(indices)]).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    assert_close(module.weight, whole.weight[case.mine])
    assert module.first_row == (4 * rank if ranks > 1 else 0)


def save_or_load(saving, folder):
    import torch.distributed.checkpoint as dcp

    table, model = torch.arange(27.0).view(9, 3), torch.nn.Sequential()
    model.append(module := EngramEmbedding(9, 3, max_tokens=9)).append(torch.nn.Linear(3, 1))
    moments = torch.zeros_like(module.weight)
    if saving:
        module.load_state_dict({"weight": table})
        moments -= module.weight.detach()
    state = {"model": model.state_dict(), "moments": module.sharded(moments)}
    if saving:
        dcp.save(state, checkpoint_id=folder)
        return
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    assert_equal(module(torch.arange(9)), table)
    assert_equal(moments, -module.weight.detach())


@pytest.mark.parametrize(("saved", "loaded"), [(2, (2, 3, 0)), (4, (2,)), (0, (4,))])
def test_a_checkpoint_loads_into_any_number_of_ranks(saved, loaded, tmp_path):
    """Nine rows leave the last of four ranks with none."""
    run(saved, save_or_load, True, tmp_path)
    for ranks in loaded:
        run(ranks, save_or_load, False, tmp_path)
