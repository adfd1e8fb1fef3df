"""A linear layer on a few rows, which takes as long as reading its weights does.

A program streams whole rows of the weights, so nothing is added up between programs. In a chain of
these, each starts while the one before it ends, and fetches its first weights meanwhile.
"""

from __future__ import annotations

import torch

from opreg.blocks.prefetch import prefetch_rows
from opreg.core.chain import signal_if, wait
from opreg.core.flags import flags
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.launching import launch
from opreg.core.op import FLAG, Target
from opreg.core.plan import Config, Launch
from opreg.operators.matmul.tiled import Product
from opreg.operators.matmul.tiles import for_any_size, multiply, whole_runs, with_bias

MOST_ROWS = 16
RUN = tl.constexpr(8)

SETTINGS = {
    "SPLIT": (1, 2, 4, 8),
    "fixed_order": FLAG,
    "ahead": range(2**20),
    "lead": range(2**20),
}


# fmt: off
@for_any_size
def thin_matmul_kernel(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor, alpha: float, beta: float,
    height: int, width: int, depth: int, x_pitch: int, pitch: int,
    bias_pitch: int, bias_step: int, out_pitch: int, out_step: int, ahead: int, lead: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * COLUMNS
    if ahead is not None:
        prefetch_rows(weights + first * pitch, tl.minimum(width - first, COLUMNS), pitch, ahead)
        wait()
    row, column = tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    total = products(
        x + row * whole_runs(x_pitch, RUN), row < height,
        weights + column * whole_runs(pitch, RUN), column < width,
        whole_runs(depth, RUN), lead, DEPTH, SPLIT, STAGES,
    )
    row, column, result = row[None, :], column[:, None], total * alpha
    inside = (row < height) & (column < width)
    if bias is not None:
        term = tl.load(bias + (row * bias_pitch + column * bias_step), inside)
        result = with_bias(result, term, beta)
    tl.store(out + (row * out_pitch + column * out_step), result.to(out.dtype.element_ty), inside)


@jit
def products(
    x: tl.tensor, x_live: tl.tensor, weights: tl.tensor, live: tl.tensor, depth: int, lead: int,
    DEPTH: tl.constexpr, SPLIT: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """Of each row of weights with each row of `x`, given as pointers: `[weights, x]` in fp32."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = weights.shape[0]
    lanes = tl.arange(0, DEPTH)[None, :]
    if ROWS == 1:
        total = tl.zeros([COLUMNS, DEPTH], tl.float32)
    elif SPLIT > 1:
        lanes = tl.arange(0, SPLIT)[:, None, None] * DEPTH + lanes[None, :, :]
        total = tl.zeros([SPLIT, COLUMNS, ROWS], tl.float32)
    else:
        total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in tl.range(0, depth, SPLIT * DEPTH, num_stages=STAGES):
        inside = lanes < depth - start
        tile = tl.load(weights[:, None] + lanes + start, live[:, None] & inside, 0.0)
        rows = tl.load(x[:, None] + lanes + start, x_live[:, None] & inside, 0.0)
        if ROWS == 1:
            total += tile.to(tl.float32) * rows.to(tl.float32)
        elif SPLIT > 1:
            total = multiply(tile, tl.permute(rows, [0, 2, 1]), total, False)
        else:
            total = multiply(tile, tl.trans(rows), total, False)
        if lead is not None:
            signal_if(depth - start <= lead)
    if ROWS == 1:
        return tl.sum(total, 1)[:, None]
    elif SPLIT > 1:
        return tl.sum(total, 0)
    else:
        return total
# fmt: on


def is_thin(product: Product) -> bool:
    a, b = product.a, product.b
    is_linear = product.batches == 1 and b.flipped and not a.flipped
    return is_linear and product.height <= MOST_ROWS and a.run == b.run == RUN.value


def _may_split(dtype: torch.dtype) -> bool:
    return flags().splits_bf16 if dtype == torch.bfloat16 else flags().splits_fp16


def thin_launch(target: Target, config: Config, product: Product) -> Launch:
    a, b, bias, out = product.a, product.b, product.bias, product.out
    is_fixed = config["fixed_order"] or not _may_split(a.tensor.dtype)
    rows = max(config["ROWS"], 8) if is_fixed else config["ROWS"]
    is_early = target.device.looks_ahead and config["lead"] > 0
    return launch(
        thin_matmul_kernel,
        cdiv(product.width, config["COLUMNS"]),
        *(a.tensor, b.tensor, bias and bias.tensor, out.tensor, product.alpha, product.beta),
        *(product.height, product.width, product.depth, a.pitch, b.pitch),
        *(bias and bias.pitch, bias and bias.step, out.pitch, out.step),
        ahead=min(config["ahead"], product.depth) if is_early else None,
        lead=config["lead"] if is_early else None,
        ROWS=rows if product.height <= rows else MOST_ROWS,
        COLUMNS=config["COLUMNS"],
        DEPTH=config["DEPTH"],
        SPLIT=1 if is_fixed or rows == 1 else config["SPLIT"],
        STAGES=config["num_stages"],
        num_warps=config["num_warps"],
        **({"launch_pdl": True} if is_early else {}),
    )
