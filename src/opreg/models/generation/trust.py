"""Whether a model's code does the same at every step, so that a replay may skip it.

That is so of the libraries' layers. Other code must keep to its module and its arguments.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import FunctionType
from typing import Any

import torch
from torch import nn

from opreg.core.tensors import PLAIN
from opreg.core.torch_private import (
    buffers_of,
    forbids_compiling,
    is_compiled_in_place,
    parameters_of,
)
from opreg.models.attention import Attention
from opreg.models.contained import instructions_of, is_fixed, outside_name
from opreg.models.eager import EAGER, formula_of
from opreg.models.stock import Unknown, Watched, file_of, names_in, watch
from opreg.models.swap import swap_of

_LIBRARIES = (
    *("torch.nn.", "torch.amp.", "torch.utils.", "torch.functional", "transformers.", "kernels."),
    *("peft.", "trl.", "accelerate.utils.operations", "opreg."),
    *("fla.", "causal_conv1d.", "mamba_ssm."),  # transformers' kernels for linear layers
)
_OWN_TYPES = (*_LIBRARIES, "builtins.", "torch.", "numpy.", "collections.", "functools.")
# The hooks that the libraries leave on a model, and that do nothing in decoding.
_HARMLESS = {"output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad"}
_LENGTHS = re.compile(r"mask\w*\W+(shape|size|dim|ndim)$|(cache|past)\w*\W+(update|layers)$")
_WRITES = {"append", "appendleft", "extend", "insert", "pop", "popleft", "remove", "clear", "add"}
_WRITES |= {"update", "setdefault", "rotate", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_ONCE = {"__init__", "_init_weights", "reset_parameters", "post_init"}  # no forward calls these


def is_library_code(function: Any) -> bool:
    """With all that it wraps."""
    functions = [*_functions_in(function)]
    return bool(functions) and all(map(_is_of_library, functions))


def need_harmless(hooks: list[Any], module: nn.Module | None, model: nn.Module) -> None:
    for hook in hooks:
        if getattr(hook, "__name__", "") not in _HARMLESS or not _is_of_library(hook):
            raise Unknown(f"{_name_of(module, model)} has a hook, which a replay would skip")


def need_steady(model: Any, device: torch.device) -> Watched:
    """Raises `Unknown`, or returns the code for which the answer holds."""
    watched: Watched = []
    parts = model, model.get_decoder()  # a model with images may say no for their sake
    if not any(getattr(each, "_can_compile_fullgraph", False) for each in parts):
        raise Unknown("transformers does not say that the model can use a cache of fixed size")
    # The names in the code of each class, and the functions of it that are the user's.
    classes: dict[type, tuple[set[str], list[Any]]] = {}
    for module in model.modules():
        try:
            _need_plain(module, device)
            if (kind := type(module)) not in classes:
                watched += (code := _code_of(kind))
                mentioned = {name for *_, function in code for name in names_in(function)}
                classes[kind] = mentioned, _users_code(code)
            mentioned, foreign = classes[kind]
            for function in (*foreign, *_held_functions(module, mentioned)):
                _need_no_writes(function, module)
                watched += _outside_values(function, [])
            _need_steady_eager(module, mentioned)
        except Unknown as reason:
            raise Unknown(f"{_name_of(module, model)}: {reason}") from None
    return watched


def handles_mask(watched: Watched) -> bool:
    """Whether the user's code may read the mask, which in a graph is longer than the text."""
    code = (each for it in _users_code(watched) for each in instructions_of(it.__code__))
    return any("mask" in str(each.argval) for each in code)


def _need_plain(module: nn.Module, device: torch.device) -> None:
    own = vars(module)
    if "_hf_hook" in own:
        raise Unknown("the hooks of a device_map or of offloading have taken its forward")
    if is_compiled_in_place(module) or ("forward" in own and not is_library_code(own["forward"])):
        raise Unknown("its forward has been compiled or replaced")
    for name, tensor in (parameters_of(module) | buffers_of(module)).items():
        if tensor is not None and type(tensor) not in PLAIN:
            raise Unknown(f"its {name} is a {type(tensor).__name__}")
        if tensor is not None and tensor.device != device:
            raise Unknown(f"its {name} is on {tensor.device}, and the inputs are on {device}")


