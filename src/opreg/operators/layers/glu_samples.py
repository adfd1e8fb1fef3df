"""An MLP's gated activation and its gradients, on two projections or on the halves of one."""

from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.fused.glu import geglu_backward, plain_backward, swiglu_backward
from opreg.runtime.samples import Case, Goal, Workloads, random

OURS: dict[str, Any] = {
    "swiglu": fused.swiglu,
    "geglu": lambda gate, up, approximate: fused.geglu(gate, up, approximate=approximate),
    "swiglu_backward": swiglu_backward,
    "geglu_backward": geglu_backward,
}


def _stock(gate: Tensor, up: Tensor | None, approximate: str | None = None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    if approximate:
        return functional.gelu(gate, approximate=approximate) * up
    return functional.silu(gate) * up


def _liger(op: str, *args: Any) -> Any:
    name, _, backward = op.partition("_")
    kernels = import_module(f"liger_kernel.ops.{name}")
    if backward:
        return getattr(kernels, op)(*args[1:3], args[0])
    return getattr(kernels, f"{op}_forward")(*args[:2])[2]


def glu(op: str, tokens: int, width: int, halves: bool = False) -> Case:
    backward = op.endswith("_backward")

    def build() -> tuple[Any, ...]:
        rows = partial(random, tokens, width)
        inputs = (random(tokens, 2 * width), None) if halves else (rows(), rows())
        return (
            *[rows()] * backward,
            *inputs,
            *["tanh"] * op.startswith("geglu"),
            *[False] * backward,
        )

    return Case(
        op,
        f"{tokens}x{width} bf16{', halves' * halves}",
        plain_backward if backward else _stock,
        build,
        lambda first, *_: (2 + backward) * tokens * width * first.itemsize,
        Goal(1.15),
        OURS[op],
        liger=None if halves else partial(_liger, op),
    )


def _sample(op: str, width: int, halves: bool, size: int) -> Case:
    return glu(op, max(2, size // (2 * width)), width, halves)


LAYERS: list[tuple[Any, ...]] = [
    ("swiglu", 4096, 14336),
    ("swiglu", 3001, 8960),
    ("swiglu", 65536, 768, True),
    ("geglu", 2048, 16384),
]
WORKLOADS = Workloads(
    benchmarks=[glu(op + way, *shape) for way in ("", "_backward") for op, *shape in LAYERS],
    samples=[
        partial(_sample, "swiglu", 11008, False),
        partial(_sample, "swiglu_backward", 1408, True),
    ],
    small=[glu("swiglu", 4, 8192)],
    growing=lambda n: glu("swiglu", n, 512),
)
