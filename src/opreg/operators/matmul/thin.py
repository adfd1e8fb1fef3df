"""A linear layer on a few rows, which takes as long as reading its weights does.

A program streams whole rows of the weights, so nothing is added up between programs. In a chain of
these, each starts while the one before it ends, and fetches its first weights meanwhile.
"""

from __future__ import annotations

import torch

from opreg.blocks.prefetch import prefetch_rows
from opreg.blocks.sizes import for_any_size, whole_runs
from opreg.core.chain import signal_if, wait
from opreg.core.flags import flags
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.launching import launch
from opreg.core.op import FLAG, Target
from opreg.core.plan import Launch
from opreg.operators.matmul.operands import LEAST_SIDE
from opreg.operators.matmul.tiled import Product
from opreg.operators.matmul.tiles import multiply, scaled, with_bias

RUN = tl.constexpr(8)
# The most rows of each class. With 16, reading `x` again for every few columns begins to cost.
CLASSES = {"thin_8": 8, "thin_8_short": 8, "thin_16": 16, "thin_16_wide": 16}
WIDE = 8192  # columns, from which a program can take more of them and still leave no core idle
SHORT = 2048  # weights in a row, up to which programs end so soon that more must run at once

SETTINGS = {
    "SPLIT": (1, 2, 4, 8),
    "fixed_order": FLAG,
    "ahead": range(0, 2**16 + 1, RUN.value),
    "lead": range(2**16 + 1),
}


# fmt: off
@for_any_size
def thin_matmul_kernel(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor, alpha: float, beta: float,
    height: int, width: int, depth: int, x_pitch: int, pitch: int,
    bias_pitch: int, bias_step: int, out_pitch: int, out_step: int, ahead: int, lead: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
    FIXED: tl.constexpr,
) -> None:
    first = tl.program_id(0) * COLUMNS
    if ahead is not None:
        # Only a hint to the cache, so it is right even if the kernel before writes the weights.
        prefetch_rows(weights + first * pitch, tl.minimum(width - first, COLUMNS), pitch, ahead)
        wait()
    row, column = tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    total = products(
        x + row * whole_runs(x_pitch, RUN), row < height,
        weights + column * whole_runs(pitch, RUN), column < width,
        whole_runs(depth, RUN), lead, DEPTH, SPLIT,
    )
    result = scaled(total, alpha, out.dtype.element_ty, FIXED)
    row, column = row[None, :], column[:, None]
    inside = (row < height) & (column < width)
    if bias is not None:
        term = tl.load(bias + (row * bias_pitch + column * bias_step), inside)
        result = with_bias(result, term, beta)
    tl.store(out + (row * out_pitch + column * out_step), result.to(out.dtype.element_ty), inside)


@jit
def products(
    x: tl.tensor, x_live: tl.tensor, weights: tl.tensor, live: tl.tensor, depth: int, lead: int,
    DEPTH: tl.constexpr, SPLIT: tl.constexpr,
) -> tl.tensor:
    """Of each row of weights with each row of `x`, given as pointers: `[weights, x]` in fp32.

    `SPLIT` warps take turns along the rows. Only with one is the order that of the other kernels.
    """
    lanes = tl.arange(0, DEPTH)[None, :]
    if SPLIT > 1:
        lanes = tl.arange(0, SPLIT)[:, None, None] * DEPTH + lanes[None, :, :]
        total = tl.zeros([SPLIT, weights.shape[0], x.shape[0]], tl.float32)
    else:
        total = tl.zeros([weights.shape[0], x.shape[0]], tl.float32)
    for start in range(0, depth, SPLIT * DEPTH):
        inside = lanes < depth - start
        tile = tl.load(weights[:, None] + lanes + start, live[:, None] & inside, 0.0)
        rows = tl.load(x[:, None] + lanes + start, x_live[:, None] & inside, 0.0)
        if SPLIT > 1:
            total = multiply(tile, tl.permute(rows, [0, 2, 1]), total, False)
        else:
            total = multiply(tile, tl.trans(rows), total, False)
        if lead is not None:
            signal_if(depth - start <= lead)
    if SPLIT > 1:
        return tl.sum(total, 0)
    else:
        return total
# fmt: on


def class_of(product: Product) -> str | None:
    """`None` unless it is a linear layer of ordinary proportions on a few aligned 16-bit rows."""
    a, b = product.a, product.b
    if product.batches > 1 or a.flipped or not b.flipped or not a.run == b.run == RUN.value:
        return None
    # One program reads a whole row of weights. Short ones do not repay its start, and a few very
    # long ones would leave the chip idle.
    least = 1024 if product.height <= 8 else 2048
    if product.height > 16 or not least <= product.depth <= max(4096, 6 * product.width):
        return None
    if product.height > 8:
        return "thin_16_wide" if product.width >= WIDE else "thin_16"
    return "thin_8_short" if product.width >= WIDE and product.depth <= SHORT else "thin_8"


def _may_split(dtype: torch.dtype) -> bool:
    return flags().splits_bf16 if dtype == torch.bfloat16 else flags().splits_fp16


def thin_launch(target: Target, shape_class: str, product: Product) -> Launch:
    a, b, bias, out = product.a, product.b, product.bias, product.out
    config = target.config(shape_class)
    is_fixed = target.invariant or config["fixed_order"] or not _may_split(a.tensor.dtype)
    split = 1 if is_fixed else min(config["SPLIT"], config["DEPTH"] // LEAST_SIDE)
    is_early = target.device.looks_ahead and config["lead"] > 0
    return launch(
        thin_matmul_kernel,
        cdiv(product.width, config["COLUMNS"]),
        *(a.tensor, b.tensor, bias and bias.tensor, out.tensor, product.alpha, product.beta),
        *(product.height, product.width, product.depth, a.pitch, b.pitch),
        *(bias and bias.pitch, bias and bias.step, out.pitch, out.step),
        ahead=min(config["ahead"], product.depth) if is_early else None,
        lead=config["lead"] if is_early else None,
        ROWS=CLASSES[shape_class],
        COLUMNS=config["COLUMNS"],
        DEPTH=config["DEPTH"] // split,
        SPLIT=split,
        FIXED=target.invariant,
        num_warps=config["num_warps"],
        num_stages=config["num_stages"],
        **({"launch_pdl": True} if is_early else {}),
    )
