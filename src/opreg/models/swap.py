"""What all fused layers share: the subclass that a module is given, and the guards of a call.

A module keeps its identity, parameters and hooks, and only its class changes. A `forward` on the
instance would tie the module in a cycle, and send `DataParallel`'s replicas to the original.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn import functional

from opreg.core.torch_private import children_of, has_unknown_pack_hook, is_bare, parameters_of
from opreg.models.recompute import as_in_forward, was_stock
from opreg.models.stock import is_own

# FSDP and quantizers put subclasses of these in their place, which kernels cannot read.
PLAIN = (Tensor, nn.Parameter)


class Swap:
    """The fused form of one class of transformers."""

    does: ClassVar[str]  # for the summary
    methods: ClassVar[tuple[str, ...]] = ("forward",)  # of the class, which this stands in for
    functions: ClassVar[tuple[str, ...]] = ()  # likewise, of the class's file
    forward: Callable[..., Any]  # takes the module, then the module's arguments

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.file: Any = sys.modules[stock.__module__]
        self.signature = inspect.signature(stock.forward)
        self.watched = [(owner, name, getattr(owner, name)) for owner, name in self.replaces(stock)]

    @classmethod
    def replaces(cls, stock: type) -> list[tuple[Any, str]]:
        file = sys.modules[stock.__module__]
        return [(stock, name) for name in cls.methods] + [(file, name) for name in cls.functions]

    def holds(self) -> bool:
        """Whether nobody has since patched the code that this stands in for."""
        for owner, name, function in self.watched:  # noqa: SIM110 (`all` takes twice as long)
            if getattr(owner, name) is not function:
                return False
        return True

    def compiled(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inductor fuses pointwise code with its neighbours, and cannot fuse an opaque op."""
        return self.stock.forward(module, *args, **kwargs)

    def why_not(self, module: Any) -> str | None:
        return None

    def leaves(self, module: Any) -> dict[str, str]:
        """The children that are called as they are though stock ones would not be, and why."""
        return {}

    def subclass(self, base: type, **methods: Callable[..., Any]) -> type:
        """A subclass of `base` that goes by the same name, and has the fused `forward`."""
        stock = self.stock

        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Not `self`: a wrapper, such as Trainer's for autocast, keeps this past a `restore`.
            swap = _holding(module)
            if swap and is_compiling():
                return swap.compiled(module, *args, **kwargs)
            if swap and _can_fuse():
                return swap.forward(module, *args, **kwargs)
            return stock.forward(module, *args, **kwargs)

        # Dynamo limits the recompiles of a code object, so each class gets its own.
        forward.__code__ = forward.__code__.replace()
        forward.__doc__ = stock.forward.__doc__
        # Trainer and `generate` read the signature.
        vars(forward).update(__signature__=self.signature, leads_to_swap=True)
        self.entry = forward
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        own = {"forward": forward, "_opreg_swap": self, **methods}
        return type(base.__name__, (base,), names | own)


def swap_of(kind: type) -> Any:
    """The `Swap` that made this class or a base of it, or else `None`."""
    return getattr(kind, "_opreg_swap", None)


def _can_fuse() -> bool:
    """A hook that cannot be told may be a checkpoint's, whose two runs have to agree."""
    return not (is_tracing() or (torch.is_grad_enabled() and has_unknown_pack_hook()))


@as_in_forward
def _holding(module: Any) -> Any:
    swap = swap_of(type(module))
    return swap if swap and swap.holds() and not was_stock(module) else None


@as_in_forward
def _skippable(module: Any) -> Any:
    swap = swap_of(type(module))
    if swap and type(module).forward is swap.entry and is_bare(module) and swap.holds():
        return swap
    return None


def inlined(module: Any, kind: type[Swap]) -> Any:
    """The module's `Swap`, if it is of that kind and nobody could tell if its call is skipped."""
    swap = _skippable(module)
    return swap if isinstance(swap, kind) else None


@as_in_forward
def parts_of(module: Any) -> dict[str, Any]:
    """The module's children, by name."""
    return children_of(module).copy()


def weight_of(module: Any) -> Any:
    """The module's `weight` if it is an ordinary parameter, or else `None`."""
    weight = parameters_of(module).get("weight")
    return weight if type(weight) in PLAIN else None


_LINEAR = nn.Linear.forward if is_own(nn.Linear.forward, nn.Linear.__module__) else None


@as_in_forward
def _is_bare_linear(module: Any) -> bool:
    return type(module) is nn.Linear and nn.Linear.forward is _LINEAR and is_bare(module)


def linear_terms(module: Any) -> Any:
    """The weight and bias, if calling the module is no more than `functional.linear` of them."""
    if _is_bare_linear(module):
        own = parameters_of(module)
        weight, bias = own.get("weight"), own.get("bias", False)
        if type(weight) in PLAIN and (bias is None or type(bias) in PLAIN):
            return weight, bias
    return None


def project(module: Any, x: Tensor) -> Tensor:
    """`module(x)`, a few microseconds sooner for a plain `nn.Linear`."""
    terms = linear_terms(module)
    return module(x) if terms is None else functional.linear(x, *terms)


def why_not_linear(module: Any) -> str | None:
    if linear_terms(module) is not None:
        return None
    if type(module) is not nn.Linear:
        return f"it is {type(module).__module__}.{type(module).__name__}, not a plain nn.Linear"
    if not is_bare(module) or nn.Linear.forward is not _LINEAR:
        return "it has hooks, or its forward has been replaced"
    kind = type(module.weight).__name__
    # With no hooks on the module, that is a shard of FSDP2's, which is whole when a call comes.
    return None if kind == "DTensor" else f"its weight is a {kind}"


def odd_projections(module: Any) -> dict[str, str]:
    children = module.named_children()
    reasons = {name: why_not_linear(child) for name, child in children if "_proj" in name}
    return {name: f"{why}, so it is called as it is" for name, why in reasons.items() if why}


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which a matmul would cast `x` here, if autocast is on."""
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None
