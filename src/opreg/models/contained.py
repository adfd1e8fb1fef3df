"""Whether code keeps to its arguments, read from its bytecode before it is ever run.

A trace would miss a later change to outside state, and would itself repeat a write to it.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from logging import Logger
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

_LIBRARIES = ("torch", "transformers", "kernels", "math", "typing")
_EFFECTS = {"print", "open", "input", "eval", "exec", "globals", "breakpoint"}  # of the builtins
_STATE = {"manual_seed", "seed", "distributed", "is_initialized", "save"}  # of PyTorch
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its lambdas, comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from instructions_of(each)


def outside_name(function: Any, callers: tuple[Any, ...] = ()) -> str | None:
    """A name through which the function, or one that it calls, may reach state that can change."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType) or function in callers:
        return None
    if _is_library(function.__globals__.get("__name__")):
        return None
    code, named = function.__code__, {}
    for each in instructions_of(code):
        name = each.argval
        if each.opname in ("STORE_GLOBAL", "IMPORT_NAME"):
            return name
        if each.opname == "STORE_DEREF" and name in code.co_freevars:
            return name
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and name in _STATE:
            return name
        if each.opname == "LOAD_GLOBAL" and name in function.__globals__:
            named[name] = function.__globals__[name]
        elif each.opname == "LOAD_GLOBAL" and name in _EFFECTS:
            return name
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            named[name] = cell.cell_contents
    for name, value in named.items():
        if isinstance(value, FunctionType):
            if found := outside_name(value, (*callers, function)):
                return found
        elif name not in ("__class__", "ALL_ATTENTION_FUNCTIONS") and not is_fixed(value):
            return name
    return None


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_fixed, value))
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, type):  # a model's output is a dict or a tuple
        return _is_library(value.__module__) or issubclass(value, dict | tuple | Exception)
    if inspect.isbuiltin(value):
        return _is_library(value.__module__)
    # The `kernels` package wraps a model's functions as modules of this name.
    is_hub_function = isinstance(value, nn.Module) and type(value).__name__ == "Func"
    is_hub_function &= _is_library(type(value).__module__)
    return is_hub_function or isinstance(value, (*_CONSTANTS, Logger))
