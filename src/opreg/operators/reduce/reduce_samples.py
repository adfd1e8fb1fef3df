"""Means over the hidden dim, sums over experts and tokens, and greedy decoding."""

from collections.abc import Callable
from functools import partial

import torch

from opreg.runtime.samples import (
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    THRICE_EAGER_AND_AHEAD,
    Case,
    Goal,
    Workloads,
    random,
    sector_bytes,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def reduction(
    op: str,
    shape: tuple[int, ...],
    dim: int | list[int] | None,
    dtype: torch.dtype = BF16,
    goal: Goal = NEAR_THE_FLOOR,
) -> Case:
    dims = [dim] if isinstance(dim, int) and not op.startswith("arg") else dim
    over = "all dims" if dim is None else f"dim {dim}"
    name = f"{'x'.join(map(str, shape))} {SHORT_NAMES[dtype]}, {over}"
    return Case(
        op,
        name,
        getattr(torch, op),
        lambda: (random(*shape, dtype=dtype), dims),
        lambda input, _: sector_bytes(input),
        goal,
    )


def _sample(
    op: str, rest: tuple[int, ...], dim: int, dtype: torch.dtype = BF16
) -> Callable[[int], Case]:
    row_bytes = torch.Size(rest).numel() * dtype.itemsize
    return lambda size: reduction(op, (max(1, size // row_bytes), *rest), dim, dtype)


greedy = partial(reduction, "argmax", dim=-1, goal=THRICE_EAGER_AND_AHEAD)

WORKLOADS = Workloads(
    benchmarks=[
        reduction("mean", (16384, 2048), -1, FP32),
        reduction("mean", (4096, 32, 128), -1, FP32),
        reduction("mean", (9000, 5120), -1),
        reduction("sum", (1000000, 64), -1),
        reduction("sum", (20000, 2881), -1, FP16),
        reduction("sum", (8192, 8, 2048), 1),
        reduction("sum", (16384, 2, 4096), 1),
        reduction("sum", (16384, 4096), 0),
        reduction("sum", (30001, 768), 0, FP32),
        reduction("sum", (16, 1000, 2880), 1),
        reduction("sum", (128, 256, 28, 28), [0, 2, 3], FP32),
        reduction("sum", (8192, 8192), None),
        reduction("amax", (16384, 4096), -1),
        reduction("amin", (8192, 7168), 0),
        reduction("argmax", (65536, 1000), -1),
        reduction("argmin", (8192, 4096), 0, FP32),
        greedy((1, 151936), dtype=FP32),
        greedy((32, 128256), dtype=FP32),
        greedy((64, 128256)),
        greedy((1024, 50257)),
    ],
    samples=[
        _sample("sum", (96,), -1),
        _sample("mean", (384,), -1, FP32),
        _sample("mean", (3072,), -1, FP32),
        _sample("amax", (6144,), -1),
        _sample("argmax", (100352,), -1),
        _sample("sum", (65537,), -1, FP32),
        _sample("sum", (4, 3072), 1),
        _sample("amin", (10, 1536), 1),
        _sample("sum", (3072,), 0),
        _sample("argmin", (300, 640), 1, FP32),
        _sample("sum", (12, 6), 1, FP32),
    ],
    small=[reduction("mean", (1, 2048), -1, FP32), reduction("sum", (1, 8, 2048), 1)],
    growing=lambda n: reduction("sum", (n, 64), -1),
)
