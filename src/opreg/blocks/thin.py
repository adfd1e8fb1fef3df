"""The product of a few rows with a weight, which takes as long as reading the weight does.

A program streams whole rows of the weight, so nothing is added up between programs. In a chain of
such kernels, each starts while the one before it ends, and fetches its first weights meanwhile.
Rows hold 16-bit floats, and are dense and aligned.
"""

from __future__ import annotations

from typing import Any

import torch

from opreg.blocks.prefetch import prefetch_each
from opreg.core.chain import signal_if, wait
from opreg.core.geometry import cdiv, is_aligned
from opreg.core.language import jit, tl
from opreg.core.op import WARPS, Target, powers_of_two
from opreg.core.plan import Config, Decline, TensorSpec

_RUN = 8  # elements that are aligned together
RUN = tl.constexpr(_RUN)
LEAST_DEPTH = 16  # of a product of tiles
PIECE = (16, 8)  # the weights and rows that a warp multiplies at once

SETTINGS = {
    "COLUMNS": powers_of_two(2, 256),
    "DEPTH": powers_of_two(LEAST_DEPTH, 4096),
    "num_warps": WARPS,
    "num_stages": range(1, 13),
    "SPLIT": (1, 2, 4, 8),
    "lead": range(2**16 + 1),
}
FETCHING = SETTINGS | {"ahead": range(0, 2**16 + 1, _RUN)}


def need_rows(target: Target, x: TensorSpec, dtype: torch.dtype) -> None:
    """For a product of the matrix `x` in `dtype`."""
    if target.device.limits.has_few_cores:
        raise Decline("the chip has few cores")
    if dtype not in (torch.float16, torch.bfloat16):
        raise Decline("the product is not in fp16 or bf16")
    depth, (pitch, step) = x.shape[1], x.strides
    if not depth or step != 1 or not is_aligned(x, RUN.value, depth, pitch):
        raise Decline("the rows are empty, strided or unaligned")


def starts_early(target: Target, config: Config) -> bool:
    return target.device.looks_ahead and config["lead"] > 0


def streaming(target: Target, config: Config, rows: int, may_split: bool) -> dict[str, Any]:
    """The arguments of `products`, and the options of a launch, that a config gives."""
    split = min(config["SPLIT"], config["DEPTH"] // LEAST_DEPTH) if may_split else 1
    # With no sum to share, a warp that has no piece of the result would repeat another's work.
    # That pays only where nothing is loaded ahead, as all warps then share the loads.
    pieces = cdiv(config["COLUMNS"], PIECE[0]) * cdiv(rows, PIECE[1])
    uses_all = split > 1 or config["num_stages"] == 1
    is_early = starts_early(target, config)
    return {
        "lead": config["lead"] if is_early else None,
        "COLUMNS": config["COLUMNS"],
        "DEPTH": config["DEPTH"] // split,
        "SPLIT": split,
        "num_warps": config["num_warps"] if uses_all else min(config["num_warps"], pieces),
        "num_stages": config["num_stages"],
        **({"launch_pdl": True} if is_early else {}),
    }


def fetching(
    target: Target, config: Config, rows: int, depth: int, may_split: bool
) -> dict[str, Any]:
    """`streaming`, with a tile's rows and the arguments of `fetch_and_wait`."""
    shared = streaming(target, config, rows, may_split)
    ahead = None if shared["lead"] is None else min(config["ahead"], depth)
    return shared | {"ahead": ahead, "ROWS": rows, "WARPS": shared["num_warps"]}


# fmt: off
@jit
def fetch_and_wait(weights: tl.tensor, ahead: int, WARPS: tl.constexpr) -> None:
    """The fetch only hints to the cache, so the kernel before may even write the weights."""
    if ahead is not None:
        prefetch_each(weights, ahead, WARPS)
        wait()


@jit
def products(
    x: tl.tensor, x_live: tl.tensor, weights: tl.tensor, live: tl.tensor, depth: int, lead: int,
    DTYPE: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
    norm: tl.tensor = None, scale: tl.tensor = None, offset: tl.tensor = None,
) -> tl.tensor:
    """Of each row of weights with each row of `x`, given as pointers: `[weights, x]` in fp32.

    `SPLIT` warps take turns along the rows. Only with one is the order that of the other matmuls,
    and then the pointers may have a leading dim for a batch. With a `norm`, `x` is read `normed`.
    `live` may be `None`: masks cost more than reading a row twice.
    """
    x, x_live = tl.expand_dims(x, -1), tl.expand_dims(x_live, -1)
    weights = tl.expand_dims(weights, -1)
    lanes = tl.arange(0, DEPTH)[None, :]
    if SPLIT > 1:
        lanes = tl.arange(0, SPLIT)[:, None, None] * DEPTH + lanes[None, :, :]
        total = tl.zeros([SPLIT, weights.shape[0], x.shape[0]], tl.float32)
    elif len(x.shape) == 3:
        total = tl.zeros([x.shape[0], weights.shape[1], x.shape[1]], tl.float32)
    else:
        total = tl.zeros([weights.shape[0], x.shape[0]], tl.float32)
    for start in range(0, depth, SPLIT * DEPTH):
        inside = lanes < depth - start
        wanted = inside if live is None else tl.expand_dims(live, -1) & inside
        tile = tl.load(weights + lanes + start, wanted, 0.0)
        rows = tl.load(x + lanes + start, x_live & inside, 0.0)
        if norm is not None:
            rows = normed(rows, scale, tl.load(norm + lanes + start, inside, 0.0), offset)
        tile, rows = tile.to(DTYPE), rows.to(DTYPE)
        if len(rows.shape) == 3:
            total = tl.dot(tile, tl.permute(rows, [0, 2, 1]), total)
        else:
            total = tl.dot(tile, tl.trans(rows), total)
        if lead is not None:
            signal_if(depth - start <= lead)
    if SPLIT > 1:
        return tl.sum(total, 0)
    else:
        return total


@jit
def normed(x: tl.tensor, scale: tl.tensor, weight: tl.tensor, offset: float) -> tl.tensor:
    """In fp32, in the order of `fused.rms_norm`."""
    return x.to(tl.float32) * scale * (weight.to(tl.float32) + offset)


@jit
def in_halves(band: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The columns of a tile that holds gates and then their ups, and which are the ups."""
    lanes = tl.arange(0, COLUMNS)
    return band * (COLUMNS // 2) + (lanes & (COLUMNS // 2 - 1)), lanes >= COLUMNS // 2


@jit
def gated(both: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Of a result whose columns lie `in_halves`."""
    halves = tl.reshape(both, [2, both.shape[0] // 2, both.shape[1]])
    gate, up = tl.split(tl.permute(halves, [1, 2, 0]))
    return ACTIVATION(gate) * up
# fmt: on
