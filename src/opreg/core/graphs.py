"""Record a function's work on the device, to replay it with no Python."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.generators import copy_to_claim, end_claim
from opreg.core.locks import fork_safe_lock
from opreg.core.plan import Decline
from opreg.core.torch_private import Watching, abandon_capture, map_leaves, synchronizing_waits

# PyTorch allows one capture at a time. Before torch 2.13 it also fails a draw that another thread
# makes as a capture begins, so opreg's own draws take this too.
CAPTURE_LOCK = fork_safe_lock()
_spare_streams: dict[torch.device, list[Any]] = {}  # cuBLAS keeps memory for each that it meets
_streams_taken: dict[torch.device, Iterator[int]] = defaultdict(count)
MOST_STREAMS = 24  # PyTorch has 32 of a priority, and then hands out the first again


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # which each replay writes


class Capturer(ABC):
    """Its graphs share their scratch memory, so a replay of one may spoil another's result."""

    pool_bytes = 0  # of that memory

    @abstractmethod
    def capture(self, function: Callable[[], Tensor], draws: bool) -> Graph:
        """The function's writes may or may not take place. `draws`: it needs random numbers."""


class DeviceCapturer(Capturer):
    """For `CUDAGraph`, and for the vendors' classes that copy its methods.

    Nothing but captures may run on its stream. PyTorch frees that stream's cuBLAS workspace when
    any of its graphs goes, and only in the graphs' pool does the memory then stay for the others.
    """

    def __init__(self, device: torch.device, graph_class: Any) -> None:
        self._device, self._graph_class = device, graph_class
        self._runtime = torch.get_device_module(device)
        self._stream: Any = None
        self._latest: Any = None  # a pool lives only as long as one of its graphs

    def capture(self, function: Callable[[], Tensor], draws: bool) -> Graph:
        runtime, graph = self._runtime, self._graph_class()
        with CAPTURE_LOCK, synchronizing_waits(), self._aside():
            pool = runtime.graph_pool_handle() if self._latest is None else self._latest.pool()
            reserved = runtime.memory_reserved(self._device)
            with nullcontext() if draws else copy_to_claim(self._device):
                # In the stricter modes, loading a kernel or collecting garbage may end a capture.
                graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                result = function()
            except BaseException:
                with suppress(Exception):
                    self._end(graph, pool, draws)
                raise
            self._end(graph, pool, draws)
            self.pool_bytes += max(0, runtime.memory_reserved(self._device) - reserved)
        return Graph(graph.replay, result)

    def _end(self, graph: Any, pool: Any, draws: bool) -> None:
        try:
            graph.capture_end()
        except Exception:
            # The pool is spoilt, and the stream's workspace may lie in it.
            self._latest = self._stream = None
            self._give_stream_back.detach()
            abandon_capture(self._device, pool)
            if draws:
                end_claim(self._device)
            raise
        self._latest = graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        if self._stream is None:
            self._take_stream()
        own, usual = self._stream, self._runtime.current_stream(self._device)
        own.wait_stream(usual)
        try:
            with self._runtime.stream(own):
                yield
        finally:
            usual.wait_stream(own)

    def _take_stream(self) -> None:
        spare = _spare_streams.setdefault(self._device, [])
        if not spare and next(_streams_taken[self._device]) >= MOST_STREAMS:
            raise Decline("no stream is free for a capture")
        # PyTorch hands streams out in turn. Few programs use those of this priority.
        self._stream = spare.pop() if spare else self._runtime.Stream(self._device, priority=-1)
        self._give_stream_back = weakref.finalize(self, spare.append, self._stream)


class SimulatedCapturer(Capturer):
    """Notes the function's ops and calls them again, so that a replay skips Python here too."""

    def capture(self, function: Callable[[], Tensor], draws: bool) -> Graph:
        steps: list[Any] = []
        numbers: dict[int, int] = {}  # of the tensors that the ops have made, by id
        made: list[Tensor] = []

        def source(tensor: Tensor) -> _Made | Tensor:
            # A parameter may later exchange its memory, which a graph would not notice.
            return _Made(numbers[id(tensor)]) if id(tensor) in numbers else tensor.detach()

        def note(op: Any, args: Any, kwargs: Any) -> Any:
            steps.append((op, map_leaves(Tensor, source, (args, kwargs))))
            results, first = op(*args, **kwargs), len(made)
            map_leaves(Tensor, made.append, results)
            numbers.update({id(made[number]): number for number in range(first, len(made))})
            return results

        with Watching(note):
            result = function().clone()
        made.clear()

        def replay() -> None:
            values: list[Tensor] = []
            with torch.autocast("cpu", enabled=False):  # its casts are among the steps
                for op, arguments in steps:
                    args, kwargs = map_leaves(_Made, lambda each: values[each.number], arguments)
                    map_leaves(Tensor, values.append, op(*args, **kwargs))
            result.copy_(values[-1])

        return Graph(replay, result)


@dataclass
class _Made:
    number: int
