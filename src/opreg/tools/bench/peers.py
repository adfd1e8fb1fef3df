"""The contenders. Each turns a case into the function to time, for the length of a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

import opreg
from opreg.core.tensors import map_tensors, twin
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import Case
from opreg.tools.bench.autotuning import hasten_autotuning

Function = Callable[..., Any]

_numbers = count()


def entry_point(case: Case) -> Function:
    """What reaches the case's op inside a scope: PyTorch's function, or else opreg's own."""
    op = portable_ops()[case.op]
    return case.ours or (None if op.overloads else op.function) or case.function


@contextmanager
def _opreg(case: Case, force: bool) -> Iterator[Function]:
    with opreg.use(force=force):
        yield entry_point(case)


@contextmanager
def _opreg_without(case: Case) -> Iterator[Function]:
    with opreg.use(exclude=case.without):
        yield entry_point(case)


@contextmanager
def _eager(case: Case) -> Iterator[Function]:
    yield case.function


@contextmanager
def _compile(case: Case) -> Iterator[Function]:
    yield _compiled(case.function, case.name)


@cache
def _compiled(function: Function, _name: str) -> Function:
    def call(*args: Any) -> Any:
        return function(*args)

    # Sizes are dynamic only after they have changed, as for any user. Dynamo notes such changes
    # under the code's name, so each case has its own.
    call.__code__ = call.__code__.replace(co_name=f"case{next(_numbers)}")
    return torch.compile(call)


@contextmanager
def _flag_gems(case: Case) -> Iterator[Function]:
    hasten_autotuning()
    import flag_gems

    def moe_sum(input: Tensor) -> Tensor:
        output = input.new_empty(input.shape[0], input.shape[2])
        flag_gems.moe_sum(input, output)
        return output

    # All of its ops, as its users have them, but the one that the clock flushes the cache with.
    with flag_gems.use_gems(exclude=["zero_"]):
        # Of PyTorch's kinds of attention it replaces only flash, which may not be the default.
        yield moe_sum if case.op == "moe_sum" and not case.ours else case.flash or case.function


@contextmanager
def _given(peer: str, case: Case) -> Iterator[Function]:
    yield getattr(case, peer)


def takes_part(peer: str, case: Case) -> bool:
    """Liger and flash have only some layers, and few cases leave ops out. Others run any case."""
    if peer == "opreg without":
        return bool(case.without)
    return peer not in ("liger", "flash") or getattr(case, peer) is not None


def own_arguments(peer: str, case: Case, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with a copy of any that the peer's call may overwrite."""
    return map_tensors(twin, args) if peer == "liger" else case.fresh(args)


PEERS: dict[str, Callable[[Case], AbstractContextManager[Function]]] = {
    "opreg": partial(_opreg, force=True),
    "opreg unforced": partial(_opreg, force=False),
    "opreg without": _opreg_without,
    "eager": _eager,
    "compile": _compile,
    "flaggems": _flag_gems,
    "liger": partial(_given, "liger"),
    "flash": partial(_given, "flash"),
}
RIVALS = ("eager", "compile", "flaggems", "liger", "flash")
