"""Custom ops that communicate, and so must run on every rank, once, and in order.

Arguments are checked when an op runs, not when it is traced, since an error in tracing would be
one rank's alone. So tensor arguments are optional, and fake kernels accept anything.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import (
    hide_from_dynamo,
    is_transforming,
    keep_in_order,
    keep_in_order_for_inductor,
)
from opreg.distributed.checks import is_dense
from opreg.runtime.direct.dispatch import is_plain
from opreg.runtime.direct.library import OUTSIDE_GRAPHS, register


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    capturable: bool = True,
) -> Any:
    def trace(*args: Any) -> Any:
        keep_in_order_for_inductor(op)
        return fake(*args)

    once = None if backward is None else partial(_first_derivative_only, backward)
    tags = () if capturable else OUTSIDE_GRAPHS
    op = register(schema, hide_from_dynamo(kernel), trace, setup_context, once, tags)
    keep_in_order(op)
    return op


def _first_derivative_only(backward: Callable[..., Any], ctx: Any, grads: list[Tensor]) -> Any:
    """`once_differentiable` does not look into a list, nor at what the forward pass saved."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "exchanges between ranks and EngramEmbedding have no second derivative, "
            "so their backward pass cannot take create_graph=True"
        )
    return backward(ctx, grads)


def runs_directly(first: object, group: str = "", tracked: bool = False) -> bool:
    """Whether a kernel may be called without its op. On one rank autograd follows its steps."""
    if not (tracked and group) and is_plain((first,), None):
        return True
    return not torch.compiler.is_compiling() and is_transforming()  # an op would lose tangents


def dense(value: object) -> Tensor | None:
    """`value` if an op can take it, and otherwise None, which the kernel refuses on all ranks."""
    return value if isinstance(value, Tensor) and is_dense(value) else None


def wants_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def size_of(tensor: Tensor | None, dim: int) -> int:
    """For fake kernels: 1 where a bad argument has no such size."""
    return 1 if tensor is None or tensor.dim() == 0 else tensor.shape[dim]


def like(tensor: Tensor | None, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    """For fake kernels: `new_empty`, even of a missing argument."""
    if tensor is None:
        return torch.empty(shape, dtype=dtype)
    return tensor.new_empty(shape, dtype=dtype)
