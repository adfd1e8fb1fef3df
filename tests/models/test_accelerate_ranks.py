"""Accelerated models under DDP, FSDP2 and tensor parallelism, applied before and after the call."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from padded_batches import batch, rows_in
from ranks import on_ranks
from tiny_models import (
    assert_close,
    build,
    gradients,
    is_unread,
    logits,
    ops_in,
    step,
    tokens,
    with_lora,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, parallel
from torch.nn.parallel import DistributedDataParallel

import opreg
from opreg.models.padding.readers import Readers


def replicated(model, mesh):
    return DistributedDataParallel(model, find_unused_parameters=True)


def sharded(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sharded_finely(model, mesh):
    fully_shard([model.model.norm, model.lm_head], mesh=mesh)
    fully_shard(model.model.layers[0].mlp, mesh=mesh)
    return sharded(model, mesh)


def split(model, mesh, local=True):
    columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
    plan = {f"self_attn.{name}_proj": columns() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": columns(use_local_output=local) for name in ("gate", "up")}
    plan |= {"self_attn.o_proj": rows(), "mlp.down_proj": rows()}
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh, plan)
    head = {"lm_head": columns(output_layouts=Replicate())}
    return parallel.parallelize_module(model, mesh, head)


def split_into_dtensors(model, mesh):
    return split(model, mesh, local=False)


def whole(found):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in found.items()}


@on_ranks(2)
def test_parallel_training():
    mesh = init_device_mesh("cpu", (2,))
    ways = [(spread, "qwen3_moe") for spread in (replicated, sharded)]
    ways += [(spread, "llama") for spread in (sharded_finely, split, split_into_dtensors)]
    ways += [(spread, "lora") for spread in (replicated, sharded)]
    for (spread, family), first in itertools.product(ways, (False, True)):
        ids = tokens(seed=0 if "split" in spread.__name__ else dist.get_rank())
        stock, model = (with_lora(build()) if family == "lora" else build(family) for _ in range(2))
        stock = spread(stock, mesh)
        if first:
            opreg.accelerate(model)
        model = spread(model, mesh)
        if not first:
            left = opreg.accelerate(model).left
            assert ("lm_head" in left) == bool(left) == (spread not in (replicated, sharded))
        for _ in range(2):
            found, called = ops_in(lambda: step(model, ids))  # noqa: B023
            assert_close(whole(found), whole(step(stock, ids)))
        assert "rotary_backward" in called, spread
        assert_close(logits(model), logits(stock))
        keeps_logits = not is_unread(model(ids, labels=ids).logits)
        assert keeps_logits == (spread not in (replicated, sharded)), spread

        opreg.restore(model)
        assert isinstance(model, FSDPModule) == isinstance(stock, FSDPModule)
        found, called = ops_in(lambda: logits(model))  # noqa: B023
        assert_close(found, logits(stock))
        assert not called


def sharded_with(**options):
    def spread(model, mesh):
        fully_shard(model.model.layers[0], mesh=mesh)
        return fully_shard(model, mesh=mesh, **options)

    return spread


@on_ranks(2)
def test_logits_that_pass_through_a_wrapper():
    mesh, ids = init_device_mesh("cpu", (2,)), tokens(seed=dist.get_rank())
    ways = [replicated, lambda model, mesh: DistributedDataParallel(model, static_graph=True)]
    ways += [sharded, sharded_with(reshard_after_forward=True)]
    ways += [sharded_with(mp_policy=MixedPrecisionPolicy(output_dtype=torch.float64))]
    for spread, with_loss in itertools.product(ways, (True, False)):
        stock, model = (spread(build(num_hidden_layers=1), mesh) for _ in range(2))
        opreg.accelerate(model)
        for _ in range(2):
            found = []
            for each in (stock, model):
                output = each(ids, labels=ids, use_cache=False, return_dict=False)
                assert is_unread(output[1]) == (each is model)
                z_loss = output[1].logsumexp(-1).square().mean()
                (z_loss + output[0] if with_loss else z_loss).backward()
                found.append(whole({"logits": output[1], **gradients(each)}))
            assert_close(*found)
        output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
        assert is_unread(output.logits)
        if isinstance(model, FSDPModule):
            with pytest.raises(RuntimeError, match=r"freed.*fused_loss=False"):
                output.logits.sum()

    def z_loss(model):
        return model(ids, labels=ids, use_cache=False).logits.logsumexp(-1).square().mean()

    stock, model = (ways[3](build(num_hidden_layers=1), mesh) for _ in range(2))
    opreg.accelerate(model)
    z_loss(stock).backward()
    torch.compile(z_loss, backend="eager")(model).backward()
    assert_close(whole(gradients(model)), whole(gradients(stock)))


@on_ranks(2)
def test_padding_on_one_rank_only():
    mesh, given = init_device_mesh("cpu", (2,)), batch(("right", "none")[dist.get_rank()])
    real = given["attention_mask"][..., None]
    # FSDP's layers cannot run again for a reader, so they lose only padding that may be zeros.
    for spread, zeros in itertools.product((replicated, sharded), (False, True)):
        stock, model = build(), build()
        opreg.accelerate(model, drop_padding=zeros)
        results = []
        for each in (spread(stock, mesh), spread(model, mesh)) * 2:
            with (
                rows_in(model) as seen,
                mock.patch.object(Readers, "are_expected", return_value=False),
            ):
                output = each(**given)
            weights = real if zeros else 1
            (output.loss + (output.logits * weights).square().mean()).backward()
            results.append(whole(gradients(each)))
        assert seen == [real.sum() if zeros or spread is replicated else real.numel()]
        assert_close(results[1::2], results[::2])
