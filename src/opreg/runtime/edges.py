"""What ops build their edge cases from, which `opreg check` runs after their samples."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.complex64),
)

# Takes a function that copies a tensor to the device, and calls one of opreg's ops.
Mover = Callable[[Tensor], Tensor]


class Edge(NamedTuple):
    op: str
    name: str
    call: Callable[[Mover], Any]


def whole_numbers(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randint(2 if dtype == torch.bool else 120, shape).to(dtype)


def edges_of_rows(op: str, function: Callable[[Tensor], Any]) -> list[Edge]:
    """For a function of one matrix."""
    return [
        Edge(op, "past 2^31", partial(_past_int32, function)),
        Edge(op, "NaN and infinities", partial(_special_values, function)),
    ]


def _past_int32(function: Callable[[Tensor], Any], to: Mover) -> Any:
    return function(far_apart(to, 64))


def _special_values(function: Callable[[Tensor], Any], to: Mover) -> Any:
    values = torch.randn(5, 67)
    values[0, 66], values[1, 3], values[2, 9], values[3] = nan, inf, -inf, -inf
    return function(to(values))


def into_a_slice(write: Callable[[Tensor], object], to: Mover) -> Tensor:
    whole = to(whole_numbers(12, 80))
    write(whole[1:11, 3:70])
    return whole


def far_apart(to: Mover, *shape: int) -> Tensor:
    """Offsets pass 2**31 elements along dim 0, though the view is small."""
    values = to(whole_numbers(3, *shape, dtype=torch.float16))
    return values.new_empty_strided(values.shape, (2**30 + 64, *values.stride()[1:])).copy_(values)
