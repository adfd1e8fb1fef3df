"""What stands for the attention mask in a step whose cache knows which keys each row sees."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg import fused
from opreg.core.torch_private import as_plain_tensors
from opreg.models.attending import Attend, Mask
from opreg.models.generation.buffers import StepCache
from opreg.models.generation.terms import step_terms
from opreg.models.stock import Unknown

_HARMLESS = Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.dim  # type: ignore[attr-defined]


class NoMask(Tensor, Mask):
    """transformers hands a mask of four dims to the layers as it is. This one cannot be read."""

    cache: StepCache

    @staticmethod
    def of(cache: StepCache) -> NoMask:
        mask = torch.empty(0, 1, 1, 0, dtype=torch.bool, device="meta").as_subclass(NoMask)
        mask.cache = cache
        return mask

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _HARMLESS:
            raise Unknown("the model reads its mask")
        with as_plain_tensors():
            return function(*args)

    def attend(
        self, stock: Attend, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, None]:
        extent = self.cache.extent_of(k)
        terms = step_terms(stock, module, options, extent.window)
        if terms is None or (q.shape[2], k.shape[2]) != (1, extent.capacity):
            raise Unknown("its attention needs a mask")
        terms |= {"key_starts": extent.starts, "key_lengths": extent.lengths}
        return fused.attention(q, k, v, **terms).transpose(1, 2).contiguous(), None
