"""The hidden sizes and head sizes of current models."""

from collections.abc import Callable
from typing import Any

import torch

from opreg.runtime.samples import NEAR_THE_FLOOR, SHORT_NAMES, Case, Workloads, random


def norm(
    op: str,
    rows: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    flipped: bool = False,
    batch: int = 1,
) -> Case:
    def build() -> tuple[Any, ...]:
        input = (
            random(batch, width, rows, dtype=dtype).mT
            if flipped
            else random(batch, rows, width, dtype=dtype)
        )
        parameters = [random(width, dtype=dtype) for _ in range(2 if op == "layer_norm" else 1)]
        return input, [width], *parameters, 1e-5

    function = torch.native_layer_norm if op == "layer_norm" else torch.ops.aten._fused_rms_norm
    name = f"{batch * rows}x{width} {SHORT_NAMES[dtype]}" + ", transposed" * flipped
    return Case(op, name, function, build, lambda input, *_: input.nbytes, NEAR_THE_FLOOR)


def _sample(width: int, flipped: bool = False) -> Callable[[int], Case]:
    return lambda size: norm("layer_norm", max(2, size // (2 * width)), width, flipped=flipped)


WORKLOADS = Workloads(
    benchmarks=[
        norm("rms_norm", 262144, 128),
        norm("rms_norm", 16384, 2048),
        norm("rms_norm", 8192, 4096),
        norm("rms_norm", 5001, 7168),
        norm("rms_norm", 8192, 2880, torch.float32),
        norm("layer_norm", 50432, 768, torch.float16),
        norm("layer_norm", 8192, 4096),
        norm("layer_norm", 6000, 5120),
        norm("layer_norm", 2048, 12288, torch.float32),
        norm("layer_norm", 64, 500000),
        norm("layer_norm", 3136, 192, flipped=True, batch=64),
    ],
    samples=[
        *map(_sample, (96, 384, 1536, 3072, 6144, 40960)),
        _sample(24, flipped=True),
        _sample(160, flipped=True),
        lambda size: norm("layer_norm", 6, 12, flipped=True, batch=size // 144),
    ],
    small=[norm("rms_norm", 1, 2048), norm("layer_norm", 4, 768)],
    growing=lambda n: norm("layer_norm", n, 64),
)
