"""Keeping a module's tensors this rank's own, through wrappers, casts, copies and checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NoReturn
from weakref import ref

import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from opreg.core import torch_private
from opreg.distributed import optimizers, wrappers
from opreg.distributed.layout import (
    Layout,
    check_known,
    layouts,
    owners,
    parameter_shards_of,
    shards_of,
    tensors_of,
)

FORMAT = 1  # of what a state dict holds. One that names none has format 1.


def keep_own(root: nn.Module, layout: Layout) -> None:
    """Mark all tensors of `root` as shards, those that it gets later too."""
    optimizers.install()
    for module in root.modules():
        if module not in layouts:
            keeper = Keeper(module, layout)
            torch_private.intercept_conversions(module, keeper.convert)
            _guard_state(module)
            module.register_load_state_dict_post_hook(_watch)  # type: ignore[no-untyped-call]
            _hide_from_fsdp(module, True)
            _watch(module)


class Keeper:
    """It lives in its module, and so hears when that is converted, copied or pickled."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._module: Any = ref(module)
        layouts[module] = layout
        wrappers.forget()

    def convert(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        module = torch_private.convert(self._module(), fn, recurse)
        _watch(module)
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> Keeper:
        module = self._module()
        copy = memo[id(module)]  # as yet without its state
        for parameter in parameter_shards_of(module):
            wrappers.watch(copy, deepcopy(parameter, memo))
        return Keeper(copy, layouts[module])

    def __reduce__(self) -> NoReturn:
        raise TypeError("what is tied to a process group cannot be pickled: save its state_dict()")


def _watch(module: nn.Module, *_: object) -> None:
    for parameter in parameter_shards_of(module):
        wrappers.watch(module, parameter)


def _guard_state(module: nn.Module) -> None:
    """Hooks that run twice, as after a weight is tied again, would cut a shard twice."""
    if not vars(module).get("opreg_guards_state"):
        vars(module)["opreg_guards_state"] = True
        module.register_state_dict_post_hook(_spread_state)
        module.register_load_state_dict_pre_hook(_take_own_state)  # type: ignore[no-untyped-call]


def _shards_in(module: nn.Module) -> list[tuple[str, Tensor, Layout]]:
    """Its own, or those of other modules to which its parameters are tied."""
    if module in layouts:
        return [(name, tensor, layouts[module]) for name, tensor in shards_of(module)]
    owner_of = owners()
    return [(name, x, layouts[owner_of[x]]) for name, x in tensors_of(module) if x in owner_of]


def _spread_state(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    check_known(module)
    metadata["opreg_format"] = FORMAT
    for name, tensor, layout in _shards_in(module):
        key = prefix + name
        # `keep_vars` asks for the parameter itself.
        if key in state and not (state[key] is tensor and isinstance(tensor, nn.Parameter)):
            state[key] = layout.spread(state[key])


def _take_own_state(
    module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    errors, version = rest[-1], metadata.get("opreg_format", 1)
    for name, tensor, layout in _shards_in(module):
        key = prefix + name
        if isinstance(state.get(key), Tensor):
            try:
                if version != FORMAT:
                    raise ValueError(f"{key} has format {version}, and opreg reads {FORMAT}")
                state[key] = layout.own_part(key, state[key], tensor)
            except ValueError as error:
                errors.append(str(error))
                state[key] = tensor  # which changes nothing


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not is_compiling() and layouts and child is not None:
        wrappers.forget()
        if parent in layouts and layouts[parent].table_rows:
            _hide_from_fsdp(parent, False)
        elif parent in layouts:
            keep_own(child, layouts[parent])


def _on_new_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if is_compiling() or not layouts:
        return
    if module in layouts:
        if name == "weight" or not layouts[module].table_rows:
            wrappers.watch(module, parameter)
        else:
            _hide_from_fsdp(module, False)
    elif wrappers.is_watched(parameter):
        _guard_state(module)
        if isinstance(module, nn.Linear) and module.bias is None:  # a head that is tied to a table
            _hide_from_fsdp(module, True)


def _hide_from_fsdp(module: nn.Module, hidden: bool) -> None:
    """FSDP must see a table that has got replicas too. That table refuses to give up its weight."""
    if dist.is_available() and dist.is_initialized():
        torch_private.hide_from_fsdp(module, hidden)


register_module_module_registration_hook(_on_new_child)
register_module_parameter_registration_hook(_on_new_parameter)
