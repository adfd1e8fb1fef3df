"""Attention scores, routers and vocabularies, forward and backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from opreg.runtime.samples import NEAR_THE_FLOOR, SHORT_NAMES, Case, Workloads, random

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def softmax(op: str, shape: tuple[int, ...], dim: int = -1, dtype: torch.dtype = BF16) -> Case:
    name = f"{'x'.join(map(str, shape))} {SHORT_NAMES[dtype]}, dim {dim}"
    forward = getattr(torch, op.removesuffix("_backward"))

    def build() -> tuple[Tensor, int]:
        return random(*shape, dtype=dtype), dim

    if not op.endswith("_backward"):
        return Case(op, name, forward, build, lambda input, _: input.nbytes, NEAR_THE_FLOOR)
    return Case(
        op,
        name,
        lambda grad, output, dim, _: getattr(torch, f"_{op}_data")(grad, output, dim, grad.dtype),
        lambda: (random(*shape, dtype=dtype), forward(*build()), dim, dtype),
        lambda grad, *_: 2 * grad.nbytes,
        NEAR_THE_FLOOR,
    )


def _sample(
    op: str, rest: tuple[int, ...], dim: int = -1, dtype: torch.dtype = BF16
) -> Callable[[int], Case]:
    row_bytes = torch.Size(rest).numel() * dtype.itemsize
    return lambda size: softmax(op, (max(1, size // row_bytes), *rest), dim, dtype)


WORKLOADS = Workloads(
    benchmarks=[
        softmax("softmax", (262144, 128), -1, FP32),
        softmax("softmax", (64, 12, 197, 197), -1, FP16),
        softmax("softmax", (32, 1024, 1024)),
        softmax("softmax", (8192, 4096)),
        softmax("softmax", (5000, 5001)),
        softmax("softmax", (1024, 32000)),
        softmax("softmax", (8, 151936), -1, FP32),
        softmax("softmax", (512, 128256)),
        softmax("softmax", (32, 21, 65536), 1, FP32),
        softmax("softmax", (4096, 8192), 0),
        softmax("log_softmax", (2048, 128256), -1, FP32),
        softmax("log_softmax", (1000, 151936)),
        softmax("log_softmax", (2048, 50257), -1, FP32),
        softmax("softmax_backward", (32, 1024, 1024)),
        softmax("softmax_backward", (8192, 4096), -1, FP32),
        softmax("log_softmax_backward", (2048, 128256), -1, FP32),
        softmax("log_softmax_backward", (2048, 50257)),
    ],
    samples=[
        _sample("softmax", (96,)),
        _sample("softmax_backward", (384,), -1, FP32),
        _sample("softmax", (1536,)),
        _sample("log_softmax", (6144,), -1, FP32),
        _sample("softmax", (100352,)),
        _sample("log_softmax", (65537,), -1, FP32),
        _sample("log_softmax_backward", (100352,), -1, FP32),
        _sample("softmax", (10, 1536), 1),
        _sample("log_softmax", (600, 640), 1, FP32),
        _sample("softmax", (12, 6), 1, FP32),
    ],
    small=[softmax("softmax", (1, 128), -1, FP32), softmax("softmax", (32, 1, 300))],
    growing=lambda n: softmax("softmax", (8, n)),
)
