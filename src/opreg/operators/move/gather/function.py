"""`opreg.gather`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.runtime.direct.dispatch import is_patched, is_plain, needs_grad, run


def gather(
    input: Tensor,
    dim: int,
    index: Tensor,
    *,
    out: Tensor | None = None,
    negative_indices: bool = False,
) -> Tensor:
    """`torch.gather`. With `negative_indices`, -1 is the last element along `dim`, and so on."""
    options: dict[str, Any] = {"negative_indices": True} if negative_indices else {}
    if out is not None:
        options["out"] = out
    if (
        type(dim) is not int
        or not is_plain((input, index), out)
        or (not negative_indices and is_patched("gather", input))
    ):
        return _native(input, dim, index, **options)
    if needs_grad((input,)):
        return _Gather.apply(input, dim, index, options)
    return run("gather", _native, input, input, dim, index, **options)


def _wrap(index: Tensor, shape: torch.Size, dim: int) -> Tensor:
    sizes = shape or (1,)
    if not -len(sizes) <= dim < len(sizes) or index.dtype not in (torch.int32, torch.int64):
        return index  # `torch.gather` says what is wrong
    return torch.where(index < 0, index.long() + sizes[dim], index)


def _native(
    input: Tensor,
    dim: int,
    index: Tensor,
    *,
    out: Tensor | None = None,
    negative_indices: bool = False,
) -> Tensor:
    if negative_indices:
        index = _wrap(index, input.shape, dim)
    return torch.gather(input, dim, index, out=out)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, dim: int, index: Tensor, options: dict[str, Any]
    ) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.dim, ctx.wraps = input.shape, dim, bool(options)
        return run("gather", _native, input, input, dim, index, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (index,) = ctx.saved_tensors
        if ctx.wraps:
            index = _wrap(index, ctx.shape, ctx.dim)
        return grad.new_zeros(ctx.shape).scatter_add_(ctx.dim, index, grad), None, None, None
