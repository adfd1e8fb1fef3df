"""The projections and heads of language models, from one token to a training batch."""

from __future__ import annotations

import torch
from torch import Tensor

from opreg.operators.matmul import dense
from opreg.runtime.samples import BF16, FP32, random, samples


@samples(
    dense.mm,
    tune=[(1, 3072), (12, 2560), (24, 2560), (192, 1536, FP32), (200, 1531)],
    bench=[(4096, 4096, 4096)],
    small=[(512, 1, 512)],
    eager=torch.mm,
)
def layer(
    width: int, rows: int = 4, depth: int = 256, dtype: torch.dtype = BF16
) -> tuple[Tensor, Tensor]:
    return random(rows, depth, dtype=dtype), random(width, depth, dtype=dtype).t()


@samples(dense.mm, tune=[(768, 768), (1024, 1536), (2048, 2048)], small=[], eager=torch.mm)
def weight_gradient(tokens: int, width: int = 64, depth: int = 64) -> tuple[Tensor, Tensor]:
    return random(tokens, width).t(), random(tokens, depth)


@samples(dense.addmm, tune=[(4, 1280), (160, 1280)], small=[(512, 1, 512)], eager=torch.addmm)
def biased_layer(width: int, rows: int = 4, depth: int = 256) -> tuple[Tensor, ...]:
    return random(width), random(rows, depth), random(width, depth).t()


@samples(dense.bmm, small=[], eager=torch.bmm)
def scores(heads: int, tokens: int = 192, size: int = 64) -> tuple[Tensor, ...]:
    return random(heads, tokens, size), random(heads, tokens, size).mT


@samples(dense.baddbmm, small=[], eager=torch.baddbmm)
def biased_scores(heads: int, tokens: int = 192, size: int = 64) -> tuple[Tensor, ...]:
    return random(heads, 1, tokens), random(heads, tokens, size), random(heads, tokens, size).mT


@samples(dense.mv, small=[], eager=torch.mv)
def one_token(width: int, depth: int = 2048) -> tuple[Tensor, ...]:
    return random(width, depth), random(depth)


@samples(dense.addmv, small=[], eager=torch.addmv)
def one_biased_token(width: int, depth: int = 2048) -> tuple[Tensor, ...]:
    return random(width), random(width, depth), random(depth)


@samples(dense.dot, small=[], eager=torch.dot)
def vectors(blocks: int) -> tuple[Tensor, ...]:
    return random(8 * blocks), random(8 * blocks)
