"""One graph of the model's forward pass for one token, with the memory that it reads."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from math import prod
from secrets import randbits
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.generators import throwaway_numbers
from opreg.core.graphs import Capturer, Graph
from opreg.models.generation import recurrent
from opreg.models.generation.buffers import Extent, StepCache
from opreg.models.generation.inputs import CACHE, Inputs
from opreg.models.generation.no_mask import NoMask
from opreg.models.generation.sizes import window_capacity
from opreg.models.generation.stock_cache import LayerForm, length_of
from opreg.models.stock import Unknown
from opreg.models.table import promise_short

MOST_HEADS = 512  # of a layer's queries


class Shape(NamedTuple):
    rows: int
    capacity: int
    layers: tuple[LayerForm | None, ...]
    states: recurrent.Form
    inputs: tuple[Any, ...]
    is_masked: bool  # else the layers attend by starts and lengths
    is_short: bool  # for dynamic and long RoPE, which then keep their first frequencies

    def capacity_of(self, window: int | None) -> int:
        """transformers' masks count slots from the first token, so none can be dropped."""
        return self.capacity if self.is_masked else window_capacity(window, self.capacity)

    @property
    def bytes(self) -> int:
        layers = filter(None, self.layers)
        keys = sum(each.token_bytes * self.capacity_of(each.window) for each in layers)
        states = sum(prod(shape) * dtype.itemsize for _, shape, dtype in self.states)
        return self.rows * (keys + states)


class CapturedStep:
    """It never holds the model, which must stay collectable."""

    graph: Graph

    def __init__(self, shape: Shape, cache: Any, inputs: Inputs) -> None:
        self.shape, self.bytes, like, rows = shape, shape.bytes, inputs.tokens, shape.rows
        windows = [*dict.fromkeys(form.window for form in shape.layers if form)]
        positions = *inputs.positions.shape[:-2], rows, 1
        # All that a step adds one to, in one tensor. Each part starts at a multiple of 16 bytes.
        sizes = [prod(positions), 1, *[1, rows] * len(windows)]
        room = [size + size % 2 for size in sizes]
        self._counters = like.new_zeros(sum(room), dtype=torch.int64)
        parts = (part[:size] for part, size in zip(self._counters.split(room), sizes))
        self._positions, self._seen = next(parts).view(positions), next(parts)[0]
        if shape.is_short:
            promise_short(self._positions)
        self._extents = {
            each: Extent(each, shape.capacity_of(each), next(parts), next(parts))
            for each in windows
        }
        self._tokens = like.new_zeros(rows, 1)
        self._tensors = {name: torch.empty_like(each) for name, each in inputs.tensors.items()}
        arrivals = None if shape.is_masked else like.new_zeros(rows * MOST_HEADS, dtype=torch.int32)
        self._cache = StepCache(shape.layers, self._extents, self._seen, arrivals)
        self._states = recurrent.States(cache, rows)
        for number, layer in self._states.layers.items():
            self._cache.layers[number] = layer
        self._mask = NoMask.of(self._cache)
        if shape.is_masked:
            self._mask = like.new_ones(rows, shape.capacity, dtype=torch.int64)  # type: ignore[assignment]
        self._constants, self._batch = dict(inputs.constants), rows

    def clear(self) -> None:
        """An earlier call may have left numbers that are not finite, which a mask cannot hide."""
        layers = [self._cache.layers[number] for number in self._cache.used]
        for buffer in [each for layer in layers for each in (layer.keys, layer.values)]:
            buffer.zero_()

    def load(self, cache: Any, inputs: Inputs) -> int:
        """Take over from the stock cache. Returns the length at which this will be full."""
        length, mask, batch = length_of(cache), inputs.mask, len(inputs.tokens)
        self._batch, self._inputs = batch, self._tokens[:batch]
        self._inputs.copy_(inputs.tokens)
        self._positions.zero_()[..., :batch, :] = inputs.positions
        self._seen.fill_(length)
        for name, each in inputs.tensors.items():
            self._tensors[name].copy_(each)
        starts = None if mask is None else (mask == 0).sum(1)
        if self.shape.is_masked:
            self._mask.fill_(1)[:batch, : length + 1] = 1 if mask is None else mask
        for extent in self._extents.values():
            extent.load(length, starts, batch, drops=extent.capacity < self.shape.capacity)
        for number in self._cache.used:
            self._cache.layers[number].load(cache.layers[number], length)
        self._states.load(cache)
        ends = [each.dropped + each.capacity for each in self._extents.values()]
        return min(self.shape.capacity, *ends)

    def store(self, cache: Any, length: int) -> None:
        """Give the stock cache views of that many tokens, and the states as they are now."""
        self._states.store(cache)
        for number in self._cache.used:
            self._cache.layers[number].store(cache.layers[number], length)

    def replay(self, tokens: Tensor) -> Tensor:
        """The logits, until the next replay."""
        self._inputs.copy_(tokens)
        self.graph.replay()
        return self.graph.result[: self._batch]

    def capture(
        self,
        model: Any,
        cache: Any,
        capturer: Capturer,
        trials: list[Callable[[Callable[[], Tensor]], Any]],
        draws: bool,
        checks: bool,
    ) -> None:
        """After `load`. A trial run leaves only keys, which the real step will write again."""
        counters, tokens, device = self._counters.clone(), self._tokens.clone(), self._tokens.device

        def attempt(how: Callable[[Callable[[], Tensor]], Any], seed: int) -> Any:
            with throwaway_numbers(device, seed) if draws else nullcontext():
                # Autocast's copies of the weights would be freed under the graph, or go stale.
                torch.clear_autocast_cache()
                try:
                    return how(lambda: self._forward(model))
                finally:
                    torch.clear_autocast_cache()
                    self._counters.copy_(counters)
                    self._tokens.copy_(tokens)
                    self._states.load(cache)

        for trial in trials:
            attempt(trial, randbits(63))
        if checks:
            expected = attempt(lambda forward: forward(), seed := randbits(63))
            self._tokens.copy_(tokens == 0)  # a graph that has frozen its inputs must not pass
        self.graph = attempt(lambda forward: capturer.capture(forward, draws), randbits(63))
        if checks:
            self.graph.result.fill_(torch.nan)
            attempt(lambda _: self.graph.replay(), seed)
            _need_close(self.graph.result, expected)

    def _forward(self, model: Any) -> Tensor:
        self._cache.begin_step()
        changing = {"position_ids": self._positions, "attention_mask": self._mask}
        changing |= {"input_ids": self._tokens, CACHE: self._cache}  # type: ignore[dict-item]
        logits = model(**changing, **self._tensors, **self._constants, return_dict=True).logits
        self._counters.add_(1)
        return logits[:, -1]


def _need_close(replayed: Tensor, expected: Tensor) -> None:
    """Kernels that add in any order may differ in their last bits."""
    slack = 4 * torch.finfo(expected.dtype).eps * expected.nan_to_num(0, 0, 0).abs().max().item()
    if not torch.allclose(replayed, expected, rtol=0, atol=slack, equal_nan=True):
        raise Unknown("a replay of the graph gave other logits than the step that it captured")
