"""The code that a layer runs before it is swapped: whose it is, and what it calls."""

from __future__ import annotations

import inspect
import sys
from types import CellType, FunctionType
from typing import Any

from torch import nn

from opreg.models.contained import instructions_of, outside_name

# Whose decorators may wrap a layer's code. Any other wrapper is somebody's patch.
_DECORATORS = ("transformers.", "kernels.", "torch.utils._contextlib")  # the last has `no_grad`
# Whose decorators only choose how to call it: under a checkpoint, or with the hub's kernels.
_PLUMBING = ("transformers.modeling_layers", "transformers.integrations.hub_kernels", "kernels.")
_BLIND_SPOTS = {"random", "isinstance", "issubclass", "is_tensor", "callable", "environ", "getenv"}

Watched = list[tuple[Any, str, Any]]  # a class or a file, a name in it, and what that named


class Unknown(Exception):
    """Why a layer cannot be trusted to compute what its fused form does."""


def is_own(function: Any, module: str) -> bool:
    """Whether the function was written in that module. `functools.wraps` cannot feign this."""
    return getattr(function, "__globals__", {}).get("__name__") == module


def _is_hub_function(function: Any) -> bool:
    return isinstance(function, nn.Module) and hasattr(type(function), "kernel_layer_name")


def undecorated(function: Any) -> Any:
    if _is_hub_function(function) and "forward" not in vars(function):
        # The `kernels` package makes a module of each function that the hub can replace.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    while inspect.isfunction(function):
        if not hasattr(function, "__wrapped__"):
            return function
        if not function.__globals__.get("__name__", "").startswith(_DECORATORS):
            break
        function = function.__wrapped__
    raise Unknown(f"its {getattr(function, '__name__', 'code')} has been replaced")


def without_plumbing(function: Any) -> Any:
    while hasattr(function, "__wrapped__") and function.__globals__["__name__"].startswith(
        _PLUMBING
    ):
        function = function.__wrapped__
    return function


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that the function mentions."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def need_contained(function: Any) -> None:
    """Raises `Unknown` for code that it is not safe to run on symbols."""
    if name := outside_name(function):
        raise Unknown(f"its code uses {name}, which opreg cannot follow")


def need_traceable(function: Any) -> None:
    """Raises `Unknown` for code that may branch on something that a trace cannot see."""
    need_contained(function)
    for name in names_in(function):
        if name in _BLIND_SPOTS or "autocast" in name:
            raise Unknown(f"its code uses {name}, which opreg cannot follow")


def file_of(function: Any) -> Any:
    """The module whose globals the function reads, or `None` for code that was never imported."""
    names = undecorated(function).__globals__
    file = sys.modules.get(names.get("__name__"))
    return file if getattr(file, "__dict__", None) is names else None


def watch(owner: Any, name: str) -> Watched:
    """A function, and the functions and constants that it may name. A patch to any changes it."""
    found = [(owner, name, getattr(owner, name))]
    for *_, function in found:
        try:
            file, function = file_of(function), undecorated(function)
        except Unknown:
            continue
        for each in names_in(function):
            helper = getattr(file, "__dict__", {}).get(each, ...)
            is_new = not any(file is seen and each == called for seen, called, _ in found)
            if isinstance(helper, FunctionType | nn.Module | int | float | str | None) and is_new:
                found.append((file, each, helper))
    return found


def is_unpatched(watched: Watched) -> bool:
    return all(getattr(owner, name, None) is function for owner, name, function in watched)


class _Globals(dict[str, Any]):
    """Some names of its own, over the live ones of a file."""

    file: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.file[name]


def rebound(function: Any, names: dict[str, Any]) -> Any:
    """A copy of the function, inside its decorators, for which these globals have other values."""
    if inner := getattr(function, "__wrapped__", None):
        return around(function, rebound(inner, names))
    if any(each.opname == "STORE_GLOBAL" for each in instructions_of(function.__code__)):
        raise Unknown(f"its {function.__name__} sets a global")
    return with_globals(function, names, function.__closure__)


def around(wrapper: Any, function: Any) -> Any:
    """A copy of a decorator's wrapper, which calls this function in place of its own."""
    cells, own = wrapper.__closure__ or (), wrapper.__wrapped__
    if not any(cell.cell_contents is own for cell in cells):
        raise Unknown(f"its {wrapper.__name__} has a decorator that opreg cannot see through")
    cells = tuple(CellType(function) if cell.cell_contents is own else cell for cell in cells)
    return _copied(wrapper, wrapper.__globals__, cells)


def with_globals(function: Any, names: dict[str, Any], cells: Any) -> Any:
    """A copy of the function itself, with these globals and this closure."""
    file = function.__globals__
    # Python reads the names with underscores straight from the dict.
    scope = _Globals({name: file[name] for name in file if name.startswith("__")} | names)
    scope.file = file
    return _copied(function, scope, cells)


def _copied(function: Any, scope: dict[str, Any], cells: Any) -> Any:
    made = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made
