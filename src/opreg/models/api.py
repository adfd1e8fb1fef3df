"""`opreg.accelerate` and `opreg.restore`."""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from itertools import islice
from typing import Any

from torch import nn

from opreg.models.generation import kept
from opreg.models.generation.entry import can_generate, methods_for
from opreg.models.head import LogitlessHead, takes_loss
from opreg.models.lora import LateAdapters
from opreg.models.padding.report import padding_in
from opreg.models.padding.stack import Stack
from opreg.models.recognise import recognise
from opreg.models.recompute import keep_for_backward
from opreg.models.stock import Unknown
from opreg.models.summary import Summary
from opreg.models.swap import Swap, swap_of
from opreg.models.trainers import has_trl_head, release_trl_head, serve_trl_head
from opreg.runtime import scopes
from opreg.runtime.detect import detect
from opreg.runtime.direct.dispatch import prepare_for
from opreg.runtime.environment import is_off
from opreg.runtime.registry import has_triton

# The packages of the families that `scripts/families` could not compare with their stock models.
UNCOMPARED = set(files("opreg.models").joinpath("uncompared.txt").read_text().split())


def accelerate(model: Any, fused_loss: bool = True, drop_padding: bool = False) -> Summary:
    """Swap the layers of a model for fused ones, in place, and say what was done.

    A layer is swapped only if it is shown to compute the same thing. Of a trainer, both the model
    and the reference model are swapped. With `fused_loss`, a training step that has labels computes
    its logits only if they are read. Such a step also skips its padding, unless that is read. With
    `drop_padding`, any call skips it, and gives zeros. `docs/accelerate.md` has the details.
    """
    model = _as_module("accelerate", model)
    if is_off():
        return Summary({}, {"": "OPREG_DISABLE is set"})
    for parameter in islice(model.parameters(), 1):
        prepare_for(parameter)
    restore(model)
    _late_adapters.watch(model)
    swapped, left = {}, {}
    modules = dict(model.named_modules())
    heads = {name: module for name, module in modules.items() if takes_loss(type(module))}
    inner = {part for head in heads.values() for part in head.modules() if part is not head}
    for name, module in reversed(modules.items()):  # a layer's fusions depend on its children's
        if name in heads and module in inner:
            left[name] = "the model around it computes the loss, from this one's logits"
            continue
        try:
            swap = _swap(module, fused_loss, drop_padding)
        except Unknown as reason:
            left[name] = str(reason)
            _take_loop(module)
            continue
        if swap is not None:
            swapped[name] = swap.says(module)
            prefix = f"{name}." if name else ""
            left |= {prefix + child: why for child, why in swap.leaves(module).items()}
    if not swapped and not left:
        left[""] = f"{type(model).__name__} has no layer that opreg has a fused form of"
    places = {name: place for place, name in enumerate(modules)}
    swapped, left = (
        dict(sorted(each.items(), key=lambda item: places.get(item[0], 0)))
        for each in (swapped, left)
    )
    return Summary(swapped, left, _lack_of_kernels(model) if swapped else "", padding_in(model))


def restore(model: Any) -> None:
    """Undo `accelerate`. What else has been done to the model since then stays."""
    model = _as_module("restore", model)
    swapped: dict[nn.Module, type] = {it: type(it) for it in model.modules() if swap_of(type(it))}
    keep_for_backward(swapped)
    if swapped:
        kept.release()
    _late_adapters.forget(model)
    for module, kind in swapped.items():
        module.__class__ = _unswapped(kind)
        release_trl_head(module)


def _lack_of_kernels(model: nn.Module) -> str:
    devices = {parameter.device.type for parameter in model.parameters()}
    scope = scopes.active()
    target: Any = scope.profile if scope else detect() if has_triton() else None
    if target is not None and target.device_type in devices:
        return ""
    return (
        f"note: opreg has no kernels for the model's device, {' or '.join(sorted(devices))}."
        " While it is there, the swapped layers run as plain PyTorch, and may be slower."
    )


