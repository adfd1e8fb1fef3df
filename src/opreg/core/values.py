"""Rules for an op's `valid`, which turn a tensor's random values into some that it accepts."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# Sets the values of one argument, given all of them by the planner's names. An op's rules
# apply in their order.
Rule = Callable[[Any, SimpleNamespace], object]
Bound = Callable[[SimpleNamespace], int]


def own(tensor: Tensor) -> Tensor:
    """Each element once, so that an expanded tensor can be written."""
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(shape, tensor.stride())


def spread(count: int, bound: int, like: Tensor) -> Tensor:
    """Numbers below `bound` in random order, which repeat only if they must."""
    return torch.randperm(max(count, bound), device=like.device)[:count] % bound


def fill_distinct(index: Tensor, bound: int, dim: int) -> None:
    lines = torch.atleast_1d(own(index)).movedim(dim, -1)
    starts = torch.randint(bound, (*lines.shape[:-1], 1), device=index.device)
    lines.copy_((starts + spread(lines.shape[-1], bound, index)) % bound)


def below(bound: Bound) -> Rule:
    return lambda index, a: own(index).random_(bound(a))


def distinct(bound: Bound) -> Rule:
    """Within each row, as a token's experts are."""
    return lambda index, a: fill_distinct(index, bound(a), -1)


def along(a: SimpleNamespace) -> int:
    """The size of `input` along `dim`."""
    return a.input.shape[a.dim] if a.input.dim() else 1


def positive(statistic: Tensor, _: SimpleNamespace) -> None:
    own(statistic).uniform_(0.5, 2)


def scaled(weights: Tensor, _: SimpleNamespace) -> None:
    """So that products with these matrices stay within fp16."""
    own(weights).mul_(weights.shape[-1] ** -0.5)
