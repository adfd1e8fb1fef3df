"""Shards inside DDP and FSDP2: the wrapper leaves them alone, and their gradients become means.

A shard's gradient already holds every rank's tokens, so it needs dividing and no exchange.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from opreg.core import torch_private
from opreg.distributed import replicas
from opreg.distributed.channel import Channel, channel_named, name_of
from opreg.distributed.layout import check_known, layouts, owners, tensors_of

_ddps: WeakSet[DistributedDataParallel] = WeakSet()


class _Wrapping(NamedTuple):
    """One wrapper, and the modules with shards inside it, in an order that all ranks share."""

    wrapper: ref[Any]
    modules: list[ref[nn.Module]]


class _Average:
    """A hook on a shard's gradient."""

    def __init__(self, module: nn.Module) -> None:
        self._module = ref(module)

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        module = self._module()
        wrapping = _wrappings(_wrappers()).get(module) if module is not None else None
        if grad is None or module is None or wrapping is None:
            return None
        channel, divisor = _averaging_of(wrapping.wrapper())
        if channel.ranks > 1:
            sharing = len(set(channel.global_ranks) & set(layouts[module].global_ranks))
            if sharing < channel.ranks:
                replicas.average_after_backward(channel, wrapping.modules, module)
                divisor *= sharing / channel.ranks
        return None if divisor == 1 else grad / divisor


class _Witness:
    """Lives in a DDP, whose copies are made without its constructor."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ref(ddp)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Witness:
        _ddps.add(copy := memo[id(self._ddp())])
        return _Witness(copy)


def watch(module: nn.Module, parameter: nn.Parameter) -> None:
    """Have the gradient of one of the module's parameters averaged, whenever it is wrapped."""
    if parameter.is_floating_point() and not parameter.is_inference():
        torch_private.set_gradient_hook(parameter, _Average(module))


def is_watched(parameter: nn.Parameter) -> bool:
    return torch_private.has_gradient_hook(parameter, _Average)


def forget() -> None:
    """Call when a module may have entered a wrapper."""
    _wrappings.cache_clear()


def check_untouched(module: nn.Module) -> None:
    """Raise if a wrapper has already taken the module's parameters for replicas."""
    unknown = set(module.parameters()) - owners().keys()
    taken = any(
        parameter in unknown and name not in ddp.parameters_to_ignore
        for ddp in _ddps
        for name, parameter in ddp.module.named_parameters()
    )
    if taken or any(hasattr(parameter, "to_local") for parameter in unknown):
        raise RuntimeError(
            "DDP or FSDP has already mixed these experts with the other ranks': "
            "call keep_local before wrapping the model"
        )


def _wrappers() -> tuple[ref[Any], ...]:
    """Those that are alive, as only they average the other gradients."""
    return tuple(map(ref, [*torch_private.fully_sharded_modules(), *_ddps]))


@lru_cache(maxsize=1)
def _wrappings(wrappers: tuple[ref[Any], ...]) -> WeakKeyDictionary[nn.Module, _Wrapping]:
    """Each module's outermost wrapper."""
    found: WeakKeyDictionary[nn.Module, _Wrapping] = WeakKeyDictionary()
    owner_of = owners()
    alive = [wrapper for each in wrappers if (wrapper := each()) is not None]
    for wrapper in sorted(alive, key=lambda each: len(list(each.modules()))):
        modules = _holders(wrapper.parameters(), owner_of)
        found.update(dict.fromkeys(modules, _Wrapping(ref(wrapper), list(map(ref, modules)))))
    return found


def _holders(tensors: Iterable[Tensor], owner_of: dict[Tensor, nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(owner_of[tensor] for tensor in tensors if tensor in owner_of))


def _averaging_of(wrapper: Any) -> tuple[Channel, float]:
    """The ranks over which the wrapper sums gradients, and what it divides that sum by."""
    group: Any
    if isinstance(wrapper, DistributedDataParallel):
        group, divisor = wrapper.process_group, None
    else:
        mesh, divisor = torch_private.fsdp_averaging(wrapper)
        if mesh is not None and mesh.ndim > 1 and mesh.size() < dist.get_world_size():
            raise RuntimeError(
                "opreg cannot average the gradients of tables and experts over an FSDP mesh that "
                "has two axes and only some of the ranks"
            )
        group = mesh.get_group() if mesh is not None and mesh.ndim == 1 else None
    channel = channel_named(name_of(group))
    return channel, divisor or channel.ranks


def _on_new_child(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP stores its model after it has read what to ignore, and before it sends anything."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
        return
    _set_shards_aside(ddp, model)
    _ddps.add(ddp)


def _set_shards_aside(ddp: DistributedDataParallel, model: nn.Module) -> None:
    owner_of, shards, ignored = owners(), {}, set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        check_known(module)
        for leaf, tensor in tensors_of(module):
            if tensor in owner_of:
                names = f"{prefix}.{leaf}", f"{prefix}.{leaf}".lstrip(".")  # DDP uses both
                if names[1] in ddp.parameters_to_ignore and tensor not in shards:
                    ignored.add(tensor)
                shards[tensor] = layouts[owner_of[tensor]]
                ddp.parameters_to_ignore.update(names)
    if not shards:
        return
    if not any(each.requires_grad for each in model.parameters() if each not in shards):
        raise RuntimeError(
            "DDP has nothing to do: all that this model trains is an EngramEmbedding or "
            "ExpertParallel's experts, whose gradients hold every rank's tokens without it"
        )
    torch_private.hide_from_ddp(ddp, shards)
    vars(ddp)["opreg_witness"] = _Witness(ddp)
    for tensor in shards:
        if isinstance(tensor, nn.Parameter):
            watch(owner_of[tensor], tensor)
    channel, _ = _averaging_of(ddp)
    for tensor, layout in shards.items():
        if channel.ranks > 1 and not set(channel.global_ranks) <= set(layout.global_ranks):
            replicas.make_equal(channel, layout, tensor.detach(), overwrite=tensor not in ignored)


register_module_module_registration_hook(_on_new_child)
