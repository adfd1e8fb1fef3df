"""Rotary embedding and its gradients, on q and k as attention layers hold them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.operators.layers.rms_norm.samples import EPS, eager_norm
from opreg.operators.layers.rotary.ops import rotary, rotary_backward
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    random,
    samples,
)

UNROTATED = 128  # features that lie before the rotated ones, in each head of DeepSeek-V3


def _eager(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> list[Tensor]:
    *weights, eps, interleaved = rest
    cos, sin, results = cos[:, None], sin[:, None], []
    for x, weight in zip((q, k), weights):
        x = x if weight is None else eager_norm(x, weight, eps)
        if interleaved:
            a, b, c, s = x[..., 0::2], x[..., 1::2], cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
            results.append(torch.cat((a * c - b * s, b * c + a * s), -1))
        else:
            a, b = x.chunk(2, -1)
            results.append(x * cos + torch.cat((-b, a), -1) * sin)
    return results


def _liger(backward: bool, *args: Any) -> Any:
    from liger_kernel.ops.rope import rope_backward, rope_forward

    return (rope_backward if backward else rope_forward)(*args[:4])[:2]


def _arguments(
    backward: bool,
    seq: int,
    batch: int = 1,
    heads: tuple[int, int] = (4, 2),
    dim: int = 64,
    kind: str = "plain",
) -> tuple[Any, ...]:
    normed, interleaved = kind == "normed", kind == "interleaved"

    def q_and_k(skipped: int = 0) -> list[Tensor]:
        return [random(batch, seq, n, skipped + dim).transpose(1, 2)[..., skipped:] for n in heads]

    angles = random(1, seq, dim // 2).repeat(1, 1, 2)
    weights = (random(dim), random(dim)) if normed else (None, None)
    shared = *q_and_k(UNROTATED * interleaved), angles.cos(), angles.sin(), *weights
    if backward:
        return *shared, *(q_and_k() if normed else (None, None)), EPS, interleaved, normed
    return *shared, EPS, interleaved


LAYERS = [
    (2048, 4, (32, 8), 128),
    (9001, 1, (28, 4), 128),
    (2048, 16, (9, 3), 64),
    (2048, 4, (32, 4), 128, "normed"),
    (3001, 2, (128, 1), 64, "interleaved"),
]
PLAIN, NORMED = (2, (24, 8), 128), (2, (24, 8), 128, "normed")

FORWARD = samples(
    rotary,
    tune=[PLAIN, NORMED],
    bench=LAYERS,
    small=[(1, 4, (32, 8), 128), (1, 4, (32, 4), 128, "normed")],
    eager=_eager,
    liger=partial(_liger, False),
    liger_lacks=("normed", "interleaved"),
    goal=AT_BANDWIDTH,
)(partial(_arguments, False))
BACKWARD = samples(
    rotary_backward,
    tune=[NORMED],
    bench=LAYERS,
    small=[],
    liger=partial(_liger, True),
    liger_lacks=("normed", "interleaved"),
    goal=AT_BANDWIDTH,
)(partial(_arguments, True))
