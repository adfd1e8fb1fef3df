"""Tell the tensor subclasses that a registered op can take from those that it cannot."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from opreg.core.torch_private import constant_for_dynamo, intercepts_ops

# These hand any op on. They are known by name, as importing them takes a second.
_TRANSPARENT = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor", "Logits")


def has_subclass(args: Iterable[Any]) -> bool:
    """Whether any is a tensor that defines ops for itself, and so may know only PyTorch's."""
    for arg in args:
        kind = type(arg)
        if kind is not Tensor and kind is not Parameter and isinstance(arg, Tensor):
            if _defines_ops(kind):
                return True
    return False


def has_dtensor(args: Iterable[Any]) -> bool:
    return any(_is_named(type(arg), ("DTensor",)) for arg in args if isinstance(arg, Tensor))


@constant_for_dynamo
def _defines_ops(kind: type) -> bool:
    return intercepts_ops(kind) and not _is_named(kind, _TRANSPARENT)


@constant_for_dynamo
def _is_named(kind: type, names: tuple[str, ...]) -> bool:
    known = [each for each in kind.__mro__ if each.__module__.startswith(("torch.", "opreg."))]
    return any(each.__name__ in names for each in known)
