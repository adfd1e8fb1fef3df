"""Rotary embedding and its gradients, on q and k as attention layers hold them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import fused
from opreg.core.tensors import tensors_in
from opreg.fused.rotation import plain_backward, rotary_backward
from opreg.operators.layers.fused_norm_samples import EPS, stock_norm
from opreg.runtime.samples import Case, Goal, Workloads, random

UNROTATED = 128  # features that lie before the rotated ones, in each head of DeepSeek-V3


def _stock(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> list[Tensor]:
    *weights, eps, interleaved = rest
    cos, sin, results = cos[:, None], sin[:, None], []
    for x, weight in zip((q, k), weights):
        x = x if weight is None else stock_norm(x, weight, eps)
        if interleaved:
            a, b, c, s = x[..., 0::2], x[..., 1::2], cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
            results.append(torch.cat((a * c - b * s, b * c + a * s), -1))
        else:
            a, b = x.chunk(2, -1)
            results.append(x * cos + torch.cat((-b, a), -1) * sin)
    return results


def _ours(*args: Any) -> tuple[Tensor, Tensor]:
    keywords = dict(zip(("q_weight", "k_weight", "eps", "interleaved"), args[4:]))
    return fused.rotary(*args[:4], **keywords)


def _liger(backward: bool, *args: Any) -> Any:
    from liger_kernel.ops.rope import rope_backward, rope_forward

    return (rope_backward if backward else rope_forward)(*args[:4])[:2]


def rotation(
    backward: bool, batch: int, seq: int, heads: tuple[int, int], dim: int, kind: str = "plain"
) -> Case:
    normed, interleaved = kind == "normed", kind == "interleaved"

    def q_and_k(skipped: int = 0) -> list[Tensor]:
        return [random(batch, seq, n, skipped + dim).transpose(1, 2)[..., skipped:] for n in heads]

    def build() -> tuple[Any, ...]:
        angles = random(1, seq, dim // 2).repeat(1, 1, 2)
        weights = (random(dim), random(dim)) if normed else (None, None)
        shared = *q_and_k(UNROTATED * interleaved), angles.cos(), angles.sin(), *weights
        if backward:
            return *shared, *(q_and_k() if normed else (None, None)), EPS, interleaved, normed
        return *shared, EPS, interleaved

    return Case(
        "rotary_backward" if backward else "rotary",
        f"{batch}x{seq}, {heads[0]}+{heads[1]} heads of {dim} bf16, {kind}",
        plain_backward if backward else _stock,
        build,
        lambda *args: sum(tensor.nbytes for tensor in tensors_in(args)),
        Goal(1.15),
        rotary_backward if backward else _ours,
        liger=partial(_liger, backward) if kind == "plain" else None,
    )


def _sample(backward: bool, kind: str, size: int) -> Case:
    return rotation(backward, 2, max(2, size // (4 * 32 * 128)), (24, 8), 128, kind)


LAYERS: list[tuple[Any, ...]] = [
    (4, 2048, (32, 8), 128),
    (1, 9001, (28, 4), 128),
    (16, 2048, (9, 3), 64),
    (4, 2048, (32, 4), 128, "normed"),
    (2, 3001, (128, 1), 64, "interleaved"),
]
WORKLOADS = Workloads(
    benchmarks=[rotation(backward, *each) for backward in (False, True) for each in LAYERS],
    samples=[
        partial(_sample, *each) for each in ((False, "plain"), (False, "normed"), (True, "normed"))
    ],
    small=[rotation(False, 4, 1, (32, 8), 128), rotation(False, 4, 1, (32, 4), 128, "normed")],
    growing=lambda n: rotation(False, 1, n, (4, 2), 64),
)
