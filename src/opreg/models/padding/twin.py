"""A stack as it was at an earlier call. The real one is left as it is: it may be running."""

from __future__ import annotations

from functools import partial
from operator import is_not
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from opreg.core.torch_private import CONTENTS, children_of, fully_sharded_modules, parameters_of
from opreg.models.padding.state import State, are_equal, reentrant_functions


def twin_of(state: State, weights: list[Tensor]) -> Any:
    """`weights` stand for its `parameters()`. `None` if more has changed than can be put back."""
    modules: list[Any] = [each() for each in state.modules]
    if None in modules or not all(map(_computes_alike, modules, state.attributes)):
        return None
    is_replaced = any(map(is_not, weights, state.parameters()))
    if is_replaced and fully_sharded_modules():  # which has freed the old ones
        return None
    twins = dict(zip(modules, map(_copy, modules, state.kinds, state.attributes)))
    unused = iter(weights)
    for module, twin in twins.items():
        children_of(twin).update({name: twins.get(it) for name, it in children_of(module).items()})
        parameters_of(twin).update(zip(_named(parameters_of(module)), unused))
    return twins[modules[0]]


def _is_switch(name: str, was: Any) -> bool:
    """Such as `training`, and those by which PEFT turns adapters on and off."""
    return (type(was) is bool and "hook" not in name) or name == "_active_adapter"


def _computes_alike(module: nn.Module, before: dict[str, Any]) -> bool:
    """A call may itself add hooks, or change dynamic RoPE."""
    now = vars(module)
    if "rope_type" in before or are_equal(before, now):
        return True
    return all(
        are_equal(was, now.get(name))
        or "hook" in name
        or _is_switch(name, was)
        or (now.get(name) is parameters_of(module) and _named(was) == _named(now[name]))
        for name, was in before.items()
    )


def _named(parameters: dict[str, Any]) -> list[str]:
    return [name for name, each in parameters.items() if each is not None]


def _copy(module: nn.Module, kind: Any, before: dict[str, Any]) -> nn.Module:
    twin, now = object.__new__(kind), vars(module)
    vars(twin).update(now, **{name: now[name].copy() for name in CONTENTS})
    vars(twin).update({name: was for name, was in before.items() if _is_switch(name, was)})
    for name in reentrant_functions(twin):  # through which `autograd.grad` cannot pass
        vars(twin)[name] = partial(checkpoint, use_reentrant=False)
    return twin
