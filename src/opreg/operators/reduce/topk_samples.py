"""Routers of MoE models, and top-k sampling."""

from collections.abc import Callable

import torch

from opreg.runtime.samples import (
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    THRICE_EAGER_AND_AHEAD,
    Case,
    Goal,
    Workloads,
    random,
)

BF16, FP32 = torch.bfloat16, torch.float32


def top(
    k: int,
    rows: int,
    length: int,
    dtype: torch.dtype = BF16,
    dim: int = -1,
    goal: Goal = THRICE_EAGER_AND_AHEAD,
) -> Case:
    shape = (length, rows) if dim == 0 else (rows, length)
    return Case(
        "topk",
        f"top-{k} of {length}, {rows} rows {SHORT_NAMES[dtype]}" + ", dim 0" * (dim == 0),
        torch.topk,
        lambda: (random(*shape, dtype=dtype), k, dim),
        lambda input, *_: input.nbytes,
        goal,
    )


def _sample(k: int, length: int, dtype: torch.dtype = BF16, dim: int = -1) -> Callable[[int], Case]:
    return lambda size: top(k, max(2, size // (length * dtype.itemsize)), length, dtype, dim)


WORKLOADS = Workloads(
    benchmarks=[
        top(8, 4096, 128, FP32),
        top(8, 16384, 256, FP32),
        top(8, 32768, 256),
        top(6, 10000, 160),
        top(2, 32768, 8, FP32),
        top(50, 1, 151936, FP32),
        top(50, 8, 32000, FP32),
        top(50, 64, 128256),
        top(20, 256, 151936, FP32),
        top(200, 32, 50257),
        top(64, 1024, 128256, goal=NEAR_THE_FLOOR),
        top(32, 4096, 4096, goal=NEAR_THE_FLOOR),
        top(4, 65536, 64, dim=0, goal=NEAR_THE_FLOOR),
    ],
    samples=[
        _sample(4, 96),
        _sample(10, 384, FP32),
        _sample(16, 6144),
        _sample(100, 900, FP32),
        _sample(40, 100352),
        _sample(10, 65537, FP32),
        _sample(3, 48, dim=0),
    ],
    small=[top(8, 1, 128, FP32), top(2, 4, 8)],
    growing=lambda n: top(8, n, 64),
)
