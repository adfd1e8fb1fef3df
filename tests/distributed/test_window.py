"""Put and signal between two real processes: through shared memory, or on the one GPU."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from rig import CARD
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.distributed.window import Window
from opreg.operators.table.take_rows import look_up
from opreg.runtime.variants import variants_of

pytestmark = pytest.mark.skipif(CARD and CARD.backend != "nvidia", reason="needs NVIDIA or a CPU")

DEVICE = torch.device("cuda:0" if CARD else "cpu")
TOKENS, TOPK, ROUNDS = (300, 8, 200) if CARD else (3, 2, 6)


def traffic(seed, width):
    """For both ranks' slots: who sends each (-1 for nobody), and the row."""
    generator = torch.Generator().manual_seed(seed)
    senders = torch.randint(-1, 2, (2, TOKENS, TOPK), generator=generator)
    rows = torch.randint(1, 200, (2, TOKENS * TOPK, width), generator=generator).bfloat16()
    return senders.to(DEVICE), rows.to(DEVICE)


def exchange(window, rank, senders, rows, expects=True):
    place = torch.arange(senders.numel(), dtype=torch.int32, device=DEVICE)
    owners = torch.where(senders.flatten() == rank, place // (TOKENS * TOPK), -1)
    sent = torch.where((owners >= 0).unsqueeze(1), rows.flatten(0, 1), float("nan"))
    expected = senders[rank] >= 0 if expects else None
    returned, slots = window.exchange(
        sent, owners, place % (TOKENS * TOPK), expected, (TOKENS, TOPK)
    )
    return look_up(returned, slots.flatten())


def due(rank, senders, rows):
    return torch.where(senders[rank].view(-1, 1) >= 0, rows[rank], 0)


def new_window(width, seconds=60):
    return Window(dist.group.WORLD, TOKENS * TOPK, 2 * width, DEVICE, timedelta(seconds=seconds))


def rows_arrive_and_stale_ones_do_not(rank):
    for width in (2056, 7):
        window, calls = new_window(width), [traffic(n, width) for n in range(ROUNDS // 2)]
        # Nothing else keeps the ranks in step here.
        got = [exchange(window, rank, *call, expects=n % 3 > 0) for n, call in enumerate(calls)]
        assert all(torch.equal(ours, due(rank, *call)) for ours, call in zip(got, calls))
        assert window.late.tolist() == [0, 0]
        window.close()


def a_rank_that_needs_nothing_cannot_run_ahead(rank):
    window, calls = new_window(8), [traffic(n, 8) for n in range(5)]
    for senders, _ in calls:
        senders[0], senders[1] = -1, 0
    for call in calls:
        time.sleep(0.1 * rank)
        assert torch.equal(exchange(window, rank, *call), due(rank, *call))


def a_graph_replays_it(rank):
    window, call = new_window(512), traffic(0, 512)
    exchange(window, rank, *call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = exchange(window, rank, *call)
    for seed in range(1, 6):
        for captured, fresh in zip(call, traffic(seed, 512)):
            captured.copy_(fresh)
        graph.replay()
        assert torch.equal(got, due(rank, *call))


def a_stalled_rank_is_named_within_the_bound(rank):
    window, (senders, rows) = new_window(8, seconds=1), traffic(0, 8)
    senders[0, 0, 0] = 1
    if rank == 0:
        got = exchange(window, rank, senders, rows)
        assert window.late.tolist() == [0, 1]
        assert torch.equal(got, due(rank, torch.where(senders == 0, 0, -1), rows))
    dist.barrier()


@on_ranks(2)
def test_two_processes():
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    rank = dist.get_rank()
    rows_arrive_and_stale_ones_do_not(rank)
    a_rank_that_needs_nothing_cannot_run_ahead(rank)
    if CARD:
        a_graph_replays_it(rank)
    a_stalled_rank_is_named_within_the_bound(rank)


def test_compiles_with_ordering_across_the_system(tmp_path, monkeypatch):
    dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    try:
        window = Window(dist.group.WORLD, 4, 32, torch.device("cpu"), timedelta(seconds=1))
    finally:
        dist.destroy_process_group()
    ptx = {}

    def load(launch):
        ptx[launch.kernel.__name__] = compile_launch(launch, GPUTarget("cuda", 90, 32)).asm["ptx"]
        return lambda *_: None

    monkeypatch.setattr(window._device, "load", load)
    monkeypatch.setattr(variants_of(window._device), "loaded", {})
    ints = torch.zeros(4, dtype=torch.int32)
    window.exchange(torch.zeros(4, 8), ints, ints, ints.bool())
    assert "st.global.v4" in ptx["put"]
    for kernel, order in [("put", "release"), ("finish", "release"), ("collect", "acquire")]:
        assert f"sys.{order}" in ptx[kernel]
