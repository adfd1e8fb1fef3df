"""Which streams and pools `DeviceCapturer` uses, on a mock of a vendor's runtime."""

from collections import defaultdict
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch

from opreg.core import graphs
from opreg.core.plan import Decline


@pytest.fixture
def runtime(monkeypatch):
    mock = MagicMock()
    mock.memory_reserved.return_value = 0
    mock.Stream.side_effect = lambda *_, **__: MagicMock()
    monkeypatch.setattr(torch, "get_device_module", lambda _: mock)
    monkeypatch.setattr(graphs, "_spare_streams", {})
    monkeypatch.setattr(graphs, "_streams_taken", defaultdict(count))
    return mock


def capturer(runtime):
    return graphs.DeviceCapturer(torch.device("cpu"), runtime.Graph)


def stream_of_a_capture(runtime, capturer):
    capturer.capture(lambda: torch.ones(1), draws=False)
    return runtime.stream.call_args.args[0]


def test_no_two_capturers_share_a_stream(runtime, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_STREAMS", 2)
    first, second, third = (capturer(runtime) for _ in range(3))
    stream = stream_of_a_capture(runtime, first)
    assert stream_of_a_capture(runtime, second) is not stream
    with pytest.raises(Decline, match="no stream is free"):
        stream_of_a_capture(runtime, third)
    del first
    assert stream_of_a_capture(runtime, third) is stream


def test_an_error_in_the_function_leaves_the_pool_in_use(runtime):
    own = capturer(runtime)
    with pytest.raises(ZeroDivisionError):
        own.capture(lambda: 1 / 0, draws=False)
    stream_of_a_capture(runtime, own)
    assert runtime.graph_pool_handle.call_count == 1


def test_a_failed_capture_takes_its_stream_and_its_pool_with_it(runtime):
    own = capturer(runtime)
    stream = stream_of_a_capture(runtime, own)
    runtime.Graph().capture_end.side_effect = [RuntimeError("invalidated"), None]
    with pytest.raises(RuntimeError, match="invalidated"):
        stream_of_a_capture(runtime, own)
    assert runtime.graph_pool_handle.call_count == 1
    assert stream_of_a_capture(runtime, own) is not stream
    assert runtime.graph_pool_handle.call_count == 2
