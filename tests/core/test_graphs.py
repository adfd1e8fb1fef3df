"""Capture through a vendor's graph class, and the simulation of it."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from opreg.core import torch_private
from opreg.core.device import Limits
from opreg.core.graphs import SimulatedCapturer
from opreg.core.jit_device import JitDevice
from opreg.core.plan import Decline


def test_a_simulated_replay_reads_memory_again_and_python_never():
    x, weight, settings = torch.ones(3), torch.nn.Parameter(torch.ones(3)), {"scale": 2}
    with torch.no_grad():
        graph = SimulatedCapturer().capture(lambda: (x * weight).mul_(settings["scale"])[1:], False)
        x += 1
        weight.mul_(3)
        weight.data, settings["scale"] = torch.zeros(3), 5
        graph.replay()
    assert graph.result.tolist() == [12, 12]


@pytest.fixture
def vendor(monkeypatch):
    """What `torch.npu` and `torch.mlu` both have, by their sources."""
    runtime = SimpleNamespace(events=[], current="default")

    class Stream:
        def __init__(self, device=None, priority=0):
            pass

        def wait_stream(self, other):
            pass

    class Graph:
        def capture_begin(self, pool=None, capture_error_mode="global"):
            runtime.events.append(("begin", runtime.current, pool))
            self.pool = lambda: pool

        def capture_end(self):
            runtime.events.append(("end", runtime.current))

        def replay(self):
            runtime.events.append(("replay", runtime.current))

    @contextmanager
    def stream(_):
        runtime.current = "side"
        try:
            yield
        finally:
            runtime.current = "default"

    vars(runtime).update(Stream=Stream, current_stream=Stream, stream=stream, NPUGraph=Graph)
    runtime.graph_pool_handle, runtime.memory_reserved = iter("ab").__next__, lambda _: 0
    monkeypatch.setattr(torch, "get_device_module", lambda _: runtime)
    return runtime


def _device(graph_class):
    return JitDevice(torch.device("meta"), "chip", Limits(1), graph_class)


def test_a_vendors_graphs_are_captured_aside_in_one_pool_and_always_ended(vendor):
    capturer = _device("NPUGraph").capturer()
    capturer.capture(lambda: torch.ones(1), False).replay()
    with pytest.raises(ZeroDivisionError):
        capturer.capture(lambda: 1 / 0, False)
    capture = [("begin", "side", "a"), ("end", "side")]
    assert vendor.events == [*capture, ("replay", "default"), *capture]


@pytest.mark.parametrize("graph_class", ["", "MLUGraph"])
def test_a_release_without_graphs_declines(vendor, graph_class):
    with pytest.raises(Decline, match="has no graphs"):
        _device(graph_class).capturer()


def test_what_pytorch_tells_of_ops_and_modes():
    x, y = torch.ones(1), torch.ones(1)
    (written,) = torch_private.written_by(torch.ops.aten.add.out, (x, x), {"out": y})
    assert written is y
    with torch.device("cpu"):
        assert not torch_private.has_foreign_mode()
        with torch_private.Watching(None):
            assert torch_private.has_foreign_mode()
    assert torch_private.forbids_compiling(torch.compiler.disable(lambda: None))
    assert not torch_private.forbids_compiling(torch.compile(lambda: None, backend="eager"))
