"""The states of a hybrid model's linear layers, which transformers updates in place."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from opreg.models.stock import Unknown

Form = tuple[tuple[int, torch.Size, torch.dtype], ...]  # each state's layer, and a row of it
_NAMES = "conv_states", "recurrent_states"


def form_of(cache: Any, batch: int) -> Form:
    states = [(number, each) for number, it in _layers(cache).items() for each in _states(it)]
    if any(len(each) != batch for _, each in states):
        raise Unknown("the cache does not hold a state for each row")
    return tuple((number, each.shape[1:], each.dtype) for number, each in states)


class States:
    """Copies of a cache's linear layers, for more rows."""

    def __init__(self, cache: Any, rows: int) -> None:
        self.layers = {number: _twin(each, rows) for number, each in _layers(cache).items()}
        self._own = _tensors(self.layers)

    def load(self, cache: Any) -> None:
        if any(now is not was for now, was in zip(_tensors(self.layers), self._own, strict=True)):
            raise Unknown("its forward replaces a state in the cache")
        for own, stock in self._pairs(cache):
            own.copy_(stock)

    def store(self, cache: Any) -> None:
        for own, stock in self._pairs(cache):
            stock.copy_(own)

    def _pairs(self, cache: Any) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._own, _tensors(_layers(cache)), strict=True)
        return [(own[: len(stock)] if own.dim() else own, stock) for own, stock in pairs]


def _layers(cache: Any) -> dict[int, Any]:
    return {
        number: it for number, it in enumerate(cache.layers) if type(it) is LinearAttentionLayer
    }


def _states(layer: Any) -> list[Tensor]:
    return [each for name in _NAMES for each in getattr(layer, name).values() if each is not None]


def _tensors(layers: dict[int, Any]) -> list[Tensor]:
    """With the count of tokens, which newer releases keep."""
    counts = [each for it in layers.values() for each in vars(it).values() if type(each) is Tensor]
    return [*(each for layer in layers.values() for each in _states(layer)), *counts]


def _twin(layer: Any, rows: int) -> Any:
    wider = {id(each): each.new_zeros(rows, *each.shape[1:]) for each in _states(layer)}
    return copy.deepcopy(layer, wider)  # which takes those for the states' copies
