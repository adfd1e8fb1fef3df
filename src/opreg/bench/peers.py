"""The contenders. Each turns a case into the function to time, for the length of a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor

import opreg
from opreg.bench.case import Case

Function = Callable[..., Tensor]


@contextmanager
def _opreg(case: Case, force: bool) -> Iterator[Function]:
    with opreg.use(force=force):
        patched = opreg.ops()[case.op].patched
        yield case.function if patched else case.ours or getattr(opreg, case.op)


@contextmanager
def _eager(case: Case) -> Iterator[Function]:
    yield case.function


@contextmanager
def _compile(case: Case) -> Iterator[Function]:
    torch.compiler.reset()
    # Sizes are dynamic only after they have changed, as for any user.
    yield torch.compile(lambda *args: case.function(*args), fullgraph=True)


@contextmanager
def _flag_gems(case: Case) -> Iterator[Function]:
    import flag_gems

    def moe_sum(input: Tensor) -> Tensor:
        output = input.new_empty(input.shape[0], input.shape[2])
        flag_gems.moe_sum(input, output)
        return output

    with flag_gems.use_gems(include=["gather", "cat", "vstack"]):
        yield moe_sum if case.op == "moe_sum" else case.function


PEERS: dict[str, Callable[[Case], AbstractContextManager[Function]]] = {
    "opreg": partial(_opreg, force=True),
    "opreg unforced": partial(_opreg, force=False),
    "eager": _eager,
    "compile": _compile,
    "flaggems": _flag_gems,
}
RIVALS = ("eager", "compile", "flaggems")
