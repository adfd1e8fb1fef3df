"""`opreg.accelerate` and `opreg.restore`."""

from __future__ import annotations

import inspect
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn

from opreg.models.families import FAMILIES, SWAPS
from opreg.models.head import Head, LogitlessHead
from opreg.models.recompute import keep_for_backward
from opreg.models.stock import Unknown, fingerprint, known_fingerprints
from opreg.models.summary import Summary
from opreg.models.swap import Swap, swap_of
from opreg.runtime import scopes
from opreg.runtime.detect import detect
from opreg.runtime.environment import is_off
from opreg.runtime.registry import has_triton


def accelerate(model: nn.Module, fused_loss: bool = True) -> Summary:
    """Swap the layers of a transformers model for fused ones, in place, and say what was done.

    A layer is swapped only if it is known to compute the same thing. With `fused_loss`, a training
    step that has labels computes its logits only if they are read.
    `docs/accelerate.md` has the details.
    """
    _need_module("accelerate", model)
    if is_off():
        return Summary({}, {"": "OPREG_DISABLE is set"})
    restore(model)
    swapped, left = {}, {}
    for name, module in model.named_modules():
        try:
            swap = _swap(module, fused_loss)
        except Unknown as reason:
            left[name] = str(reason)
            continue
        if swap is not None:
            swapped[name] = swap.does
            prefix = f"{name}." if name else ""
            left |= {prefix + child: why for child, why in swap.leaves(module).items()}
    if not swapped and not left:
        left[""] = (
            f"{type(model).__name__} has no layer of the families of transformers that opreg"
            f" knows: {', '.join(FAMILIES)}"
        )
    return Summary(swapped, left, _lack_of_kernels(model) if swapped else "")


def restore(model: nn.Module) -> None:
    """Undo `accelerate`. What else has been done to the model since then stays."""
    _need_module("restore", model)
    swapped: dict[nn.Module, type] = {it: type(it) for it in model.modules() if swap_of(type(it))}
    keep_for_backward(swapped)
    for module, kind in swapped.items():
        module.__class__ = _unswapped(kind)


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


def _need_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"opreg.{function} takes a torch.nn.Module, not {type(model).__name__}."
            " Of a pipeline or a Trainer, pass its `model`."
        )


def _swap(module: Any, fused_loss: bool) -> Swap | None:
    """Returns `None` for a module of no interest, and raises `Unknown` for one that is left."""
    subclass = _subclass_for(type(module), fused_loss)
    if subclass is None:
        return None
    swap = swap_of(subclass)
    for method in swap.methods:
        own = vars(module).get(method)
        # A wrapper that was put around a fused forward still leads to it.
        if own is not None and not hasattr(inspect.unwrap(own), "leads_to_swap"):
            if "_hf_hook" in vars(module):
                raise Unknown("the hooks of a device_map or of offloading have taken its forward")
            raise Unknown(f"its {method} has been replaced")
    if why := swap.why_not(module):
        raise Unknown(why)
    module.__class__ = subclass
    return swap


def _subclass_for(kind: type, fused_loss: bool) -> type | None:
    stock = next((base for base in kind.__mro__ if (base.__module__, base.__name__) in SWAPS), None)
    if stock is None:
        return None
    swap: Any = SWAPS[stock.__module__, stock.__name__]
    if isinstance(swap, str):
        raise Unknown(swap)
    if kind is not stock and not _is_sharded(kind, stock):
        raise Unknown(f"{kind.__name__} is a subclass of {stock.__name__}, and may differ from it")
    if issubclass(swap, LogitlessHead) and not fused_loss:
        swap = Head
    replaced = swap.replaces(stock)
    if fingerprint(replaced) not in known_fingerprints().get(stock.__name__, ()):
        version = sys.modules["transformers"].__version__
        raise Unknown(f"its code in transformers {version} is not code that opreg was tested with")
    return _subclass(kind, stock, swap, tuple(getattr(*each) for each in replaced))


def _is_sharded(kind: type, stock: type) -> bool:
    """Whether this is the subclass that FSDP2 makes, which adds no more than its own methods."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and kind.__bases__ == (fsdp.FSDPModule, stock)


@cache
def _subclass(kind: type, stock: type, swap: type[Swap], functions: tuple[Any, ...]) -> type:
    """`functions` only keys the cache: a class that was made for others would never hold."""

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would look the class up by its name, and find the stock one.
        plain = _unswapped(module.__class__)
        return revive, (plain, issubclass(swap, LogitlessHead)), module.__getstate__()

    def start(module: Any, *args: Any, **kwargs: Any) -> None:
        # `type(model)(config)` makes a model that nobody has accelerated.
        module.__class__ = kind
        kind.__init__(module, *args, **kwargs)  # type: ignore[misc]

    return swap(stock).subclass(kind, __reduce_ex__=reduce, __init__=start)


def revive(kind: type, fused_loss: bool) -> Any:
    """An empty module for a copy or a pickle to fill. Saved pickles name this function."""
    with suppress(Unknown):  # when loaded beside another version of transformers
        kind = _subclass_for(kind, fused_loss) or kind
    return object.__new__(kind)


@cache
def _unswapped(kind: type) -> type:
    if swap_of(kind) is None:
        return kind
    if "_opreg_swap" in vars(kind):
        return kind.__bases__[0]
    # FSDP2 or a parametrization has derived a class from ours, which other models may share.
    return type(kind.__name__, tuple(map(_unswapped, kind.__bases__)), dict(vars(kind)))
