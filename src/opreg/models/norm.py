"""RMSNorm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg import fused
from opreg.core.torch_private import is_transforming
from opreg.models.recompute import as_in_forward
from opreg.models.swap import Swap, inlined, weight_of
from opreg.operators.layers.rms_norm.backward import fused_rms_norm_backward
from opreg.runtime.custom_op import for_backward


class Norm(Swap):
    does = "RMSNorm"
    offset = 0.0

    def weight(self, module: Any) -> Any:
        """`None` if this call must take the stock code."""
        return weight_of(module)

    def eps(self, module: Any) -> float:
        return module.variance_epsilon

    def dtype(self, x: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return x if x is weight else torch.promote_types(x, weight)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs:
            return self.apply(module, args[0])
        return self.stock.forward(module, *args, **kwargs)

    def apply(self, module: Any, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        weight = self.weight(module)
        if weight is None or type(x) is not Tensor:
            return self.stock.forward(module, x)
        dtype = dtype or self.dtype(x.dtype, weight.dtype)
        return fused.rms_norm(x, weight, self.eps(module), offset=self.offset, dtype=dtype)


class GemmaNorm(Norm):
    """Scales by `1 + weight`, and casts after it."""

    methods = ("forward", "_norm")
    offset = 1.0

    def weight(self, module: Any) -> Any:
        return None if _has_own_norm(module) else weight_of(module)

    def eps(self, module: Any) -> float:
        return module.eps

    def dtype(self, x: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return x


@as_in_forward
def _has_own_norm(module: Any) -> bool:
    return "_norm" in vars(module)


def normalize(module: Any, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`module(x)`, for any module. A fused one rounds to `dtype` at once."""
    norm = inlined(module, Norm)
    return module(x) if norm is None else norm.apply(module, x, dtype)


def normalize_and_pass(module: Any, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """`normalize`, and `x` for the residual. The norm's backward then adds their gradients."""
    if not (x.requires_grad and torch.is_grad_enabled()) or is_transforming():
        return normalize(module, x, dtype), x
    norm = inlined(module, Norm)
    weight = norm and norm.weight(module)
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
    weight = norm and norm.weight(module)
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
