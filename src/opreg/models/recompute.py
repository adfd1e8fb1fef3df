"""Make a checkpointed layer recompute by the path that its forward took.

Hooks and patches decide what a layer fuses, and so which tensors it saves. A non-reentrant
checkpoint pairs those of the two runs by their order alone, so the second run gets the first one's
answers, whatever has come or gone since. A reentrant one keeps nothing of the first run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial, wraps
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

from torch import is_grad_enabled, nn
from torch.compiler import is_compiling

from opreg.core.torch_private import checkpoint_of, pack_hook, saved_under, wrap_recomputation

Answer = TypeVar("Answer")


class _Forward:
    """Notes the answers to each question apart, as a hook may ask some of its own."""

    def __init__(self, checkpoint: Any) -> None:
        self.answers: dict[Any, list[Any]] = {}
        self.checkpoint = ref(checkpoint)
        self.saved: list[int | None] = []  # the checkpoint's count, after each of our nodes

    def answer(self, key: Any, now: Any) -> Any:
        self.answers.setdefault(key, []).append(now)
        return now

    @property
    def modules(self) -> set[int]:
        """The ids of those that were asked about."""
        return {module for _, module in self.answers}


class _Recomputation:
    def __init__(self, forward: _Forward) -> None:
        self.answers: dict[Any, Iterator[Any]] = {k: iter(v) for k, v in forward.answers.items()}
        self.modules, self.checkpoint = forward.modules, forward.checkpoint
        self.saved = iter(forward.saved)

    def answer(self, key: Any, now: Any) -> Any:
        return next(self.answers[key], now) if key in self.answers else now


_forwards: WeakKeyDictionary[Any, _Forward] = WeakKeyDictionary()  # by checkpoint
_runs: WeakKeyDictionary[Any, _Forward | _Recomputation] = WeakKeyDictionary()  # by pack hook


def _run_now() -> _Forward | _Recomputation | None:
    if not is_grad_enabled() or is_compiling():
        return None
    if not isinstance(hook := pack_hook(), FunctionType):  # a user's may be any callable
        return None
    if hook in _runs:
        return _runs[hook]
    checkpoint, recomputes = checkpoint_of(hook)
    if checkpoint is None:
        return None
    forward = _forwards.setdefault(checkpoint, _Forward(checkpoint))
    return _runs.setdefault(hook, _Recomputation(forward) if recomputes else forward)


def was_stock(module: nn.Module) -> bool:
    """Whether this recomputes a forward that ran before the module was accelerated."""
    run = _run_now()
    return isinstance(run, _Recomputation) and id(module) not in run.modules


class Role(Enum):
    """That of an autograd node under a non-reentrant checkpoint."""

    NONE = auto()
    SAVING = auto()
    # A recomputation stops once it has saved its last tensor, so nobody reads this one's results.
    # PyTorch's own matmul saves before it runs, and is spared in that way.
    LAST = auto()


def apply_node(apply: Callable[..., Answer], *args: Any) -> Answer:
    """`apply(role, *args)`, for a node that saves something."""
    run = _run_now()
    if run is None:
        return apply(Role.NONE, *args)
    if isinstance(run, _Recomputation):
        saved = next(run.saved, None)
        is_last = saved is not None and saved == saved_under(run.checkpoint())
        return apply(Role.LAST if is_last else Role.SAVING, *args)
    result = apply(Role.SAVING, *args)
    run.saved.append(saved_under(run.checkpoint()))
    return result


def keep_for_backward(classes: dict[nn.Module, type]) -> None:
    """Modules that are about to lose these classes get them back for what they must recompute."""
    for checkpoint, forward in [*_forwards.items()]:
        asked = forward.modules
        if own := {module: kind for module, kind in classes.items() if id(module) in asked}:
            wrap_recomputation(checkpoint, partial(_with_classes, own))


def _with_classes(classes: dict[nn.Module, type], run: Any, *args: Any, **kwargs: Any) -> Any:
    before = {module: type(module) for module in classes}
    try:
        _set_classes(classes)
        return run(*args, **kwargs)
    finally:
        _set_classes(before)


def _set_classes(classes: dict[nn.Module, type]) -> None:
    for module, kind in classes.items():
        module.__class__ = kind


def as_in_forward(question: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    """For a question about a module, which asks no other such question."""

    @wraps(question)
    def ask(module: Any) -> Answer:
        now, run = question(module), _run_now()
        return now if run is None else run.answer((question, id(module)), now)

    return ask
