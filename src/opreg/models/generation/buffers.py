"""The cache that the model is given in a captured step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from opreg.blocks.references import matmul_dtype
from opreg.core.torch_private import children_of
from opreg.models.generation import layers
from opreg.models.generation.cache import Slots
from opreg.models.generation.layers_linear import folded
from opreg.models.generation.stock_cache import LayerForm
from opreg.models.linear import linear_of
from opreg.models.stand_in import CallableStandIn, StandIn


class Extent:
    """What the layers with one window share. With less room than tokens, they drop the oldest."""

    def __init__(self, window: int | None, capacity: int, slot: Tensor, lengths: Tensor) -> None:
        self.window, self.capacity, self.slot, self.lengths = window, capacity, slot, lengths
        self.starts = torch.zeros_like(lengths)
        self.dropped = 0  # tokens before the first slot

    def load(self, length: int, starts: Tensor | None, batch: int, drops: bool) -> None:
        """For the step after `length` tokens. The rows past the batch see only their new keys."""
        self.dropped = length - self.held(length) if drops else 0
        slot = length - self.dropped
        self.slot.fill_(slot)
        self.lengths.fill_(slot + 1)
        self.starts[batch:] = slot
        self.starts[:batch] = -self.dropped if starts is None else starts - self.dropped

    def held(self, length: int) -> int:
        """How many of that many tokens transformers' cache would hold."""
        return length if self.window is None else min(length, self.window - 1)


class StepLayer(CacheLayerMixin):  # type: ignore[misc]
    is_compileable = True  # so that transformers makes masks without reading the device
    keys: Any
    values: Any

    def __init__(self, extent: Extent, seen: Tensor) -> None:
        super().__init__()
        self.extent, self._seen = extent, seen
        self.is_sliding, self.is_initialized = extent.window is not None, True
        self.is_updated = False  # in this step

    def load(self, stock: Any, length: int) -> None:
        """The stock layer then has views of the buffers, so its own memory is freed at once."""
        for name in ("keys", "values"):
            source, buffer = getattr(stock, name), getattr(self, name)
            if buffer is None:
                shape = len(self.extent.lengths), source.shape[1], self.extent.capacity
                setattr(self, name, buffer := source.new_zeros(*shape, source.shape[3]))
            view = self._view(buffer, len(source), length)
            slides = source.untyped_storage().data_ptr() == buffer.data_ptr()
            setattr(stock, name, view.copy_(source.clone() if slides else source))

    def store(self, stock: Any, length: int) -> None:
        batch = len(stock.keys)
        stock.keys, stock.values = (
            self._view(it, batch, length) for it in (self.keys, self.values)
        )
        if self.is_sliding:
            stock.cumulative_length = length

    def _view(self, buffer: Tensor, batch: int, length: int) -> Tensor:
        end = length - self.extent.dropped
        return buffer[:batch, :, end - self.extent.held(length) : end]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.is_updated = True
        self.keys.index_copy_(2, self.extent.slot, keys.to(self.keys.dtype))
        self.values.index_copy_(2, self.extent.slot, values.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        """A tensor, so that code which branches on it shows as reading the device."""
        return self._seen + 1 if self.is_updated else self._seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.extent.capacity, 0

    def get_max_length(self) -> int:
        return self.extent.capacity

    def lazy_initialization(self, *_: Any) -> None:
        """`load` does that."""


class StepCache(Cache):  # type: ignore[misc]
    def __init__(
        self,
        forms: Sequence[LayerForm | None],
        extents: dict[int | None, Extent],
        seen: Tensor,
        arrivals: Tensor | None,
    ) -> None:
        """With `arrivals`, the extents tell all that a mask would."""
        unused = next(iter(extents.values()))
        super().__init__([StepLayer(extents[it.window] if it else unused, seen) for it in forms])
        self.used = [number for number, form in enumerate(forms) if form]
        self._arrivals = arrivals
        self._latest: Any = None

    def begin_step(self) -> None:
        for number in self.used:
            self.layers[number].is_updated = False

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._latest = self.layers[layer_idx]
        return self._latest.update(keys, values)

    def extent_of(self, keys: Tensor) -> Extent:
        """A layer may attend to an earlier one's keys, or to keys that it made from a latent."""
        used = (self.layers[number] for number in self.used)
        return next((layer for layer in used if layer.keys is keys), self._latest).extent

    def fused_step(self, module: Any, x: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
        """What a recognised decoder layer gives for these arguments."""
        attention, slots = module.self_attn, None
        number = getattr(attention, "layer_idx", None)
        if self._arrivals is not None and number in self.used:
            keys, values, its = (layer := self.layers[number]).keys, layer.values, layer.extent
            slots = Slots(keys, values, its.starts, its.lengths, its.window, self._arrivals)

        def own_attention(normed: Tensor) -> Tensor:
            return attention(hidden_states=normed, **kwargs)[0]

        result = layers.step(module, x, kwargs.get("position_embeddings"), slots, own_attention)
        if slots is not None and result is not None:
            layer.is_updated = True
        return result

    def with_fused_head(self, model: Any) -> Any:
        """A stand-in that does not cast the whole head for each token, as autocast would."""
        head: Any = children_of(model).get("lm_head")
        linear = None if head is None else linear_of(head)
        if linear is None or matmul_dtype(linear.weight) is linear.weight.dtype:
            return model

        def project(x: Tensor) -> Tensor:
            narrow = x.to(matmul_dtype(x))
            both = folded(narrow, [linear], None) if x.shape[1:-1] == (1,) else None
            return head(x) if both is None else both[0]

        stand_in: Any = StandIn(model)
        stand_in.lm_head = CallableStandIn(head, project)
        return stand_in