def _code_of(kind: type) -> Watched:
    swap = swap_of(kind)
    watched = [(kind, name, getattr(kind, name)) for name in ("forward", "__call__")]
    watched += (swap.watched if swap else []) + watch(swap.stock if swap else kind, "forward")
    for base in kind.__mro__[:-1]:
        if not f"{base.__module__}.".startswith(_LIBRARIES) and "_opreg_swap" not in vars(base):
            names = [name for name in vars(base) if name not in _ONCE and name[:2] != "__"]
            for name in names:
                if inspect.isfunction(value := getattr(base, name, None)):
                    watched += watch(base, name)
                elif not inspect.ismethod(value):
                    watched.append((base, name, value))
    functions = _users_code(watched)
    for function in functions:
        _need_contained(function, is_traced=isinstance(swap, Attention))
    mentioned = {name for function in functions for name in names_in(function)}
    for _, name, value in watched:
        is_code = callable(value) or isinstance(value, property)
        if name in mentioned and not (is_code or is_fixed(value)):
            raise Unknown(f"its class has a {name}, which may change unseen")
    return watched


def _held_functions(module: Any, mentioned: set[str]) -> Iterator[Any]:
    """The user's functions that the code finds on this module."""
    for name in mentioned & vars(module).keys():
        if not f"{(kind := type(vars(module)[name])).__module__}.".startswith(_OWN_TYPES):
            if any(_foreign_functions(getattr(kind, it, None)) for it in (*mentioned, "__call__")):
                raise Unknown(f"its {name} is a {kind.__name__}, whose code a replay would skip")
        for function in _foreign_functions(vars(module)[name]):
            _need_contained(function, is_traced=False)
            yield function


def _need_no_writes(function: Any, module: nn.Module) -> None:
    """A trial run would already be one write too many, so this goes by the bytecode."""
    code = [*instructions_of(function.__code__)]
    names = {each.argval for each in code if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    if _WRITES & (names | {each.opname for each in code}):
        for name in sorted(names):
            if isinstance(inspect.getattr_static(module, name, None), list | dict | set | deque):
                raise Unknown(f"its {function.__name__} may change {name}, as no replay would")


def _outside_values(function: Any, seen: list[Any]) -> Watched:
    """The constants and functions that it finds in its file and in the functions around it."""
    seen.append(function)
    file, found = file_of(function), []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            found.append((cell, "cell_contents", cell.cell_contents))
    for each in instructions_of(function.__code__):
        if each.opname == "LOAD_GLOBAL" and each.argval in function.__globals__:
            if file is None:
                raise Unknown(f"its {function.__name__} uses {each.argval}, which may change")
            found.append((file, each.argval, function.__globals__[each.argval]))
    for *_, value in [*found]:
        if isinstance(value, FunctionType) and not _is_of_library(value) and value not in seen:
            found += _outside_values(value, seen)
    return found


def _need_steady_eager(module: Any, mentioned: set[str]) -> None:
    chosen = getattr(getattr(module, "config", None), "_attn_implementation", "")
    if EAGER in mentioned and chosen in (None, "eager"):
        eager = getattr(sys.modules.get(type(module).__module__), EAGER, None)
        if _foreign_functions(eager) and not formula_of(eager):
            raise Unknown(f"its {EAGER} may read the length from a shape")


def _users_code(watched: Watched) -> list[Any]:
    return [each for *_, value in watched for each in _foreign_functions(value)]


def _foreign_functions(value: Any) -> list[Any]:
    return [each for each in _functions_in(value) if not _is_of_library(each)]


def _need_contained(function: Any, is_traced: bool) -> None:
    name = function.__name__
    if hasattr(function, "__wrapped__"):
        raise Unknown(f"its {name} has been replaced")
    if outside := outside_name(function):
        raise Unknown(f"its {name} uses {outside}, which a replay would not follow")
    for before, each in pairwise(instructions_of(function.__code__)):
        if each.opname == "STORE_ATTR":
            raise Unknown(f"its {name} sets {each.argval}, which a replay would not do")
        # The cache's buffers and the mask are longer than the text.
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and not is_traced:
            if _LENGTHS.search(f"{before.argval}.{each.argval}"):
                raise Unknown(f"its {name} may read the length from a shape")


def _functions_in(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    seen = set() if seen is None else seen
    value = value.fget if isinstance(value, property) else value
    value = value.func if isinstance(value, partial) else getattr(value, "__func__", value)
    if id(value) in seen or isinstance(value, nn.Module | type) or not callable(value):
        return
    seen.add(id(value))
    inner = [getattr(value, "__wrapped__", None)]
    if isinstance(value, FunctionType):
        yield value
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                inner.append(cell.cell_contents)
    for each in inner:
        yield from _functions_in(each, seen)


def _is_of_library(function: Any) -> bool:
    file = getattr(function, "__globals__", {}).get("__name__", "")
    return file.startswith(_LIBRARIES) or forbids_compiling(function)


def _name_of(module: nn.Module | None, model: nn.Module) -> str:
    names = (name or "the model" for name, each in model.named_modules() if each is module)
    return next(names, "every module")
