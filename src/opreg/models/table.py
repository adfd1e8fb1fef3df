"""The cosines and sines of the rotary embedding, which generation computes anew for each token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import is_transforming
from opreg.models.swap import Swap

# The others change their frequencies as the sequence grows.
_FIXED = ("default", "linear", "llama3", "yarn")


class Table(Swap):
    does = "cos and sin, in fewer launches"

    def why_not(self, module: Any) -> str | None:
        if module.rope_type not in _FIXED:
            return f"its rope_type is {module.rope_type!r}, not one of {', '.join(_FIXED)}"
        return None

    def forward(self, module: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = module.inv_freq
        if (
            module.rope_type not in _FIXED
            or not type(frequencies) is type(position_ids) is Tensor
            or position_ids.is_floating_point()
            or frequencies.requires_grad
            or is_transforming()
        ):
            return self.stock.forward(module, x, position_ids)
        twice = frequencies.to(x.device, torch.float32).expand(2, -1)
        angles = (position_ids[..., None, None] * twice).flatten(-2)
        scale = module.attention_scaling
        if scale != 1:
            return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)
        cos, sin = torch.empty_like(angles, dtype=x.dtype), torch.empty_like(angles, dtype=x.dtype)
        return torch.cos(angles, out=cos), torch.sin(angles, out=sin)
