"""The scores that reinforcement learning and a smoothed loss take of a language model's logits."""

from functools import partial
from typing import Any

import torch

from opreg.operators.loss.cross_entropy.samples import IGNORED, logits_and_target
from opreg.operators.loss.scores import ops, reference
from opreg.runtime.samples import BF16, FP32, NEAR_THE_FLOOR, random, samples

TUNED = [(1000,), (65536,), (64001, BF16, False, True), (64001, BF16, True)]
SHAPES = [(1024, 128256), (2048, 50257, BF16, False, True)]
_samples = partial(samples, tune=TUNED, bench=SHAPES, small=[(4, 1000)], goal=NEAR_THE_FLOOR)


def _arguments(
    rows: int, classes: int, dtype: torch.dtype, sliced: bool, weighted: bool
) -> tuple[Any, ...]:
    class_weight = torch.rand(classes) if weighted else None
    return *logits_and_target(rows, classes, dtype, sliced), class_weight, IGNORED, None, 0.7


@_samples(ops.score_logits)
def scores(
    rows: int,
    classes: int = 64,
    dtype: torch.dtype = BF16,
    sliced: bool = False,
    weighted: bool = False,
) -> tuple[Any, ...]:
    return _arguments(rows, classes, dtype, sliced, weighted)


@_samples(ops.score_logits_backward)
def gradients(
    rows: int,
    classes: int = 64,
    dtype: torch.dtype = BF16,
    sliced: bool = False,
    weighted: bool = False,
) -> tuple[Any, ...]:
    logits, target, *options = _arguments(rows, classes, dtype, sliced, weighted)
    found, statistics = reference.forward(logits, target, *options)
    grads = random(*found.shape, dtype=FP32)
    reference.Scores(*grads).surprise.div_(classes)  # as label smoothing does
    return logits, target, statistics, grads, *options
