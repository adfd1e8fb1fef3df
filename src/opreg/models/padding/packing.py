"""Which positions of a padded batch are computed, and their places in one packed row."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from opreg.models.attending import Attend, Mask, attend

Flags = NDArray[np.bool_]  # `[batch, length]`
# Of the count of tokens: cuBLAS takes ten times as long over a shape that it has not seen.
ROUND = 128


def read(planes: list[Tensor]) -> Any:
    """On the host, for one wait."""
    device = planes[0].device
    whole = planes[0][None] if len(planes) == 1 else torch.stack([it.to(device) for it in planes])
    return whole.cpu().numpy()


def send(device: torch.device, *parts: Any) -> list[Tensor]:
    """On the device, for one copy and no wait. Each is aligned, as kernels specialise on that."""
    spaced = [each for part in parts for each in (part, part[: len(part) % 2])]
    whole = torch.from_numpy(np.concatenate(spaced, dtype=np.int64))
    return [*whole.to(device, non_blocking=True).split([*map(len, spaced)])[::2]]


def filler_for(is_needed: Flags, first: list[int]) -> Any:
    """`first`, and enough more to round the count up, if the padding has as many."""
    unused = np.setdiff1d(np.flatnonzero(~is_needed), first, assume_unique=True)
    lack = -(is_needed.size - len(unused)) % ROUND
    return np.array([*first, *unused[: lack if lack < len(unused) else 0]], np.int64)


class Packing:
    """The keys of each row in turn, other positions that are needed, then filler from the padding.

    Filler is computed as if it saw no key, and thrown away.
    """

    def __init__(self, keys: Flags, others: Flags, filler: Any, device: torch.device) -> None:
        self.shape: Any = keys.shape
        lengths = keys.sum(1)
        places = np.concatenate((np.flatnonzero(keys), np.flatnonzero(others), filler))
        starts = np.concatenate(([0], lengths[lengths > 0].cumsum()))
        self.tokens, self.needed = len(places), len(places) - len(filler)
        self.starts, self.places, self.columns = send(
            device, starts, places, places % self.shape[1]
        )
        self.others_see_keys = bool(others.any() and (others & (keys.cumsum(1) > 0)).any())
        begins = keys[:, 0].sum() + (keys[:, 1:] > keys[:, :-1]).sum()
        self.has_holes = bool(begins >= len(starts))

    def pack(self, x: Tensor) -> Tensor:
        """`[batch, length, ...]` as `[1, tokens, ...]`, or `[batch * length, n]` as rows."""
        if x.shape[:2] != self.shape:
            return self.take(x)
        return self.take(x.flatten(0, 1))[None]

    def pack_gradient(self, grad: Tensor) -> Tensor:
        packed = self.pack(grad)
        packed.narrow(int(packed.dim() > 2), self.needed, self.tokens - self.needed).zero_()
        return packed

    def take(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.places.to(rows.device))

    def pack_positions(self, positions: Tensor | None) -> Tensor:
        if positions is None:
            return self.columns[None]
        places = self.columns if positions.shape[-2] == 1 else self.places
        return positions.flatten(-2).index_select(-1, places.to(positions.device)).unsqueeze(-2)

    def padded_shape(self, packed: Tensor) -> tuple[int, ...]:
        if packed.dim() == 2:
            return self.shape[0] * self.shape[1], packed.shape[1]
        return *self.shape, *packed.shape[2:]

    def spread(self, packed: Tensor, over: Tensor | None = None) -> Tensor:
        """Undoes `pack`. The other positions get zeros, or the values of `over`."""
        rows, places = packed if packed.dim() == 2 else packed[0], self.places.to(packed.device)
        if self.needed < self.tokens:
            rows, places = rows[: self.needed], places[: self.needed]
        shape = self.shape[0] * self.shape[1], *rows.shape[1:]
        if over is None:
            whole = rows.new_zeros(shape).index_copy_(0, places, rows)
        else:
            whole = over.reshape(shape).to(rows.dtype).index_copy(0, places, rows)
        return whole.view(self.padded_shape(packed))


class Spread(Mask):
    """For attention that `Spans` cannot do. It alone sees the padded batch, and the stock mask."""

    def __init__(self, packing: Packing, mask: Any) -> None:
        self.packing, self.mask = packing, mask

    def attend(
        self, stock: Attend, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, None]:
        q, k, v = (self.packing.spread(each.transpose(1, 2)).transpose(1, 2) for each in (q, k, v))
        return self.packing.pack(attend(stock, module, q, k, v, self.mask, **options)[0]), None
