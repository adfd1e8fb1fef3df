"""All that decides what a stack of layers does, and a quick test that none of it has changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from opreg.core.torch_private import (
    INERT_ATTRIBUTES,
    fully_sharded_modules,
    has_gradient_hooks,
    hooks_of,
    is_bare,
    is_compiled_in_place,
    parameters_of,
)
from opreg.models.padding.readers import Readers
from opreg.models.stock import Unknown, Watched, is_unpatched, watch
from opreg.models.swap import swap_of

PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device)
# Whose hooks do the same for any shape: they gather weights, or collect outputs.
_HARMLESS_HOOKS = ("torch.distributed.fsdp.", "transformers.utils.output_capturing")
_KEPT, _MOST_MISSES = 8, 16
_UNHOOKED = nn.Module()


class _Same:
    """Equal to what gives the same key. It keeps nothing alive."""

    def __init__(self, key: Callable[[Any], Any], value: Any) -> None:
        self.key, self.was = key, key(value)

    def __eq__(self, other: object) -> bool:
        return self.key(other) == self.was


def is_config(value: Any) -> bool:
    return hasattr(type(value), "get_text_config")


def frozen(value: Any) -> Any:
    """Equal to the value until that changes. Python compares the most of it in C."""
    if isinstance(value, PLAIN_VALUES) or is_config(value):
        return value
    if isinstance(value, dict):
        return {name: _frozen_entry(name, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(frozen, value))
    if type(value) is set:
        return set(value)
    if isinstance(value, nn.Module):
        return weakref.proxy(value)
    return _Same(type if isinstance(value, Tensor) else _identity, value)


def _identity(value: Any) -> Any:
    """Trainers turn checkpointing off and on in each step, which makes its function anew."""
    if type(value) is not partial:
        return id(value)
    given: dict[Any, Any] = {"": value.func, **dict(enumerate(value.args)), **value.keywords}
    return {key: it if isinstance(it, PLAIN_VALUES) else id(it) for key, it in given.items()}


def _watching(hooks: Any) -> list[Any]:
    """Each time, checkpointing also adds another of its hooks."""
    return [key for key, hook in hooks.items() if not _is_harmless(hook)]


def _frozen_entry(name: Any, value: Any) -> Any:
    if name in INERT_ATTRIBUTES:
        return value
    if str(name).endswith("forward_hooks") and value:
        return _Same(_watching, value)
    # Dynamic RoPE notes the longest length so far.
    return _Same(type, value) if str(name).endswith("max_seq_len_cached") else frozen(value)


def are_equal(was: Any, now: Any) -> bool:
    with suppress(ReferenceError, RuntimeError):  # a module has gone, or a number is a tensor now
        return was is now or bool(was == now)
    return False


class State:
    """Of a stack and all its modules, at one time."""

    def __init__(self, stack: nn.Module) -> None:
        modules = [*stack.modules()]
        self.modules = [weakref.ref(each) for each in modules]
        self.owners = [weakref.ref(each) for each in modules if parameters_of(each)]
        self.kinds = [*map(type, modules)]
        self.attributes = [frozen(vars(each)) for each in modules]
        configs = {id(it): it for each in modules for it in vars(each).values() if is_config(it)}
        self.configs = [vars(each) for each in configs.values()]
        self.settings = frozen(self.configs)
        self.watched: Watched = []
        for kind in set(self.kinds):
            swap = swap_of(kind)
            self.watched += watch(kind, "forward")
            self.watched += watch(swap.stock, "forward") if swap else []
        self.recomputes_reentrantly = any(map(reentrant_functions, modules))
        self.findings: dict[Any, Any] = {}  # by the form of the call
        self.readers = Readers()

    def holds(self) -> bool:
        modules: list[Any] = [each() for each in self.modules]
        return (
            self.kinds == [*map(type, modules)]
            and are_equal(self.attributes, [*map(vars, modules)])
            and are_equal(self.settings, self.configs)
            and is_unpatched(self.watched)
        )

    def may_replay(self) -> bool:
        if not self.recomputes_reentrantly:
            return not fully_sharded_modules()  # which would take every rank, and freed weights
        # The replay's gradient would come apart from the layer's, and DDP or a hook expects one.
        is_parallel = distributed.is_available() and distributed.is_initialized()
        return not (is_parallel or any(map(has_gradient_hooks, self.parameters())))

    def parameters(self) -> list[Tensor]:
        owned = (parameters_of(each()).values() for each in self.owners)  # type: ignore[arg-type]
        return [each for some in owned for each in some if each is not None]


class _History:
    """A program goes back and forth between a few states, as between training and evaluation."""

    def __init__(self) -> None:
        self.states: list[State] = []
        self.misses = 0


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()


def state_of(stack: nn.Module) -> State | None:
    """`None` where every module is hooked, or the stack changes with each call."""
    if not is_bare(_UNHOOKED):
        return None
    history = _histories.get(stack) or _histories.setdefault(stack, _History())
    state = next((each for each in history.states if each.holds()), None)
    history.misses = history.misses + 1 if state is None else 0
    if state is None and (history.misses < _MOST_MISSES or history.misses.bit_count() == 1):
        history.states = [state := State(stack), *history.states[: _KEPT - 1]]
    return state


def need_unwatched(module: nn.Module) -> None:
    """Raises `Unknown` if somebody would see the shapes of the module's call."""
    if "forward" in vars(module) or is_compiled_in_place(module):
        raise Unknown("has been compiled, or has had its forward replaced")
    if not all(map(_is_harmless, hooks_of(module))):
        raise Unknown("has hooks")


def _is_harmless(hook: Any) -> bool:
    home, name = (getattr(hook, each, "") or "" for each in ("__module__", "__name__"))
    # Checkpointing puts this one on the embedding.
    needs_grad = name.startswith("make_inputs_require_grad")
    return home.startswith(("transformers.", "peft.") if needs_grad else _HARMLESS_HOOKS)


def reentrant_functions(module: nn.Module) -> list[str]:
    """The names of those by which it checkpoints its calls in the reentrant way."""
    if not getattr(module, "gradient_checkpointing", True):
        return []
    return [
        name
        for name, each in vars(module).items()
        if "checkpoint" in name and callable(each)
        if getattr(each, "keywords", {}).get("use_reentrant") is not False
    ]
