"""The cases of `opreg bench` under pytest-benchmark: `pytest benchmarks`.

pytest-benchmark reports wall time, synchronize included. Device time and the floor's bytes go
into each result's `extra_info`, which `--benchmark-json` saves.
"""

from functools import partial

import pytest
import torch

from opreg.runtime.detect import detect
from opreg.runtime.samples import all_workloads
from opreg.tools.bench.clock import Clock
from opreg.tools.bench.peers import PEERS, RIVALS, own_arguments, takes_part

PACKAGES = {"flaggems": "flag_gems", "liger": "liger_kernel"}
CASES = [case for each in all_workloads().values() for case in (*each.benchmarks, *each.small)]


@pytest.fixture(scope="module")
def clock():
    if detect() is None:
        pytest.skip("needs an accelerator")
    return Clock(torch.device(detect().device_type, 0))


@pytest.mark.parametrize("peer", ["opreg", *RIVALS])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op} {case.name}")
def test_workload(benchmark, clock, case, peer):
    if not takes_part(peer, case):
        pytest.skip("the peer has no such op")
    if peer in PACKAGES:
        pytest.importorskip(PACKAGES[peer])
    args = case.arguments(clock.device)
    judge, fresh = case.judge(args, exact=False), own_arguments(peer, case, args)
    benchmark.group = f"{case.op} {case.name}"
    with PEERS[peer](case) as function:
        result = function(*fresh)
    assert judge(result) is None
    benchmark.extra_info["floor_bytes"] = case.floor_bytes(args, result)
    with PEERS[peer](case) as function:
        call = partial(function, *args)
        benchmark.extra_info["device_us"] = clock.device_time(call)
        benchmark.pedantic(clock.wall_time, ([call],), rounds=30)
