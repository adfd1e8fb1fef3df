"""A language model's loss, and its gradient, on logits that are already there."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.blocks.references import (
    widened,
)
from opreg.operators.loss.cross_entropy import ops, reference
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    BF16,
    FP16,
    FP32,
    random,
    samples,
)

IGNORED = -100


def logits_and_target(
    rows: int, classes: int, dtype: torch.dtype, sliced: bool
) -> tuple[Tensor, Tensor]:
    """`sliced` is as a model shifts its logits against its labels."""
    leading = (2, rows // 2 + 1) if sliced else (rows,)
    logits, target = random(*leading, classes, dtype=dtype), torch.randint(classes, leading)
    return (logits[:, :-1], target[:, 1:]) if sliced else (logits, target)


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


SHAPES = [
    (2048, 128256, BF16, False),
    (1000, 151936, BF16, False),
    (4096, 32000, FP16, False),
    (500, 262144, BF16, False),
    (4096, 50257, BF16, False),
    (4094, 50257, BF16, True),
    (2046, 49152, FP32, True),
]
TUNED = [(1000,), (65536,), (64001,), (64001, BF16, True)]
_samples = partial(samples, tune=TUNED, bench=SHAPES, small=[(4, 1000)], goal=AT_BANDWIDTH)


@_samples(
    ops.cross_entropy,
    eager=_loss,
    compared=lambda result: result[0] if isinstance(result, tuple) else result,
    liger=lambda logits, target, *_: _liger(logits, target, False),
)
def losses(
    rows: int, classes: int = 64, dtype: torch.dtype = BF16, sliced: bool = False
) -> tuple[Any, ...]:
    return *logits_and_target(rows, classes, dtype, sliced), IGNORED, "mean", None


@_samples(
    ops.cross_entropy_backward,
    eager=_gradient,
    liger=lambda logits, target, *_: _liger(logits, target, True),
)
def gradients(
    rows: int, classes: int = 64, dtype: torch.dtype = BF16, sliced: bool = False
) -> tuple[Any, ...]:
    logits, target = logits_and_target(rows, classes, dtype, sliced)
    _, statistics, count = reference.forward(logits, target, IGNORED, "mean", None)
    return logits, target, statistics, 1 / count, IGNORED, None
