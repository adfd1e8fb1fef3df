"""What all fused layers share: the subclass that a module is given, and the guards of a call.

A module keeps its identity, parameters and hooks, and only its class changes. A `forward` on the
instance would tie the module in a cycle, and send `DataParallel`'s replicas to the original.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from opreg.core.tensors import PLAIN
from opreg.core.torch_private import children_of, has_unknown_pack_hook, is_bare, parameters_of
from opreg.models.formula import Formula
from opreg.models.generation import kept
from opreg.models.recompute import as_in_forward, was_stock
from opreg.models.stock import file_of, is_own, need_traceable, watch, without_plumbing
from opreg.models.tracing import PART, Reads, describe


class Swap(Formula):
    """The fused form of one class of layer."""

    does: ClassVar[str]  # for the summary
    forward: Callable[..., Any]  # takes the module, then the module's arguments

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.file = file_of(stock.forward)
        self.signature = inspect.signature(stock.forward)
        self.watched = watch(stock, "forward")
        self.assumed: list[tuple[Any, Any]] = []

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        """The other arguments of each instance that may fit the module's parts and signature."""
        raise NotImplementedError

    def confirm(self, module: Any, reads: Reads) -> None:
        """Raises `Unknown` unless this computes what the module does. Notes what it has read."""
        self.need_traceable()
        assumed = self.compare(without_plumbing(self.stock.forward), module, reads)
        self.assumed = [(path, was) for path, was in assumed.items() if was is not PART]
        for path, was in self.assumed:
            if inspect.isfunction(was) and hasattr(self.stock, path[0]):
                self.watched += watch(self.stock, path[0])[1:]
        self.need_traceable()

    def need_traceable(self) -> None:
        for *_, function in self.watched:
            need_traceable(function)

    def holds(self, module: Any) -> bool:
        """Whether nobody has since patched the code that this stands in for, or its settings."""
        for owner, name, function in self.watched:
            if getattr(owner, name) is not function:
                return False
        for path, was in self.assumed:  # noqa: SIM110 (`all` takes twice as long)
            if describe(module, path) != was:
                return False
        return True

    def compiled(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inductor fuses pointwise code with its neighbours, and cannot fuse an opaque op."""
        return self.unfused(module, *args, **kwargs)

    def unfused(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a call in which nothing may be fused."""
        return self.stock.forward(module, *args, **kwargs)

    def why_not(self, module: Any) -> str | None:
        return None

    def says(self, module: Any) -> str:
        """What will run fused in this module."""
        return self.does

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
            if swap and kept.idle and torch.is_grad_enabled():
                kept.release()
            if swap and _can_fuse():
                return swap.forward(module, *args, **kwargs)
            return (swap.unfused if swap else stock.forward)(module, *args, **kwargs)

        # Dynamo limits the recompiles of a code object, so each class gets its own.
        forward.__code__ = forward.__code__.replace()
        forward.__doc__ = stock.forward.__doc__
        # Trainer and `generate` read the signature.
        vars(forward).update(__signature__=self.signature, leads_to_swap=True)
        self.entry = forward
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        own = {"forward": forward, "_opreg_swap": self, **methods}
        return type(base.__name__, (base,), names | own)


def arguments_of(module: Any) -> tuple[str, ...]:
    """The names of its `forward`'s parameters, with their stars."""
    parameters = [*inspect.signature(type(module).forward).parameters.values()][1:]
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return tuple(stars.get(each.kind) or each.name for each in parameters)  # type: ignore[call-overload]


def is_unary(module: Any) -> bool:
    """Whether a call takes one tensor and only runs `forward`, so that it can be inlined."""
    return len(arguments_of(module)) == 1 and type(module).__call__ is nn.Module.__call__


def keywords_in(forward: Any, module: Any) -> list[str]:
    """Names to pass as `**kwargs`: any that the code might look for there, and one more."""
    texts = [each for each in inspect.unwrap(forward).__code__.co_consts if isinstance(each, str)]
    owners = module, getattr(module, "config", None)
    unused = [each for each in texts if not any(hasattr(owner, each) for owner in owners)]
    return [*filter(str.isidentifier, unused), "another_keyword"]


def swap_of(kind: type) -> Any:
    """The `Swap` that made this class or a base of it, or else `None`."""
    return getattr(kind, "_opreg_swap", None)


def _can_fuse() -> bool:
    """A hook that cannot be told may be a checkpoint's, whose two runs have to agree."""
    return not (is_tracing() or (torch.is_grad_enabled() and has_unknown_pack_hook()))


@as_in_forward
def _holding(module: Any) -> Any:
    swap = swap_of(type(module))
    return swap if swap and swap.holds(module) and not was_stock(module) else None


@as_in_forward
def _skippable(module: Any) -> Any:
    swap = swap_of(type(module))
    if swap and type(module).forward is swap.entry and is_bare(module) and swap.holds(module):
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


def is_bare_linear(module: Any) -> bool:
    return type(module) is nn.Linear and nn.Linear.forward is _LINEAR and is_bare(module)


_was_bare_linear = as_in_forward(is_bare_linear)


def linear_terms(module: Any) -> Any:
    """The weight and bias, if calling the module is no more than `functional.linear` of them."""
    if _was_bare_linear(module):
        own = parameters_of(module)
        weight, bias = own.get("weight"), own.get("bias", False)
        if type(weight) in PLAIN and (bias is None or type(bias) in PLAIN):
            return weight, bias
    return None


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


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which a matmul would cast `x` here, if autocast is on."""
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None
