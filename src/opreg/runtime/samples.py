"""An op's sample calls, which serve `tune`, `check`, `bench` and the tests alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from inspect import signature
from itertools import starmap
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.describe import specs_of
from opreg.core.op import Op, Target
from opreg.core.plan import Plan
from opreg.core.tensors import tensors_in, with_copies
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning
from opreg.runtime.custom_op import CustomOp
from opreg.runtime.edges import Edge
from opreg.runtime.planned import Planned, plan_specs
from opreg.runtime.registry import modules_in, op_behind, portable_ops

SECTOR_BYTES = 32
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHORT_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}


class Goal(NamedTuple):
    floors: float  # at most this multiple of the floor...
    speedup: float | None = None  # ...or else this many times faster than the best peer...
    over_eager: float | None = None  # ...or than eager, however low the floor
    ahead: bool = False  # of the best peer, however low the floor


class Pace(NamedTuple):
    """The goal of a case that arithmetic bounds, and whose floor therefore says nothing."""

    ratio: float  # at least so many times as fast...
    of: str = "eager"  # ...as this peer
    forced: bool = False  # else under a plain `enable()`


NEAR_THE_FLOOR = Goal(inf)  # its floor counts only in the geometric mean
AT_BANDWIDTH = Goal(1.15)
THRICE_EAGER = Goal(1.15, over_eager=3)
THRICE_EAGER_AND_AHEAD = Goal(1.15, over_eager=3, ahead=True)


class Case(NamedTuple):
    op: str
    name: str
    function: Callable[..., Any]  # in plain PyTorch; it takes the planner's arguments
    build: Callable[[], tuple[Any, ...]]  # on the default device
    bytes_read: Callable[..., int]  # and written, if in place: that may touch only some rows
    goal: Goal | Pace | None = None
    ours: Callable[..., Any] | None = None  # opreg's function, for an op that PyTorch lacks
    keywords: Mapping[str, Any] = {}  # for the planner alone; `function` has them built in
    inplace: bool = False
    fills: bool = False  # the last argument is `out`
    compared: Callable[[Any], Any] = lambda result: result  # the part that `function` returns too
    liger: Callable[..., Any] | None = None  # Liger-Kernel's `function`; it may overwrite inputs
    flash: Callable[..., Any] | None = None  # `function` on PyTorch's flash attention
    without: tuple[str, ...] = ()  # the ops that the peer "opreg without" leaves out

    def arguments(self, device: torch.device | str) -> tuple[Any, ...]:
        torch.manual_seed(0)
        with torch.device(device):
            return self.build()

    def fresh(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments, with a copy of any that a call overwrites."""
        return with_copies(args) if self.inplace or self.fills else args

    def floor_bytes(self, args: Sequence[Any], result: Any) -> int:
        written = [] if self.inplace else tensors_in(result)
        return self.bytes_read(*args) + sum(tensor.nbytes for tensor in written)

    def plan(self, op: Op, target: Target, args: Sequence[Any]) -> Plan:
        return self.planned(op, target, args).plan

    def planned(self, op: Op, target: Target, args: Sequence[Any]) -> Planned:
        args, keywords = self.for_planner(args)
        keywords = dict(zip(keywords, specs_of(keywords.values(), [])))
        return plan_specs(op, target, specs_of(args, []), keywords, self.inplace)

    def for_planner(self, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        return (args[:-1], {"out": args[-1]}) if self.fills else (args, dict(self.keywords))

    def judge(self, args: Sequence[Any], exact: bool) -> Callable[[Any], str | None]:
        """A function that says what is wrong with a result for these arguments, if anything."""
        native = self.function(*self.fresh(args))
        rerun, op = rerunning(self.function, args), portable_ops()[self.op]
        return lambda ours: mismatch(
            self.compared(ours), native, args, rerun, exact, op.ambiguous, op
        )


class Workloads(NamedTuple):
    """Cases of one op or family. Any that a module in `operators/` holds are found."""

    benchmarks: Sequence[Case]
    # Cases with a result of about the given bytes. Their shapes are not the benchmarks'.
    samples: Sequence[Callable[[int], Case]]
    small: Sequence[Case]  # timed on the host
    growing: Callable[[int], Case]  # a small call, at another size for each number
    edges: Sequence[Edge] = ()


def samples(
    op: Op | CustomOp,
    *,
    tune: Sequence[tuple[Any, ...]] = ((),),
    bench: Sequence[tuple[Any, ...]] = (),
    small: Sequence[tuple[Any, ...]] = ((4,),),
    edges: Sequence[Edge] = (),
    cost: int = 1,
    eager: Callable[..., Any] | None = None,
    reads: Callable[..., int] | None = None,
    liger_lacks: Sequence[str] = (),
    **fields: Any,
) -> Callable[[Callable[..., tuple[Any, ...]]], Workloads]:
    """Declare the decorated function as one that makes valid arguments for the op.

    Its first parameter is a length, such as the number of tokens, and the others have defaults.
    It makes its tensors on the default device, which may be `meta`. Further keywords are fields
    of `Case`, such as `goal`.

    Keyword args:
        tune: its other arguments, for each call that is tuned, checked and tested. The length is
            chosen to give the size that these need. Together they reach every shape class.
        bench: its arguments for each call that is timed on the device.
        small: the same, for those that are timed on the host.
        cost: by how much those calls are made smaller, if the op is slow for its bytes.
        eager: how one would write the op in PyTorch. By default, the reference.
        reads: the least bytes that a call reads, given its arguments. By default, all of them.
        liger_lacks: words in the names of the cases that `liger` cannot run.
    """
    declared = op_behind(op)
    function = eager or declared.reference
    if function is None:
        raise TypeError(f"the samples of {declared.name} need `eager`, PyTorch's function for it")
    fields = {"ours": None if declared.overloads else declared.function} | fields

    def declare(make: Callable[..., tuple[Any, ...]]) -> Workloads:
        parameters = list(signature(make).parameters)

        def case(*shape: Any) -> Case:
            name = ", ".join(filter(None, map(_shown, parameters, shape)))
            build = partial(make, *shape)
            made = Case(declared.name, name, function, build, reads or _all_bytes, **fields)
            return made._replace(liger=None) if any(word in name for word in liger_lacks) else made

        def sized(rest: tuple[Any, ...], size: int) -> Case:
            growth = _growth(make, getattr(op, "fake", function), rest)
            return case(max(2, size // (cost * growth)), *rest)

        tuned = [partial(sized, rest) for rest in tune]
        return Workloads([*starmap(case, bench)], tuned, [*starmap(case, small)], case, edges)

    return declare


def _shown(parameter: str, value: Any) -> str:
    if isinstance(value, bool):
        return parameter * value
    if isinstance(value, str):
        return value
    return SHORT_NAMES[value] if isinstance(value, torch.dtype) else f"{parameter} {value}"


def _all_bytes(*args: Any) -> int:
    return sum(map(sector_bytes, tensors_in(args)))


@cache
def _growth(make: Callable[..., Any], function: Callable[..., Any], rest: tuple[Any, ...]) -> int:
    """The most bytes that a unit of length adds to any tensor of the call."""

    def sizes(length: int) -> list[int]:
        with torch.device("meta"):
            args = make(length, *rest)
            return [tensor.nbytes for tensor in tensors_in([args, function(*args)])]

    return max(1, *[(long - short) // 64 for short, long in zip(sizes(64), sizes(128))])


@cache
def all_workloads() -> dict[str, Workloads]:
    """By the name of their op or family."""
    named: dict[str, Workloads] = {}
    for module in modules_in("opreg.operators", True):
        for found in [each for each in vars(module).values() if isinstance(each, Workloads)]:
            name = portable_ops()[found.growing(1).op].config_name
            named[name] = _joined(named[name], found) if name in named else found
    return dict(sorted(named.items()))


def _joined(first: Workloads, second: Workloads) -> Workloads:
    lists = [name for name in first._fields if name != "growing"]
    joined: Any = {name: [*getattr(first, name), *getattr(second, name)] for name in lists}
    return first._replace(**joined)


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
