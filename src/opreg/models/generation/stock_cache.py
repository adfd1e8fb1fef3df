"""Read transformers' `DynamicCache`, which holds the keys and values between captured stretches."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from opreg.models.stock import Unknown

_DUMMY = getattr(cache_utils, "DummyLayer", None)  # for a layer that stores nothing
_KEYED = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
_LAYERS = *_KEYED, cache_utils.LinearAttentionLayer, _DUMMY


class LayerForm(NamedTuple):
    window: int | None
    keys: tuple[int, int, torch.dtype]  # heads, size and dtype
    values: tuple[int, int, torch.dtype]

    @property
    def token_bytes(self) -> int:
        return sum(heads * size * dtype.itemsize for heads, size, dtype in self[1:])  # type: ignore[misc]


def need_plain_cache(cache: Any) -> None:
    if type(cache) is not cache_utils.DynamicCache:
        raise Unknown(f"the cache is a {type(cache).__name__}, not a DynamicCache")
    if cache.offloading:
        raise Unknown("the cache is offloaded")
    for layer in cache.layers:
        if type(layer) not in _LAYERS:
            raise Unknown(f"the cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False) or window_of(layer) == 1:
            raise Unknown("a layer of the cache keeps more of the past than it needs")


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def has_keys(layer: Any) -> bool:
    return type(layer) in _KEYED and layer.keys is not None


def length_of(cache: Any) -> int:
    return next((layer.get_seq_length() for layer in cache.layers if has_keys(layer)), 0)


def forms_of(cache: Any, batch: int) -> tuple[LayerForm | None, ...]:
    """`None` for a layer that stores no keys."""
    need_plain_cache(cache)
    if not (length := length_of(cache)):
        raise Unknown("the model has stored no keys in its cache")
    return tuple(_form(it, batch, length) if has_keys(it) else None for it in cache.layers)


def _form(layer: Any, batch: int, length: int) -> LayerForm:
    window, parts = window_of(layer), (layer.keys, layer.values)
    held = length if window is None else min(length, window - 1)
    if any(each.dim() != 4 or each.shape[::2] != (batch, held) for each in parts):
        raise Unknown("the cache does not hold a key and a value for each token")
    return LayerForm(window, *[(each.shape[1], each.shape[3], each.dtype) for each in parts])


def windows_tell_masks(model: Any, forms: tuple[LayerForm | None, ...]) -> bool:
    """Whether each layer's mask is the causal one, cut to the window that its cache keeps."""
    config = model.config.get_text_config(decoder=True)
    if not getattr(config, "is_causal", True) or getattr(config, "attention_chunk_size", None):
        return False
    usual = cache_utils.DynamicCache(config=config).layers
    return all(form is None or form.window == window_of(it) for form, it in zip(forms, usual))