def _as_module(function: str, given: Any) -> nn.Module:
    if isinstance(given, nn.Module):
        return given
    held = {name: getattr(given, name, None) for name in ("model", "ref_model")}
    if not isinstance(held["model"], nn.Module):
        raise TypeError(
            f"opreg.{function} takes a torch.nn.Module, not {type(given).__name__}."
            " It also takes a trainer or a pipeline, whose `model` is one."
        )
    return nn.ModuleDict({name: each for name, each in held.items() if isinstance(each, nn.Module)})


def _swap(module: Any, fused_loss: bool, drop_padding: bool = False) -> Swap | None:
    """Returns `None` for a module of no interest, and raises `Unknown` for one that is left."""
    own = vars(module).get("forward")
    swap = recognise(module, fused_loss)
    if swap is None:
        return None
    if swap.stock.__module__.rpartition(".")[0] in UNCOMPARED:
        raise Unknown("opreg has not been able to compare its family with the stock model")
    # A wrapper that was put around a fused forward still leads to it.
    if own is not None and not (_leads_to_swap(own) or has_trl_head(module)):
        if "_hf_hook" in vars(module):
            raise Unknown("the hooks of a device_map or of offloading have taken its forward")
        raise Unknown("its forward has been replaced")
    if why := swap.why_not(module):
        raise Unknown(why)
    module.__class__ = _subclass(swap, drop_padding)
    serve_trl_head(module)
    return swap


def _leads_to_swap(forward: Any) -> bool:
    def is_ours(function: Any) -> bool:
        return hasattr(function, "leads_to_swap")

    return is_ours(inspect.unwrap(forward, stop=is_ours))


def _take_loop(module: Any) -> None:
    """A model whose loss is left still generates with a captured step."""
    kind: Any = type(module)
    if can_generate(kind) and kind.__module__.rpartition(".")[0] not in UNCOMPARED:
        with suppress(Unknown):
            module.__class__ = _class_of(_only_loop(kind))


@cache
def _only_loop(kind: type) -> Swap:
    swap = Swap(kind)
    swap.forward = swap.unfused
    return swap


_late_adapters = LateAdapters(partial(_swap, fused_loss=True))


def _subclass(swap: Swap, drop_padding: bool) -> type:
    return _class_of(swap.with_zeros if drop_padding and isinstance(swap, Stack) else swap)


@cache
def _class_of(swap: Swap) -> type:
    kind = swap.stock

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would look the class up by its name, and find the stock one.
        plain = _unswapped(module.__class__)
        options = isinstance(swap, LogitlessHead), isinstance(swap, Stack) and swap.zeros
        return revive, (plain, *options), module.__getstate__()

    def start(module: Any, *args: Any, **kwargs: Any) -> None:
        # `type(model)(config)` makes a model that nobody has accelerated.
        module.__class__ = kind
        kind.__init__(module, *args, **kwargs)

    def to_script(module: Any) -> Any:
        # TorchScript reads the source of `forward`, and puts what this returns into the model.
        restore(module)
        return (
            module.__prepare_scriptable__() if hasattr(kind, "__prepare_scriptable__") else module
        )

    return swap.subclass(
        kind,
        __reduce_ex__=reduce,
        __init__=start,
        __prepare_scriptable__=to_script,
        **methods_for(kind),
    )


def revive(kind: type, fused_loss: bool, drop_padding: bool = False) -> Any:
    """An empty module for a copy or a pickle to fill. Saved pickles name this function."""
    return object.__new__(_reviving(kind, fused_loss, drop_padding))


@cache
def _reviving(kind: Any, fused_loss: bool, drop_padding: bool) -> type:
    def fill(module: Any, state: Any) -> None:
        module.__class__ = kind
        module.__setstate__(state)
        with suppress(Unknown):  # when loaded beside other code
            if swap := recognise(module, fused_loss):
                module.__class__ = _subclass(swap, drop_padding)
        if type(module) is kind:
            _take_loop(module)

    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__setstate__": fill})


@cache
def _unswapped(kind: type) -> type:
    if swap_of(kind) is None:
        return kind
    if "_opreg_swap" in vars(kind):
        return kind.__bases__[0]
    # FSDP2 or a parametrization has derived a class from ours, which other models may share.
    return type(kind.__name__, tuple(map(_unswapped, kind.__bases__)), dict(vars(kind)))
