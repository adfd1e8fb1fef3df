"""Keeping a module's tensors this rank's own, through wrappers, casts, copies and checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NoReturn
from weakref import ref

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from opreg.core import torch_private
from opreg.distributed import optimizers, wrappers
from opreg.distributed.layout import Layout, check_known, layouts, parameter_shards_of, shards_of

FORMAT = 1  # of what a state dict holds. One that names none has format 1.


def keep_own(root: nn.Module, layout: Layout) -> None:
    """Mark all tensors of `root` as shards, those that it gets later too."""
    optimizers.install()
    for module in root.modules():
        if module not in layouts:
            keeper = Keeper(module, layout)
            torch_private.intercept_conversions(module, keeper.convert)
            module.register_state_dict_post_hook(_spread_state)
            module.register_load_state_dict_pre_hook(_take_own_state)  # type: ignore[no-untyped-call]
            module.register_load_state_dict_post_hook(_watch)  # type: ignore[no-untyped-call]
            if dist.is_available() and dist.is_initialized():
                torch_private.hide_from_fsdp(module, True)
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


def _spread_state(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    check_known(module)
    metadata["opreg_format"] = FORMAT
    for name, tensor in shards_of(module):
        key = prefix + name
        # `keep_vars` asks for the parameter itself.
        if key in state and not (state[key] is tensor and isinstance(tensor, nn.Parameter)):
            state[key] = layouts[module].spread(state[key])


def _take_own_state(
    module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    errors, version = rest[-1], metadata.get("opreg_format", 1)
    for name, tensor in shards_of(module):
        key = prefix + name
        if isinstance(state.get(key), Tensor):
            try:
                if version != FORMAT:
                    raise ValueError(f"{key} has format {version}, and opreg reads {FORMAT}")
                state[key] = layouts[module].own_part(key, state[key], tensor)
            except ValueError as error:
                errors.append(str(error))
                state[key] = tensor  # which changes nothing


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if layouts and child is not None:
        wrappers.forget()
        if parent in layouts and layouts[parent].table_rows:
            _share_with_fsdp(parent)
        elif parent in layouts:
            keep_own(child, layouts[parent])


def _on_new_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if layouts and module in layouts:
        if name == "weight" or not layouts[module].table_rows:
            wrappers.watch(module, parameter)
        else:
            _share_with_fsdp(module)


def _share_with_fsdp(table: nn.Module) -> None:
    """A table has got replicas too, which FSDP must see. It refuses to hand its weight over."""
    if dist.is_available() and dist.is_initialized():
        torch_private.hide_from_fsdp(table, False)


register_module_module_registration_hook(_on_new_child)
register_module_parameter_registration_hook(_on_new_parameter)
