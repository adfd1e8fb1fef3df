"""Valid subscripts, for a recorded call that is rebuilt."""

from __future__ import annotations

from math import prod
from types import SimpleNamespace

import torch
from torch import Tensor

from opreg.core.tensors import tensors_in
from opreg.core.values import own, spread


def fill_subscript(indices: list[Tensor | None], a: SimpleNamespace) -> None:
    """Picks distinct elements where it can, since a write to one twice has no one result."""
    dim, picks = 0, []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            _fill_mask(index, a, dims_after=a.input.dim() - dim - index.dim())
            dim += index.dim()
            continue
        if index is not None:
            picks.append((own(index), a.input.shape[dim]))
        dim += 1
    for shape in dict.fromkeys(index.shape for index, _ in picks):
        alike = [(index, size) for index, size in picks if index.shape == shape]
        places = spread(prod(shape), prod(size for _, size in alike), alike[0][0]).view(shape)
        for index, size in alike:
            index.copy_(places % size)
            places = places // size


def _fill_mask(mask: Tensor, a: SimpleNamespace, dims_after: int) -> None:
    """As many are true as there are values to write, or else half."""
    bits, values = own(mask), vars(a).get("values")
    if values is not None and values.dim() > dims_after and values.shape[-dims_after - 1] != 1:
        count = values.shape[-dims_after - 1] * bits.numel() // mask.numel()
    else:
        count = (bits.numel() + 1) // 2 if len(tensors_in(a.indices)) == 1 else 1
    bits.copy_((spread(bits.numel(), bits.numel(), bits) < count).view(bits.shape))
