"""`opreg.cat` and `opreg.vstack`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.runtime.direct.dispatch import is_patched, is_plain, needs_grad, run


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.cat`. The result never shares memory with an input."""
    if (
        not isinstance(tensors, list | tuple)
        or not tensors
        or type(dim) is not int
        or not is_plain(tensors, out)
        or is_patched("cat", tensors[0])
    ):
        return torch.cat(tensors, dim, out=out)  # type: ignore[arg-type]
    if out is not None:
        return run("cat", torch.cat, tensors[0], list(tensors), dim, out=out)
    if needs_grad(tensors):
        return _Cat.apply(dim, *tensors)
    return run("cat", torch.cat, tensors[0], list(tensors), dim)


def vstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """`torch.vstack`: `cat` along dim 0, with each 0-D or 1-D input taken as one row."""
    if not isinstance(tensors, list | tuple) or not tensors:
        return torch.vstack(tensors, out=out)  # type: ignore[arg-type]
    rows = [t.view(1, t.numel()) if isinstance(t, Tensor) and t.dim() < 2 else t for t in tensors]
    return cat(rows, out=out)


class _Cat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, *tensors: Tensor) -> Tensor:
        ctx.dim = dim
        ctx.inputs = [(tensor.shape, tensor.is_complex()) for tensor in tensors]
        return run("cat", torch.cat, tensors[0], list(tensors), dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pieces, start = [], 0
        for shape, is_complex in ctx.inputs:
            if shape == (0,):
                piece = grad.new_zeros(0)
            else:
                piece = grad.narrow(ctx.dim, start, shape[ctx.dim])
                start += shape[ctx.dim]
            pieces.append(piece if is_complex else piece.real)
        return (None, *pieces)
