"""A language model's loss, and its gradient, on logits that are already there."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.blocks.references import widened
from opreg.fused import loss
from opreg.runtime.samples import SHORT_NAMES, Case, Goal, Workloads, random

IGNORED = -100


def _inputs(rows: int, classes: int, dtype: torch.dtype, sliced: bool) -> tuple[Tensor, Tensor]:
    """`sliced` is as a model shifts its logits against its labels."""
    leading = (2, rows // 2 + 1) if sliced else (rows,)
    logits, target = random(*leading, classes, dtype=dtype), torch.randint(classes, leading)
    return (logits[:, :-1], target[:, 1:]) if sliced else (logits, target)


def _name(rows: int, classes: int, dtype: torch.dtype, sliced: bool) -> str:
    return f"{rows}x{classes} {SHORT_NAMES[dtype]}{', sliced' * sliced}"


def _loss(logits: Tensor, target: Tensor, *_: Any) -> Tensor:
    return functional.cross_entropy(widened(logits).flatten(0, -2), target.flatten())


def _gradient(logits: Tensor, target: Tensor, _: Tensor, scale: Tensor, *__: Any) -> Tensor:
    grad, index = widened(logits).softmax(-1), target[..., None]
    return grad.scatter_add_(-1, index, grad.new_full(index.shape, -1)).mul_(scale).to(logits.dtype)


def _liger(logits: Tensor, target: Tensor, with_gradient: bool) -> Any:
    """Its forward also writes the gradient, over the logits."""
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    rows = logits.flatten(0, -2).detach().requires_grad_(with_gradient)
    options = (None, IGNORED, 0.0, 0.0, "mean", None, False)
    result = cross_entropy_forward(rows, target.flatten(), *options, loss_dtype=torch.float32)
    return result[-1].detach().view(logits.shape) if with_gradient else result[0]


def forward(
    rows: int, classes: int, dtype: torch.dtype = torch.bfloat16, sliced: bool = False
) -> Case:
    return Case(
        "cross_entropy",
        _name(rows, classes, dtype, sliced),
        _loss,
        lambda: (*_inputs(rows, classes, dtype, sliced), IGNORED, "mean", None),
        lambda logits, target, *_: logits.nbytes + target.nbytes,
        Goal(1.15),
        loss.summarise,
        compared=lambda result: result[0] if isinstance(result, tuple) else result,
        liger=lambda logits, target, *_: _liger(logits, target, False),
    )


def backward(
    rows: int, classes: int, dtype: torch.dtype = torch.bfloat16, sliced: bool = False
) -> Case:
    def build() -> tuple[Any, ...]:
        logits, target = _inputs(rows, classes, dtype, sliced)
        _, statistics, count = loss.plain(logits, target, IGNORED, "mean", None)
        return logits, target, statistics, 1 / count, IGNORED, None

    return Case(
        "cross_entropy_backward",
        _name(rows, classes, dtype, sliced),
        _gradient,
        build,
        lambda logits, target, statistics, *_: logits.nbytes + target.nbytes + statistics.nbytes,
        Goal(1.15),
        loss.gradient,
        liger=lambda logits, target, *_: _liger(logits, target, True),
    )


def _sample(direction: Any, classes: int, sliced: bool, size: int) -> Case:
    return direction(max(4, size // (2 * classes)), classes, sliced=sliced)


SHAPES = [
    (2048, 128256, torch.bfloat16, False),
    (1000, 151936, torch.bfloat16, False),
    (4096, 32000, torch.float16, False),
    (500, 262144, torch.bfloat16, False),
    (4096, 50257, torch.bfloat16, False),
    (4094, 50257, torch.bfloat16, True),
    (2046, 49152, torch.float32, True),
]
SAMPLES = [(1000, False), (65536, False), (64001, False), (64001, True)]

WORKLOADS = Workloads(
    benchmarks=[direction(*shape) for direction in (forward, backward) for shape in SHAPES],
    samples=[partial(_sample, way, *each) for way in (forward, backward) for each in SAMPLES],
    small=[forward(4, 1000), backward(4, 1000)],
    growing=lambda n: forward(n, 64),
)
