"""The functions of `operators/matmul/grouped`, in eager and compiled code.

Where no kernel takes a call, PyTorch's grouped matmul does, or else a loop over the groups.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.activations import APPROXIMATIONS
from opreg.core.torch_private import is_transforming
from opreg.fused.layers import geglu, swiglu
from opreg.operators.moe.permute import permute_rows
from opreg.runtime.custom_op import schema_from
from opreg.runtime.direct.dispatch import is_plain, needs_grad, run
from opreg.runtime.direct.library import OUTSIDE_GRAPHS, define, register

MAX_GROUPS = 1023  # of PyTorch's kernel
ALIGNMENT = 16


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor, widens: bool = False) -> Tensor:
    """`[rows, K] @ [groups, K, N] -> [rows, N]`, or `[M, rows] @ [rows, N] -> [groups, M, N]`.

    If it `widens`, the result is in fp32.
    """
    if is_plain((a, b, ends), None) and not needs_grad((a, b)):
        return _compute(a, b, ends, widens)
    result = (_looped if is_transforming() else _registered)(a, b, ends)
    return result.float() if widens else result


def matrices_gradient(
    rows: Tensor, grad: Tensor, like: Tensor, ends: Tensor, widens: bool = False
) -> Tensor:
    """Of `b` in `grouped_mm(rows, b, ends)`, laid out as it is, or autograd would copy it."""
    if like.stride(2) == 1:
        return grouped_mm(rows.t(), grad, ends, widens)
    return grouped_mm(grad.t(), rows, ends, widens).mT


@cache
def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    if not hasattr(torch.nn.functional, "grouped_mm") or dtype == torch.float64:
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu"


def _is_aligned(matrix: Tensor) -> bool:
    sizes, (*outer, down, across) = matrix.shape, matrix.stride()
    pitch, length = (down, sizes[-1]) if across == 1 else (across if down == 1 else 0, sizes[-2])
    step = ALIGNMENT // matrix.itemsize
    is_even = pitch % step == 0 and sum(outer) % step == 0 and matrix.data_ptr() % ALIGNMENT == 0
    return is_even and pitch >= length and 0 not in sizes


def _compute(a: Tensor, b: Tensor, ends: Tensor, widens: bool = False) -> Tensor:
    return run("grouped_mm", grouped_mm_natively, a, a, b, ends, widens)


def grouped_mm_natively(a: Tensor, b: Tensor, ends: Tensor, widens: bool = False) -> Tensor:
    if widens:
        return grouped_mm_natively(a, b, ends).float()
    # A group may begin at any row, and has to begin on a boundary.
    has_dense_rows = a.stride(1) == 1 if b.dim() == 3 else a.stride(0) == b.stride(1) == 1
    is_native = (
        _has_kernel(a.device, a.dtype)
        and has_dense_rows
        and ends.shape[0] <= MAX_GROUPS
        and b.shape[-1] * b.itemsize % ALIGNMENT == 0  # or the result would be padded
        and _is_aligned(a)
        and _is_aligned(b)
    )
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        if not (is_native and _never_waits(a)):
            return _masked(a, b, ends)
    return torch.nn.functional.grouped_mm(a, b, offs=ends) if is_native else _looped(a, b, ends)


def _never_waits(a: Tensor) -> bool:
    """Elsewhere PyTorch reads the ends on the host, and loops."""
    has_generation = torch.cuda.get_device_capability(a.device)[0] in (9, 10)
    return a.dtype == torch.bfloat16 and has_generation and not torch.version.hip


def _looped(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    try:
        spans = list(pairwise([0, *ends.tolist()]))
    except RuntimeError:  # under `vmap`, each sample has its own
        return _masked(a, b, ends)
    with torch.autocast(a.device.type, enabled=False):
        if b.dim() == 2:
            return torch.stack([a[:, start:end] @ b[start:end] for start, end in spans])
        groups = [a[start:end] @ each for (start, end), each in zip(spans, b) if start < end]
    return torch.cat([*groups, a.new_zeros(a.shape[0] - spans[-1][1], b.shape[2])])


def _masked(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """For where the host cannot read the ends. Every group multiplies all the rows."""
    rows = torch.arange(len(a if b.dim() == 3 else b), device=a.device)
    group = (rows.unsqueeze(1) >= ends).sum(1, keepdim=True)
    masks = [group == number for number in range(len(ends))]
    with torch.autocast(a.device.type, enabled=False):
        if b.dim() == 2:
            return torch.stack([a.where(mask.t(), 0) @ b.where(mask, 0) for mask in masks])
        result = a.new_zeros(len(a), b.shape[2])
        for mask, each in zip(masks, b):
            result = torch.where(mask, a.where(mask, 0) @ each, result)
    return result


def _fake(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(*(ends.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, ends), (for_a, for_b, _) = ctx.saved_tensors, ctx.needs_input_grad
    if b.dim() == 2:
        grad_a = grouped_mm(b, grad.mT, ends).t() if for_a else None
        return grad_a, grouped_mm(a.t(), grad, ends) if for_b else None, None
    grad = grad.contiguous()
    grad_a = grouped_mm(grad, b.mT, ends) if for_a else None
    return grad_a, matrices_gradient(a, grad, b, ends) if for_b else None, None


# PyTorch's own op has a fake kernel for bf16 only.
_SCHEMA = "grouped_mm(Tensor a, Tensor b, Tensor ends) -> Tensor"
_registered = register(_SCHEMA, _compute, _fake, _save, _gradient, OUTSIDE_GRAPHS, plain=_looped)


def gated(activation: str) -> Callable[[Tensor], Tensor]:
    approximate = APPROXIMATIONS[activation]
    return partial(geglu, approximate=approximate[0]) if approximate else swiglu


def grouped_glu_natively(
    x: Tensor,
    gate_up: Tensor,
    ends: Tensor,
    slots: Tensor,
    sources: Tensor,
    activation: str,
    keeps: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gated activations of each row's token, and if it `keeps` that, their projection."""
    projected = grouped_mm(permute_rows(x, slots, sources), gate_up.mT, ends)
    return gated(activation)(projected), projected if keeps else None


def _glu_fake(
    x: Tensor,
    gate_up: Tensor,
    ends: Tensor,
    slots: Tensor,
    sources: Tensor,
    activation: str,
    keeps: bool,
) -> tuple[Tensor, Tensor | None]:
    rows, both = sources.shape[0], gate_up.shape[1]
    return x.new_empty(rows, both // 2), x.new_empty(rows, both) if keeps else None


grouped_glu = define(
    schema_from("grouped_glu", grouped_glu_natively),
    grouped_glu_natively,
    _glu_fake,
    tags=OUTSIDE_GRAPHS,
)
