"""Time dispatch, combine and Engram lookups over a group, beside plain PyTorch.

    torchrun --standalone --nproc-per-node 8 benchmarks/across_cards.py

Times are the slowest rank's median of five loops. GB/s counts the rows that a rank sends,
its own included. `--cpu` runs on gloo, which tries the script and measures nothing of use.
"""

import argparse
import os
import time
from statistics import median

import torch
import torch.distributed as dist

from opreg.core.text import table
from opreg.distributed import EngramBuffer, ExpertParallel


def exchange(rows, send, receive):
    arrived = rows.new_empty(sum(receive), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows, receive, send)
    return arrived


def plain_dispatch(x, ids, experts):
    ranks = dist.get_world_size()
    keys, order = ids.flatten().sort(stable=True)
    counts = torch.searchsorted(keys, torch.arange(experts + 1, device=x.device)).diff()
    counts = counts.view(ranks, -1)
    rows = x.index_select(0, order // ids.shape[1])
    if ranks == 1:
        return rows, (order, None, None, None)
    arriving = exchange(counts, [1] * ranks, [1] * ranks)
    send, receive = torch.stack((counts, arriving)).sum(2).tolist()
    local = torch.arange(experts, device=x.device) % (experts // ranks)
    regroup = local.repeat_interleave(arriving.flatten(), output_size=sum(receive))
    regroup = regroup.argsort(stable=True)
    return exchange(rows, send, receive)[regroup], (order, regroup, send, receive)


def plain_combine(y, handle, weights):
    order, regroup, send, receive = handle
    if regroup is not None:
        y = exchange(torch.empty_like(y).index_copy_(0, regroup, y), receive, send)
    slots = torch.empty_like(y).index_copy_(0, order, y).view(*weights.shape, -1)
    return (slots.float() * weights[..., None]).sum(1).to(y.dtype)


def plain_fetch(shard, indices):
    ranks = dist.get_world_size()
    if ranks == 1:
        return shard.index_select(0, indices), (None, indices, None, None)
    owners = indices // len(shard)
    order, counts = owners.argsort(stable=True), owners.bincount(minlength=ranks)
    send, receive = torch.stack((counts, exchange(counts, [1] * ranks, [1] * ranks))).tolist()
    asked = exchange(indices[order] % len(shard), send, receive)
    rows = exchange(shard[asked], receive, send)
    return torch.empty_like(rows).index_copy_(0, order, rows), (order, asked, send, receive)


def plain_fetch_grad(grad, context):
    order, asked, send, receive = context
    unique, runs = asked.unique(return_inverse=True)
    sums = grad.new_zeros(len(unique), grad.shape[1], dtype=torch.float32)
    arrived = grad if order is None else exchange(grad[order], send, receive)
    return sums.index_add_(0, runs, arrived.float()).to(grad.dtype)


def moe_calls(options, tokens, device):
    """Yields each call's name, its bytes of rows, and the call."""
    experts, top_k = options.experts, options.top_k
    x = torch.randn(tokens, options.hidden, dtype=torch.bfloat16, device=device)
    weights, ids = torch.rand(tokens, experts, device=device).topk(top_k)
    size = top_k * x.nbytes
    y, handle = plain_dispatch(x, ids, experts)
    expected = plain_combine(y, handle, weights)
    yield "dispatch, plain", size, lambda: plain_dispatch(x, ids, experts)
    yield "combine, plain", size, lambda: plain_combine(y, handle, weights)
    yield "both, plain", 2 * size, lambda: plain_combine(*plain_dispatch(x, ids, experts), weights)
    for mode, max_tokens in (("exact", None), ("static", tokens)):
        ep = ExpertParallel(experts, max_tokens=max_tokens)
        rows, route = ep.dispatch(x, ids)
        yield f"dispatch, {mode}", size, lambda ep=ep: ep.dispatch(x, ids)
        yield f"both, {mode}", 2 * size, lambda ep=ep: ep.combine(*ep.dispatch(x, ids), weights)
        for transport in options.transports:
            for check in (True, False):

                def combine(ep=ep, rows=rows, route=route, transport=transport, check=check):
                    return ep.combine(rows, route, weights, transport=transport, check=check)

                torch.testing.assert_close(combine(), expected)
                yield f"combine, {mode}, {transport}, check={check}", size, combine


def engram_calls(options, count, device):
    shard = torch.randn(options.rows, options.width, dtype=torch.bfloat16, device=device)
    indices = torch.randint(options.rows * dist.get_world_size(), (count,), device=device)
    rows, context = plain_fetch(shard, indices)
    expected = plain_fetch_grad(rows, context)
    yield "fetch, plain", rows.nbytes, lambda: plain_fetch(shard, indices)
    yield "fetch_grad, plain", rows.nbytes, lambda: plain_fetch_grad(rows, context)
    for mode, storage in (("exact", "device"), ("static", "device"), ("exact", "host")):
        buffer = EngramBuffer(None, count, storage, static=mode == "static")
        buffer.write(shard)
        fetched, ctx = buffer.fetch_train(indices)
        assert torch.equal(fetched, rows)
        torch.testing.assert_close(buffer.fetch_grad(rows, ctx, narrow=True)[0], expected)
        yield f"fetch, {mode}, {storage}", rows.nbytes, lambda b=buffer: b.fetch(indices)
        if storage == "device":
            yield f"fetch_grad, {mode}", rows.nbytes, lambda b=buffer, c=ctx: b.fetch_grad(rows, c)


def wall_time(call, repeats, device):
    def mean_of(calls):
        dist.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) * 1e6 / calls

    slowest = torch.tensor(median(mean_of(repeats) for _ in range(5)), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="*", default=[128, 4096], help="of each rank")
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--transports", nargs="+", default=["collective"], help="and one_sided")
    parser.add_argument("--indices", type=int, nargs="*", default=[12288], help="of each rank")
    parser.add_argument("--rows", type=int, default=524288, help="of each rank's shard")
    parser.add_argument("--width", type=int, default=128, help="of the table")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args(arguments)

    device = torch.device("cpu")
    if not options.cpu:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        device = torch.accelerator.current_accelerator()
    if not dist.is_initialized():
        card = None if options.cpu else torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(device), device_id=card)
    torch.manual_seed(dist.get_rank())
    rows = []
    for calls, counts in ((moe_calls, options.tokens), (engram_calls, options.indices)):
        for count in counts:
            for name, size, call in calls(options, count, device):
                micros = wall_time(call, options.repeats, device)
                rows.append((name, count, f"{micros:.1f}", f"{size / micros / 1e3:.1f}"))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {device.type}, torch {torch.__version__}")
        print(table(("call", "tokens", "µs", "GB/s"), rows))


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
