"""A linear layer on a few rows, as `mm` and `addmm` bring it. `blocks/thin.py` has the loop."""

from __future__ import annotations

import torch

from opreg.blocks import thin
from opreg.blocks.sizes import for_any_size, whole_runs
from opreg.blocks.thin import RUN, fetch_and_wait, products
from opreg.core.flags import flags
from opreg.core.geometry import cdiv
from opreg.core.language import tl
from opreg.core.launching import launch
from opreg.core.op import FLAG, Target
from opreg.core.plan import Launch
from opreg.operators.matmul.tiled import Product
from opreg.operators.matmul.tiles import scaled, with_bias

# The most rows of each class. With 16, reading `x` again for every few columns begins to cost.
CLASSES = {"thin_1": 1, "thin_8": 8, "thin_8_short": 8, "thin_16": 16, "thin_16_wide": 16}
WIDE = 8192  # columns, from which a program can take more of them and still leave no core idle
SHORT = 2048  # weights in a row, up to which programs end so soon that more must run at once

SETTINGS = thin.FETCHING | {"fixed_order": FLAG}


# fmt: off
@for_any_size
def thin_matmul_kernel(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor, alpha: float, beta: float,
    height: int, width: int, depth: int, x_pitch: int, pitch: int,
    bias_pitch: int, bias_step: int, out_pitch: int, out_step: int, ahead: int, lead: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
    WARPS: tl.constexpr, FIXED: tl.constexpr,
) -> None:
    row, column = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    weights += tl.minimum(column, width - 1) * whole_runs(pitch, RUN)
    fetch_and_wait(weights, ahead, WARPS)
    total = products(
        x + row * whole_runs(x_pitch, RUN), row < height, weights, None,
        whole_runs(depth, RUN), lead, x.dtype.element_ty, DEPTH, SPLIT,
    )
    result = scaled(total, alpha, out.dtype.element_ty, FIXED)
    row, column = row[None, :], column[:, None]
    inside = (row < height) & (column < width)
    if bias is not None:
        term = tl.load(bias + (row * bias_pitch + column * bias_step), inside)
        result = with_bias(result, term, beta)
    tl.store(out + (row * out_pitch + column * out_step), result.to(out.dtype.element_ty), inside)
# fmt: on


def class_of(target: Target, product: Product) -> str | None:
    """`None` unless it is a linear layer of ordinary proportions on a few aligned 16-bit rows."""
    a, b = product.a, product.b
    if product.batches > 1 or a.flipped or not b.flipped or not a.run == b.run == RUN.value:
        return None
    # One program reads a whole row of weights. Short ones do not repay its start, and a few very
    # long ones would leave the chip idle.
    least = 1024 if product.height <= 8 else 2048
    if product.height > 16 or not least <= product.depth <= max(4096, 6 * product.width):
        return None
    if product.height > 8 or target.invariant:  # only these tiles keep up with no sum split
        return "thin_16_wide" if product.width >= WIDE else "thin_16"
    if product.width >= WIDE and product.depth <= SHORT:
        return "thin_8_short"
    return "thin_8" if product.height > 1 else "thin_1"


def _may_split(dtype: torch.dtype) -> bool:
    return flags().splits_bf16 if dtype == torch.bfloat16 else flags().splits_fp16


def thin_launch(target: Target, shape_class: str, product: Product) -> Launch:
    a, b, bias, out = product.a, product.b, product.bias, product.out
    config = target.config(shape_class)
    is_fixed = target.invariant or config["fixed_order"] or not _may_split(a.tensor.dtype)
    return launch(
        thin_matmul_kernel,
        cdiv(product.width, config["COLUMNS"]),
        *(a.tensor, b.tensor, bias and bias.tensor, out.tensor, product.alpha, product.beta),
        *(product.height, product.width, product.depth, a.pitch, b.pitch),
        *(bias and bias.pitch, bias and bias.step, out.pitch, out.step),
        FIXED=target.invariant,
        **thin.fetching(target, config, CLASSES[shape_class], product.depth, not is_fixed),
    )
