"""Gated experts for a few tokens in 16 bits, on the loop of `blocks/thin.py`.

Nothing is sorted. Neighbouring programs read the same rows for other slots, so an expert that slots
share comes from the cache. Each step rounds where the grouped experts' does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opreg.blocks import thin
from opreg.blocks.activations import activation_named
from opreg.blocks.division import divide, magic
from opreg.blocks.ordered import as_stored
from opreg.blocks.sizes import for_any_size, whole_runs
from opreg.blocks.thin import RUN, gated, in_halves, products
from opreg.core.chain import wait
from opreg.core.geometry import cdiv, is_aligned, next_power_of_two
from opreg.core.language import tl
from opreg.core.launching import launch
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, Config, Decline, Launch, TensorSpec

MOST_SLOTS, MOST_WARPS = 16, 8  # of a token
MOST_DEPTH = 256  # of one warp's step; with more, few experts leave the cores too few warps
FEW_TOKENS = 16
FEW_ELEMENTS = 2**26  # of `down`; a card reads their experts while the host would launch the steps
SETTINGS = thin.SETTINGS | {
    "DOWN_COLUMNS": thin.SETTINGS["COLUMNS"],
    "DOWN_DEPTH": thin.SETTINGS["DEPTH"],  # of all a token's experts together
    "down_stages": thin.SETTINGS["num_stages"],
}


def is_few(ids: Sequence[int], down: Sequence[int]) -> bool:
    """Whether, for these shapes, reading an expert for each slot is quicker than sorting them."""
    (tokens, top_k), (experts, hidden, inner) = ids, down
    slots = tokens * top_k
    return slots <= experts or (tokens <= FEW_TOKENS and slots * hidden * inner <= FEW_ELEMENTS)


# fmt: off
@for_any_size
def thin_experts_up_kernel(
    x: tl.tensor, ids: tl.tensor, gate_up: tl.tensor, out: tl.tensor,
    experts: int, width: int, depth: int, x_pitch: int, slots: int, multiplier: int, code: int,
    topk: int, topk_multiplier: int, topk_code: int, lead: int,
    ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    band = divide(tl.program_id(0), slots, multiplier, code, False, False)
    slot, row, depth = tl.program_id(0) - band * slots, tl.arange(0, 1), whole_runs(depth, RUN)
    token = divide(slot, topk, topk_multiplier, topk_code, False, False)
    column, is_up = in_halves(band, COLUMNS)
    if lead is not None:
        wait()
    expert = tl.load(ids + slot).to(tl.int64)
    length = tl.where((expert >= 0) & (expert < experts), depth, 0)
    column = (2 * expert + is_up.to(tl.int32)) * width + tl.minimum(column, width - 1)
    weights = gate_up + column * depth
    x += (token + row) * whole_runs(x_pitch, RUN)
    both = products(x, row == 0, weights, None, length, lead, DTYPE, DEPTH, SPLIT)
    column = band * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[:, None]
    result = gated(as_stored(both, DTYPE, True), ACTIVATION)
    tl.store(out + (slot * width + column), result.to(DTYPE), column < width)


@for_any_size
def thin_experts_down_kernel(
    x: tl.tensor, ids: tl.tensor, shares: tl.tensor, down: tl.tensor, residual: tl.tensor,
    out: tl.tensor, experts: int, width: int, depth: int, topk: int,
    tokens: int, multiplier: int, code: int, lead: int,
    SLOTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
) -> None:
    """A warp for each of a token's experts."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    band = divide(tl.program_id(0), tokens, multiplier, code, False, False)
    token, depth = tl.program_id(0) - band * tokens, whole_runs(depth, RUN)
    rank, column = tl.arange(0, SLOTS)[:, None], band * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot, place = token * topk + rank, token * width + column
    # The ids may be read ahead of the wait: the first launch has waited for them, and only then let
    # this one start. A core's own cache may be older, though.
    expert = tl.load(ids + slot, rank < topk, -1, volatile=True).to(tl.int64)
    routed = (expert >= 0) & (expert < experts)
    weights = down + (expert * width + tl.minimum(column, width - 1)) * depth
    if lead is not None:
        wait()
    share = tl.load(shares + slot, routed, 0.0)
    if residual is not None:
        before = tl.load(residual + place, column < width)
    x += slot * depth
    rows = products(x, routed, weights, routed, depth, lead, DTYPE, DEPTH, SPLIT)
    terms = as_stored(tl.reshape(rows, [SLOTS, COLUMNS]), DTYPE, True) * share.to(tl.float32)
    total = tl.zeros([1, COLUMNS], tl.float32)
    for k in tl.static_range(SLOTS):  # first to last, as `moe_unpermute` adds them
        total += tl.sum(tl.where(rank == k, terms, 0.0), 0, keep_dims=True)
    if residual is not None:
        total = as_stored(total, DTYPE, True) + before.to(tl.float32)
    tl.store(out + place, total.to(DTYPE), column < width)
# fmt: on


class Experts(NamedTuple):
    x: TensorSpec
    ids: TensorSpec
    shares: TensorSpec
    gate_up: TensorSpec
    down: TensorSpec
    activation: str
    residual: TensorSpec | None = None

    def need_thin(self, target: Target) -> None:
        """Their shapes match already, and all but `x` are dense."""
        thin.need_rows(target, self.x, self.down.dtype)
        (tokens, topk), (_, hidden, inner) = self.ids.shape, self.down.shape
        if not all([is_aligned(each, RUN.value, inner) for each in (self.gate_up, self.down)]):
            raise Decline("the experts' rows are unaligned")
        if topk > MOST_SLOTS or tokens * topk * max(hidden, inner) >= INT32_LIMIT:
            raise Decline("there are too many slots")

    def launches(
        self, target: Target, config: Config, gated: TensorSpec, out: TensorSpec
    ) -> tuple[Launch, Launch]:
        """`gated` is scratch: a row for each slot."""
        x, ids, shares, gate_up, weights, activation, residual = self
        (tokens, topk), (experts, hidden, inner) = ids.shape, weights.shape
        first = launch(
            thin_experts_up_kernel,
            tokens * topk * cdiv(inner, config["COLUMNS"] // 2),
            *(x, ids, gate_up, gated, experts, inner, hidden, x.strides[0]),
            *(*magic(tokens * topk), *magic(topk)),
            ACTIVATION=activation_named(activation)[0],
            **thin.streaming(target, config, 1, not target.invariant),
        )
        slots = next_power_of_two(topk)
        down = {
            **config,
            "COLUMNS": config["DOWN_COLUMNS"],
            "DEPTH": min(max(thin.LEAST_DEPTH, config["DOWN_DEPTH"] // slots), MOST_DEPTH),
            "num_stages": config["down_stages"],
        }
        second = launch(
            thin_experts_down_kernel,
            tokens * cdiv(hidden, down["COLUMNS"]),
            *(gated, ids, shares, weights, residual, out, experts, hidden, inner, topk),
            *magic(tokens),
            SLOTS=slots,
            **thin.streaming(target, down, 1, False) | {"num_warps": min(slots, MOST_WARPS)},
        )
        return first, second
