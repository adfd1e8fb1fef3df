"""The gate allocates and launches a cached plan by itself. Without a card, the driver is a fake."""

import ctypes
import struct
from functools import partial

import pytest
import torch
from gate_entries import entries
from rig import CARD, assert_identical
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from toy_ops import ADD, add, aminmax, register

import opreg
from opreg.core.cuda import LaunchConfig, argument_bits
from opreg.distributed.steps import moe_sort
from opreg.runtime import scopes
from opreg.runtime.direct import dispatch
from opreg.runtime.variants import variants_of

Pointer = ctypes.c_void_p
STREAM = 1234


class Driver:
    """Takes launches as CUDA's does, and has the interpreter run them."""

    def __init__(self, device):
        self.status, self.context, self.streams = 0, None, set()
        self._loaded, self._interpret = [], device.load
        status, out = ctypes.c_int, ctypes.POINTER(Pointer)
        self._calls = [
            ctypes.CFUNCTYPE(status, out)(lambda result: self._give(result, self.context)),
            ctypes.CFUNCTYPE(status, Pointer)(lambda new: setattr(self, "context", new) or 0),
            ctypes.CFUNCTYPE(status, ctypes.POINTER(LaunchConfig), Pointer, out, Pointer)(
                self._run
            ),
            ctypes.CFUNCTYPE(status, Pointer, Pointer)(lambda *_: 0),  # no capture
            ctypes.CFUNCTYPE(status, ctypes.c_int32, out)(lambda _, to: self._give(to, STREAM)),
        ]

    def load(self, launch):
        self._loaded.append(launch)
        calls = [ctypes.cast(each, Pointer).value for each in self._calls]
        launcher, count = partial(self._interpret(launch)), len(argument_bits(launch))
        launcher.packed = struct.pack("7P5Q8x", *calls, 77, len(self._loaded), 128, 0, count, 0, 0)
        return launcher

    def _give(self, result, value):
        result[0] = value
        return 0

    def _run(self, config, function, parameters, _):
        self.streams.add(config[0].stream)
        launch = self._loaded[function - 1]
        places = parameters[: len(argument_bits(launch))]
        words = [ctypes.c_int64.from_address(each).value for each in places]
        self._interpret(launch)(tuple(config[0].grid), words)
        return self.status


@pytest.fixture
def driver(one_rig, config_file, monkeypatch):
    if CARD and CARD.backend != "nvidia":
        pytest.skip("only CUDA kernels are launched from C++")
    register(add, ADD), register(aminmax)
    names = ["add", "aminmax", "cat", "gather", "moe_sum", "moe_sort"]
    with one_rig.use(include=names, configs=config_file({})):  # with no plans yet
        if CARD:
            yield None
            return
        device = scopes.active().profile.device(torch.device("cpu"))
        fake = Driver(device)
        monkeypatch.setattr(variants_of(device), "loaded", {})
        monkeypatch.setattr(device, "load", fake.load)
        yield fake


CALLS = {
    "new": lambda x, y: torch.add(x, y, alpha=2),
    "number": lambda x, y: x + 0.5,
    "out": lambda x, y: torch.add(x, y, out=torch.empty(300, device=x.device)[1:201]),
    "empty out": lambda x, y: torch.add(x, y, out=x.new_empty(0)),
    "in place": lambda x, y: x.clone().add_(y),
    "onto itself": lambda x, y: (z := x.clone()).add_(z),
    "tuple and scratch": lambda x, y: torch.stack(x.aminmax()),
    "tuples of arguments": lambda x, y: torch.cat([x.view(20, 10).t(), y.view(10, 20)]),
    "empty": lambda x, y: torch.cat([x[:0], y[:0]]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_repeated_call_runs_without_python(one_rig, driver, call):
    counts, results = [], []
    for _ in range(3):
        x, y = (one_rig.indices(99, 200).float() for _ in range(2))
        counts.append(entries(lambda x=x, y=y: results.append(call(x, y))))
        with opreg.use(include=[]):
            assert_identical(results[-1], call(x, y))
    with opreg.record() as log:
        assert_identical(call(x, y), results[-1])
    assert {row.path for row in log.rows} == {"triton"}
    assert counts == [len(log.rows), 0, 0]


def test_a_replay_minds_overlap_and_sharing(one_rig, driver):
    pool = torch.ones(64, device=one_rig.device)
    with pytest.raises(RuntimeError, match="single memory location"):
        pool[:16].add_(pool[4:20])
    assert entries(lambda: pool[:16].add_(pool[32:48])) == 0
    copy = pool._lazy_clone()
    assert entries(lambda: copy[:16].add_(copy[32:48])) == 0
    assert (pool[:16].tolist(), copy[:16].tolist()) == ([2] * 16, [3] * 16)


def test_an_empty_out_with_memory_is_left_to_native(one_rig, driver):
    pool = torch.ones(17, device=one_rig.device)
    torch.add(pool[9:], 1, out=pool.new_empty(0))
    torch.add(pool[9:], 1, out=pool[1:1])
    assert pool.tolist() == [1] + [2] * 8 + [1] * 8


@pytest.mark.skipif(CARD is not None, reason="needs the fake driver")
def test_the_driver_gets_a_context_and_the_stream_and_may_fail(driver):
    x = torch.ones(8)
    x + x
    assert (driver.context, driver.streams) == (77, {STREAM})
    driver.status = 2
    with pytest.raises(RuntimeError, match="CUDA error 2"):
        x + x


@pytest.mark.gpu
def test_a_replay_follows_streams_and_graphs(card, driver):
    x, late = card.random(200), torch.zeros(200, device=card.device)
    late + late
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # on any other stream the kernel would read zeros
        result = late.copy_(x) + late
    side.synchronize()
    assert_identical(result, 2 * x)
    with torch.cuda.graph(graph):
        captured = x + x
    x.normal_()
    graph.replay()
    assert_identical(captured, 2 * x)


def test_a_repeated_direct_call_runs_without_python(one_rig, driver):
    x, ids = one_rig.random(6, 2, 32), one_rig.indices(4, 6, 2)
    results = []
    counts = [entries(lambda: results.append(opreg.moe_sum(x))) for _ in range(3)]
    assert counts == [1, 0, 0]
    assert_identical(results[-1], x.sum(1))
    first, again = moe_sort(ids, 4), []
    assert entries(lambda: again.extend(moe_sort(ids, 4))) == 0
    assert all(map(torch.equal, first, again))
    assert entries(lambda: moe_sort(ids.int(), 4)) == 1
    assert entries(lambda: opreg.moe_sum(x[:5])) == 0
    with opreg.record() as log:
        opreg.moe_sum(x)
    assert [row.path for row in log.rows] == ["triton"]


def test_a_direct_replay_leaves_gradients_modes_and_views_to_pytorch(one_rig, driver):
    x = one_rig.random(6, 2, 32)
    opreg.moe_sum(x)
    assert opreg.moe_sum(x.clone().requires_grad_()).grad_fn is not None
    assert_identical(opreg.moe_sum(x._neg_view()), -x.sum(1))
    with forward_ad.dual_level():
        dual = opreg.moe_sum(forward_ad.make_dual(x, x))
        assert_identical(forward_ad.unpack_dual(dual).tangent, x.sum(1))
    assert "opreg.moe_sum" in make_fx(lambda x: opreg.moe_sum(x))(x).code
    with opreg.use(exclude=["moe_sum"]):
        assert entries(lambda: opreg.moe_sum(x), dispatch.run) == 1
