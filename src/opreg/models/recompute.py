"""Make a checkpointed layer recompute by the path that its forward took.

Hooks and patches decide what a layer fuses, and so which tensors it saves. A non-reentrant
checkpoint pairs those of the two runs by their order alone, so the second run gets the first one's
answers, whatever has come or gone since. A reentrant one keeps nothing of the first run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import wraps
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import is_grad_enabled
from torch.compiler import is_compiling

from opreg.core.torch_private import checkpoint_of, pack_hook

Answer = TypeVar("Answer")


class _Forward:
    """Notes the answers to each question apart, as a hook may ask some of its own."""

    def __init__(self) -> None:
        self.answers: dict[Any, list[Any]] = {}

    def answer(self, key: Any, now: Any) -> Any:
        self.answers.setdefault(key, []).append(now)
        return now


class _Recomputation:
    def __init__(self, forward: _Forward) -> None:
        self.answers: dict[Any, Iterator[Any]] = {k: iter(v) for k, v in forward.answers.items()}

    def answer(self, key: Any, now: Any) -> Any:
        return next(self.answers[key], now) if key in self.answers else now


_forwards: WeakKeyDictionary[Any, _Forward] = WeakKeyDictionary()  # by checkpoint
_runs: WeakKeyDictionary[Any, _Forward | _Recomputation] = WeakKeyDictionary()  # by pack hook


def _run_of(hook: Any) -> _Forward | _Recomputation | None:
    if not isinstance(hook, FunctionType):  # a user's, which may be any callable
        return None
    if hook in _runs:
        return _runs[hook]
    checkpoint, recomputes = checkpoint_of(hook)
    if checkpoint is None:
        return None
    forward = _forwards.setdefault(checkpoint, _Forward())
    return _runs.setdefault(hook, _Recomputation(forward) if recomputes else forward)


def as_in_forward(question: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    """For a question about a module, which asks no other such question."""

    @wraps(question)
    def ask(module: Any) -> Answer:
        now = question(module)
        if not is_grad_enabled() or is_compiling() or (hook := pack_hook()) is None:
            return now
        run = _run_of(hook)
        return now if run is None else run.answer((question, id(module)), now)

    return ask
