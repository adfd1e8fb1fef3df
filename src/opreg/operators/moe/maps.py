"""The maps between slots and rows, which the steps of an MoE layer share.

A *slot* is one of a token's top-k choices. `slots[token, k]` is the row that it was sorted to, and
`sources[row]` is the slot, counted flat, that the row came from.
"""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch import Tensor

from opreg.blocks.references import (
    need_one_device,
    need_tensor,
    rows_or_zeros,
)
from opreg.blocks.row_tiles import (
    at,
    band_rows,
    down,
    need_dense,
)
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.plan import Decline, TensorSpec
from opreg.core.values import Rule, spread

CLEARED_ROWS = tl.constexpr(32)  # that one task looks at
MAX_UNROLLED = 8  # slots


def check_maps(op: str, data: Tensor, slots: Tensor, sources: Tensor) -> None:
    need_tensor(op, "routing.slots", slots, ("tokens", "top_k"), (torch.int32,))
    need_tensor(op, "routing.order", sources, ("rows",), (torch.int32,))
    need_one_device(op, input=data, slots=slots, order=sources)


def filling(slots: Tensor, sources: Tensor) -> Tensor:
    """Each row's flat slot, or -1 if no slot points to it."""
    pointed_to = rows_or_zeros(slots.reshape(-1, 1) + 1, sources).squeeze(1) - 1
    rows = torch.arange(sources.shape[0], device=sources.device)
    return torch.where(pointed_to == rows, sources, -1)


# fmt: off
@jit
def clear_unfilled(
    out: tl.tensor, slots: tl.tensor, sources: tl.tensor,
    task: tl.tensor, rows: tl.tensor, slot_count: tl.tensor, width: tl.tensor,
    VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """Zero those of the task's rows that no slot points to."""
    COLUMNS: tl.constexpr = 16 * VEC
    row = band_rows(task, CLEARED_ROWS)
    source = tl.load(sources + row, row < rows.to(tl.int32), -1)
    claimed = tl.load(slots + source, (source >= 0) & (source < slot_count.to(tl.int32)), -1)
    unfilled = (claimed != row) & (row < rows.to(tl.int32))
    if tl.max(unfilled.to(tl.int32)) > 0:
        zeros = tl.zeros([CLEARED_ROWS, COLUMNS], out.dtype.element_ty)
        for start in range(0, width.to(tl.int32) * VEC, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            inside = column < width.to(tl.int32) * VEC
            tl.store(at(out, row, width, column, VEC, WIDE), zeros, down(unfilled) & inside)
# fmt: on


def clearing_tasks(rows: int) -> int:
    return cdiv(rows, CLEARED_ROWS.value)


def need_maps(
    slots: TensorSpec, sources: TensorSpec, tokens: int | None = None, rows: int | None = None
) -> None:
    need_dense(slots, 2, (torch.int32,))
    need_dense(sources, 1, (torch.int32,))
    if tokens not in (None, slots.shape[0]) or rows not in (None, sources.shape[0]):
        raise Decline("the routing is for another number of tokens or rows")


def _slots(slots: Tensor, a: SimpleNamespace) -> None:
    """Each slot has a row of its own, or is unrouted if there are too few."""
    rows = a.sources.numel()
    chosen = spread(slots.numel(), max(slots.numel(), rows), slots)
    slots.copy_(chosen.where(chosen < rows, -1).view(slots.shape))


def _sources(sources: Tensor, a: SimpleNamespace) -> None:
    rows = a.slots.flatten().long()
    routed = (rows >= 0).nonzero().flatten()
    sources.fill_(-1)[rows[routed]] = routed.to(sources.dtype)


VALID_MAPS: dict[str, Rule] = {"slots": _slots, "sources": _sources}


# For samples. Tokens, top-k, experts and hidden size.
LAYERS = [(4096, 8, 256, 7168), (8192, 8, 128, 2048), (3001, 4, 32, 2880), (16384, 2, 8, 4096)]
TUNED = [(4, 64, 384), (6, 64, 1536), (8, 64, 6144), (2, 64, 3584), (4, 64, 1531)]
SMALL = [(4, 8, 128, 512)]


def choices(tokens: int, topk: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts).topk(topk).indices


def random_maps(tokens: int, topk: int, experts: int) -> tuple[Tensor, Tensor]:
    """Each slot's row, and each row's slot."""
    order = choices(tokens, topk, experts).flatten().argsort(stable=True)
    return order.argsort().view(tokens, topk).int(), order.int()
