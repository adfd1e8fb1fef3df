"""What a bare chip's kernels are checked against: PyTorch's on the CPU. Only checks call this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opreg.core.plan import Decline
from opreg.core.tensors import map_tensors, same, tensors_in
from opreg.runtime.bare.rules import decomposition_of
from opreg.runtime.checks.verifier import Unjudged


def through_cpu(native: Callable[..., Any], overload: str) -> Callable[..., Any]:
    """`native` for tensors on the chip, as if it had run there."""

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        try:
            return native(*args, **kwargs)
        except NotImplementedError:  # the op is only for accelerators
            if not overload or (decomposition := decomposition_of(overload)) is None:
                raise
        try:
            return decomposition(*args, **kwargs)
        except Decline as decline:
            raise Unjudged(str(decline)) from None

    def reference(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([args, *kwargs.values()])
        copies = {id(each): each.detach().to("cpu", copy=True) for each in tensors}
        args, kwargs = (map_tensors(lambda each: copies[id(each)], it) for it in (args, kwargs))
        result = on_cpu(*args, **kwargs)
        for each in tensors:
            if not _is_unchanged(copy := copies[id(each)], each.detach().cpu()):
                (each if each.shape == copy.shape else each.resize_(copy.shape)).copy_(copy)
        given = {id(copies[id(each)]): each for each in tensors}
        return map_tensors(lambda each: given.get(id(each), each).to(tensors[0].device), result)

    return reference


def _is_unchanged(now: Tensor, before: Tensor) -> bool:
    return now.shape == before.shape and bool(torch.all(same(now, before)))
