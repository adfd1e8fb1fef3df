"""The cases of `opreg check`: every shape class, then dtypes, layouts and edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opreg
from opreg.core.tensors import map_tensors
from opreg.runtime.samples import Case, all_workloads
from opreg.tools.bench.peers import entry_point

SAMPLE_BYTES = 2**18  # several blocks for every kernel
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.complex64),
)

# Takes a function that copies a tensor to the device, and calls one of opreg's ops.
Mover = Callable[[Tensor], Tensor]


class Check(NamedTuple):
    op: str
    name: str
    call: Callable[[Mover], Any]


def checks(device: str) -> Iterator[Check]:
    for workloads in all_workloads().values():
        for case in (sample(SAMPLE_BYTES) for sample in workloads.samples):
            # On the device, as the dtypes of what a forward pass saves depend on it.
            arguments = cache(partial(case.arguments, device))
            yield Check(case.op, case.name, partial(_sample, case, arguments))
    for dtype in DTYPES:
        yield Check("gather", f"{dtype} by element", partial(_gather, dtype, 0))
        yield Check("gather", f"{dtype} by line", partial(_gather, dtype, 1))
        yield Check("cat", f"{dtype}", partial(_cat, dtype, dtype))
        yield Check("cat", f"{dtype} with bf16", partial(_cat, dtype, torch.bfloat16))
        yield Check("copy_", f"{dtype} from a transpose", partial(_copy, dtype))
        yield Check("index_select", f"{dtype}", partial(_index_select, dtype))
    for op, function in _OF_ONE_TENSOR.items():
        yield Check(op, "past 2^31", partial(_past_int32, function))
        yield Check(op, "NaN and infinities", partial(_special_values, function))
    for name, (op, call) in _EDGES.items():
        yield Check(op, name, call)


def _sample(case: Case, arguments: Callable[[], Any], to: Mover) -> Any:
    return entry_point(case)(*map_tensors(to, arguments()))


def _values(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randint(2 if dtype == torch.bool else 120, shape).to(dtype)


def _gather(dtype: torch.dtype, dim: int, to: Mover) -> Tensor:
    return opreg.gather(to(_values(67, 67, dtype=dtype)), dim, to(torch.randint(67, (50, 61))))


def _cat(first: torch.dtype, second: torch.dtype, to: Mover) -> Tensor:
    return opreg.cat([to(_values(9, 67, dtype=first)), to(_values(9, 61, dtype=second))], 1)


def _copy(dtype: torch.dtype, to: Mover) -> Tensor:
    return to(_values(61, 67, dtype=dtype)).copy_(to(_values(67, 61, dtype=dtype)).t())


def _index_select(dtype: torch.dtype, to: Mover) -> Tensor:
    return to(_values(67, 61, dtype=dtype)).index_select(0, to(torch.randint(67, (50,))))


def _past_int32(function: Callable[[Tensor], Any], to: Mover) -> Any:
    return function(_far_apart(to, 64))


def _special_values(function: Callable[[Tensor], Any], to: Mover) -> Any:
    values = torch.randn(5, 67)
    values[0, 66], values[1, 3], values[2, 9], values[3] = nan, inf, -inf, -inf
    return function(to(values))


def _into_a_slice(write: Callable[[Tensor], object], to: Mover) -> Tensor:
    whole = to(_values(12, 80))
    write(whole[1:11, 3:70])
    return whole


def _far_apart(to: Mover, *shape: int) -> Tensor:
    """Offsets pass 2**31 elements along dim 0, though the view is small."""
    values = to(_values(3, *shape, dtype=torch.float16))
    return values.new_empty_strided(values.shape, (2**30 + 64, *values.stride()[1:])).copy_(values)


_OF_ONE_TENSOR: dict[str, Callable[[Tensor], Any]] = {
    "mul": lambda x: x * x[:, :1],
    "sum": lambda x: x.sum(1),
    "argmax": lambda x: x.argmax(1),
    "softmax": lambda x: x.softmax(1),
    "cumsum": lambda x: x.cumsum(1),
    "topk": lambda x: x.topk(4).values,
}

_EDGES: dict[str, tuple[str, Callable[[Mover], Tensor]]] = {
    "negative int32 indices": (
        "gather",
        lambda to: opreg.gather(
            to(_values(9, 67)),
            1,
            to(torch.randint(-67, 67, (9, 99), dtype=torch.int32)),
            negative_indices=True,
        ),
    ),
    "rank 5, permuted": (
        "gather",
        lambda to: opreg.gather(
            to(_values(3, 5, 7, 6, 11).permute(4, 2, 0, 3, 1)),
            2,
            to(torch.randint(3, (10, 7, 19, 5, 3))),
        ),
    ),
    "gather into a slice": (
        "gather",
        lambda to: _into_a_slice(
            lambda out: opreg.gather(
                to(_values(5, 67)), 0, to(torch.randint(5, (10, 67))), out=out
            ),
            to,
        ),
    ),
    "gather past 2^31": (
        "gather",
        lambda to: opreg.gather(_far_apart(to, 64), 0, to(torch.full((2, 1), 2).expand(2, 64))),
    ),
    "an empty input of another rank": (
        "cat",
        lambda to: opreg.cat([to(_values(0)), to(_values(1, 2, 3, 8))], -2),
    ),
    "2,000 inputs": ("cat", lambda to: opreg.cat(to(_values(4000, 8)).split(2))),
    "cat into a slice": (
        "cat",
        lambda to: _into_a_slice(lambda out: opreg.cat([to(_values(5, 67))] * 2, out=out), to),
    ),
    "cat past 2^31": ("cat", lambda to: opreg.cat([_far_apart(to, 64)] * 2)),
    "70,000 tokens": ("moe_sum", lambda to: opreg.moe_sum(to(_values(70_000, 2, 4)))),
    "no tokens": ("moe_sum", lambda to: opreg.moe_sum(to(_values(0, 2, 8)))),
    "strided hidden dim": ("moe_sum", lambda to: opreg.moe_sum(to(_values(5, 999, 3).mT))),
    "moe_sum into a slice": (
        "moe_sum",
        lambda to: _into_a_slice(lambda out: opreg.moe_sum(to(_values(10, 4, 67)), out), to),
    ),
    "moe_sum past 2^31": ("moe_sum", lambda to: opreg.moe_sum(_far_apart(to, 2, 64))),
}
