"""A workload: how to build its arguments, the least it must move, and what is asked of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.describe import specs_of
from opreg.core.op import Op, Target
from opreg.core.plan import Plan
from opreg.core.tensors import tensors_in, twin
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning
from opreg.runtime.planned import Planned, plan_specs
from opreg.runtime.registry import modules_in, portable_ops

SECTOR_BYTES = 32
SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Goal(NamedTuple):
    floors: float  # at most this multiple of the floor...
    speedup: float | None = None  # ...or else this many times faster than the best peer...
    over_eager: float | None = None  # ...or than eager, however low the floor
    ahead: bool = False  # of the best peer, however low the floor


NEAR_THE_FLOOR = Goal(inf)  # its floor counts only in the geometric mean
THRICE_EAGER = Goal(1.15, over_eager=3)
THRICE_EAGER_AND_AHEAD = Goal(1.15, over_eager=3, ahead=True)


class Case(NamedTuple):
    op: str
    name: str
    function: Callable[..., Any]  # in plain PyTorch; it takes the planner's arguments
    build: Callable[[], tuple[Any, ...]]  # on the default device
    bytes_read: Callable[..., int]  # and written, if in place: that may touch only some rows
    goal: Goal | None = None
    ours: Callable[..., Any] | None = None  # opreg's function, for an op that PyTorch lacks
    keywords: Mapping[str, Any] = {}  # for the planner alone; `function` has them built in
    inplace: bool = False
    compared: Callable[[Any], Any] = lambda result: result  # the part that `function` returns too
    liger: Callable[..., Any] | None = None  # Liger-Kernel's `function`; it may overwrite inputs

    def arguments(self, device: torch.device | str) -> tuple[Any, ...]:
        torch.manual_seed(0)
        with torch.device(device):
            return self.build()

    def fresh(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments, with a copy of any that a call overwrites."""
        return (twin(args[0]), *args[1:]) if self.inplace else args

    def floor_bytes(self, args: Sequence[Any], result: Any) -> int:
        written = [] if self.inplace else tensors_in(result)
        return self.bytes_read(*args) + sum(tensor.nbytes for tensor in written)

    def plan(self, op: Op, target: Target, args: Sequence[Any]) -> Plan:
        return self.planned(op, target, args).plan

    def planned(self, op: Op, target: Target, args: Sequence[Any]) -> Planned:
        keywords = dict(zip(self.keywords, specs_of(self.keywords.values(), [])))
        return plan_specs(op, target, specs_of(args, []), keywords, self.inplace)

    def judge(self, args: Sequence[Any], exact: bool) -> Callable[[Any], str | None]:
        """A function that says what is wrong with a result for these arguments, if anything."""
        native = self.function(*self.fresh(args))
        rerun, ambiguous = rerunning(self.function, args), portable_ops()[self.op].ambiguous
        return lambda ours: mismatch(self.compared(ours), native, args, rerun, exact, ambiguous)


class Workloads(NamedTuple):
    """What a module in `operators/` declares, as `WORKLOADS`, for one op or family."""

    benchmarks: Sequence[Case]
    # Cases with a result of about the given bytes. Their shapes are not the benchmarks'.
    samples: Sequence[Callable[[int], Case]]
    small: Sequence[Case]  # timed on the host
    growing: Callable[[int], Case]  # a small call, at another size for each number


@cache
def all_workloads() -> dict[str, Workloads]:
    """By the name of their op or family."""
    found = [vars(module).get("WORKLOADS") for module in modules_in("opreg.operators", True)]
    named = {
        portable_ops()[each.benchmarks[0].op].config_name: each for each in filter(None, found)
    }
    return dict(sorted(named.items()))


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def sector_bytes(tensor: Tensor, mark: Callable[[Tensor], object] | None = None) -> int:
    """Bytes in the sectors that hold the tensor's elements, or those that `mark` sets to true."""
    if mark is None and tensor.is_contiguous():
        return tensor.nbytes
    per_sector = SECTOR_BYTES // tensor.itemsize
    sectors = tensor.untyped_storage().nbytes() // SECTOR_BYTES + 1
    touched = torch.zeros(sectors, per_sector, dtype=torch.bool, device=tensor.device)
    shape = [
        size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    view = touched.as_strided(shape, tensor.stride(), tensor.storage_offset())
    if mark is None:
        view.fill_(True)
    else:
        mark(view)
    return int(touched.any(1).sum()) * SECTOR_BYTES
