"""All of a model that a graph freezes, in a form that is quick to make and to compare.

A graph reads the weights where they lie, so only their addresses count. Nothing here may keep the
model, or a weight that it has replaced, alive.
"""

from __future__ import annotations

import weakref
from enum import Enum
from functools import partial
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from opreg.core.tensors import PLAIN
from opreg.core.torch_private import (
    buffers_of,
    children_of,
    forward_hooks_of,
    parameters_of,
)
from opreg.models.generation.trust import need_harmless

_VALUES = {bool, int, float, str, bytes, type(None), torch.dtype, torch.device}
_UNREAD = {
    *vars(nn.Module()).keys() - {"training"},
    # These change from call to call, and no step of decoding reads them.
    *("generation_config", "prepare_inputs_for_generation", "rope_deltas"),
    *("_require_grads_hook", "_require_grads_hooks", "_gradient_checkpointing_func"),
}
DEPTH, LONGEST = 5, 1024  # past which a setting is known only by its identity


class Fingerprint(NamedTuple):
    marks: list[Any]
    memory: list[Any]  # of the weights, for a call to hold while its graph reads them


def fingerprint_of(model: nn.Module) -> Fingerprint:
    """Raises `Unknown` for a hook, which a replay would skip."""
    marks: list[Any] = []
    memory, modules, known = [], [model], dict[int, Any]()
    need_harmless(forward_hooks_of(None), None, model)
    for module in modules:
        if hooks := forward_hooks_of(module):
            need_harmless(hooks, module, model)
        marks += type(module), bool(hooks)
        for name, value in vars(module).items():
            if name not in _UNREAD:
                marks += name, value if type(value) in _VALUES else _mark(value, DEPTH, known)
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
            if tensor is not None:
                marks += name, _place(tensor)
                if type(tensor) in PLAIN:
                    memory.append(tensor.data)
        if children := children_of(module):
            marks += children
            modules += [each for each in children.values() if each is not None]
    return Fingerprint(marks, memory)


def _place(tensor: Tensor, is_setting: bool = False) -> Any:
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided:
        return type(tensor)
    # A kernel takes a number on the host as an argument, which the graph freezes.
    is_frozen = tensor.is_cpu and (is_setting or not tensor.dim()) and tensor.numel() <= LONGEST
    numbers = is_frozen and tensor.tolist()
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, numbers


def _mark(value: Any, depth: int, known: dict[int, Any]) -> Any:
    """`known` has the marks of objects by id, as most layers share one config."""
    if id(value) in known:
        return known[id(value)]
    if type(value) in _VALUES or isinstance(value, Enum | Number | range | slice):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.dtype, hash(value.tobytes())
    if isinstance(value, dict | list | tuple | set | frozenset):
        if not depth or len(value) > LONGEST:
            return id(value), len(value)
        if isinstance(value, dict):
            value = [*value, *value.values()]
        return [it if type(it) in _VALUES else _mark(it, depth - 1, known) for it in value]
    if isinstance(value, Tensor):
        return _place(value, is_setting=True)
    if isinstance(value, MethodType):
        return _mark(value.__func__, depth, known), id(value.__self__)
    if isinstance(value, FunctionType | type | ModuleType):
        return weakref.ref(value)
    if isinstance(value, partial):
        return _mark((value.func, value.args, value.keywords), depth, known)
    if not depth or not getattr(value, "__dict__", None):
        # A later object may get the id of one that has gone.
        return type(value), id(value), type(value).__weakrefoffset__ and weakref.ref(value)
    known[id(value)] = type(value), _mark(vars(value), depth - 1, known)
    return known[id(value)]
