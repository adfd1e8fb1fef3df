"""All the gradients of a norm, as a training step asks for them."""

from collections.abc import Callable
from typing import Any

import torch

from opreg.runtime.samples import NEAR_THE_FLOOR, SHORT_NAMES, Case, Workloads, random

aten = torch.ops.aten


def backward(op: str, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    centred = op == "layer_norm"

    def build() -> tuple[Any, ...]:
        grad, input = random(rows, width, dtype=dtype), random(rows, width, dtype=dtype)
        parameters = [random(width, dtype=dtype) for _ in range(1 + centred)]
        forward = aten.native_layer_norm if centred else aten._fused_rms_norm
        _, *statistics = forward(input, [width], *parameters, 1e-5)
        return grad, input, [width], *statistics, *parameters, [True] * (2 + centred)

    def function(*args: Any) -> Any:
        return (aten.native_layer_norm_backward if centred else aten._fused_rms_norm_backward)(
            *args
        )

    name = f"{rows}x{width} {SHORT_NAMES[dtype]}"
    return Case(
        f"{op}_backward", name, function, build, lambda grad, *_: 2 * grad.nbytes, NEAR_THE_FLOOR
    )


def _sample(width: int) -> Callable[[int], Case]:
    return lambda size: backward("layer_norm", max(2, size // (2 * width)), width)


WORKLOADS = Workloads(
    benchmarks=[
        backward("rms_norm", 262144, 128),
        backward("rms_norm", 16384, 2048),
        backward("rms_norm", 8192, 4096),
        backward("rms_norm", 5001, 7168),
        backward("layer_norm", 50432, 768, torch.float16),
        backward("layer_norm", 8192, 2880, torch.float32),
        backward("layer_norm", 6000, 5120),
    ],
    samples=[*map(_sample, (96, 640, 1536, 3072, 6144))],
    small=[backward("layer_norm", 4, 768)],
    growing=lambda n: backward("layer_norm", n, 64),
)
