"""RMSNorm."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import children_of, is_transforming, parameters_of
from opreg.models.formula import Example, Random
from opreg.models.swap import Swap, inlined, is_unary, weight_of
from opreg.operators.layers.rms_norm.backward import fused_rms_norm_backward
from opreg.runtime.custom_op import for_backward


class Norm(Swap):
    """Scales by `offset + weight`. Unless it `narrows`, a wider weight widens its result."""

    does = "RMSNorm"
    rounds_once = True

    def __init__(self, stock: Any, eps_name: str, offset: float, narrows: bool) -> None:
        super().__init__(stock)
        self.eps_name, self.offset, self.narrows = eps_name, offset, narrows

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        weight = parameters_of(module).get("weight")
        is_vector = weight is not None and weight.dim() == 1 and weight.shape != (1,)
        if is_vector and not children_of(module) and is_unary(module):
            floats = [name for name, value in vars(module).items() if type(value) is float]
            yield from product(floats, (0.0, 1.0), (False, True))

    def references(self) -> list[Callable[..., Any]]:
        def scale(module: Any) -> Any:
            return self.offset + module.weight if self.offset else module.weight

        def by_rsqrt(module: Any, x: Any) -> Any:
            out = x.float() * (x.float().pow(2).mean(-1, True) + self.eps(module)).rsqrt()
            return (out * scale(module)).to(x.dtype if self.narrows else wide(module, x))

        def by_sqrt(module: Any, x: Any) -> Any:
            out = x.float() / (x.float().pow(2).mean(-1, True) + self.eps(module)).sqrt()
            return (out * scale(module)).to(x.dtype if self.narrows else wide(module, x))

        def by_operator(module: Any, x: Any) -> Any:
            shape, weight = module.weight.shape, scale(module).float()
            out = functional.rms_norm(x.float(), shape, weight, self.eps(module))
            return out.to(x.dtype if self.narrows else wide(module, x))

        def wide(module: Any, x: Any) -> Any:
            return x.dtype if x.dtype is module.weight.dtype else torch.float32

        return [by_rsqrt, by_sqrt, by_operator]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        return {"weight": weights(16)}, (values(2, 3, 16),)

    def eps(self, module: Any) -> float:
        return getattr(module, self.eps_name)

    def dtype(self, x: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return x if x is weight or self.narrows else torch.promote_types(x, weight)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs:
            return self.apply(module, args[0])
        return self.stock.forward(module, *args, **kwargs)

    def apply(self, module: Any, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        weight = weight_of(module)
        if weight is None or type(x) is not Tensor:
            return self.stock.forward(module, x)
        dtype = dtype or self.dtype(x.dtype, weight.dtype)
        return fused.rms_norm(x, weight, self.eps(module), offset=self.offset, dtype=dtype)


def normalize(module: Any, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`module(x)`, for any module. A fused one rounds to `dtype` at once."""
    norm = inlined(module, Norm)
    return module(x) if norm is None else norm.apply(module, x, dtype)


def normalize_and_pass(module: Any, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """`normalize`, and `x` for the residual. The norm's backward then adds their gradients."""
    if not (x.requires_grad and torch.is_grad_enabled()) or is_transforming():
        return normalize(module, x, dtype), x
    norm = inlined(module, Norm)
    weight = norm and weight_of(module)
    if weight is None or type(x) is not Tensor:
        return module(x), x
    dtype = dtype or norm.dtype(x.dtype, weight.dtype)
    return _NormAndPass.apply(x, weight, norm.eps(module), norm.offset, dtype)


class _NormAndPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.settings = eps, offset
        ctx.save_for_backward(x, weight)
        return fused.rms_norm(x, weight, eps, offset=offset, dtype=dtype), x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, passing: Tensor) -> tuple[Tensor | None, ...]:
        backward = for_backward(fused_rms_norm_backward)
        for_weight = ctx.needs_input_grad[1]
        grads = backward(grad, *ctx.saved_tensors, passing, *ctx.settings, for_weight, None)
        return *grads[:2], None, None, None


def add_and_normalize(
    module: Any, x: Tensor, residual: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor, bool]:
    """`module(residual + x)`, that sum, and whether no other code has seen the sum."""
    norm = inlined(module, Norm)
    weight = norm and weight_of(module)
    plain = type(x) is type(residual) is Tensor and x.shape == residual.shape
    if weight is None or not plain:
        total = residual + x
        return module(total), total, False
    if dtype is None:
        of_sum = x.dtype
        if of_sum is not residual.dtype:
            of_sum = torch.promote_types(of_sum, residual.dtype)
        dtype = norm.dtype(of_sum, weight.dtype)
    eps = norm.eps(module)
    return *fused.add_rms_norm(x, residual, weight, eps, offset=norm.offset, dtype=dtype), True
