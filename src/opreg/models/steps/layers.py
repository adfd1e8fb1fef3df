"""The steps between the matmuls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.models.steps.chain import Step, Tensors, Wanted
from opreg.operators.attention import direct
from opreg.operators.layers.glu import ops as glu
from opreg.operators.layers.rms_norm.backward import fused_rms_norm_backward
from opreg.operators.layers.rms_norm.forward import add_rms_norm, fused_rms_norm
from opreg.operators.layers.rotary.ops import rotary, rotary_backward


class Add(Step):
    """`residual, x` become their sum."""

    needs_node = False

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        values.append(values.pop(-2) + values.pop())
        return ()

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        grads.append(grads[-1])
        return ()

    def give_up(self) -> bool:
        return True


class Normalize(Step):
    """`x` becomes its RMSNorm, or if it `forks`, `x` and that. Its tensor is the weight."""

    def __init__(
        self, eps: float, offset: float, dtype_of: Callable[..., torch.dtype], forks: bool
    ) -> None:
        self.settings, self.dtype_of, self.forks = (eps, offset), dtype_of, forks
        self.needs_node = forks
        self.read_as: torch.dtype | None = None  # autocast's, if only matmuls read the result

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        x, weight = values[-1] if self.forks else values.pop(), tensors[0]
        dtype = self.read_as or self.dtype_of(x.dtype, weight.dtype)
        values.append(fused_rms_norm(x, weight, *self.settings, dtype))
        return x, weight

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        grad, passing = grads.pop(), grads.pop() if self.forks else None
        found = fused_rms_norm_backward(grad, *kept, passing, *self.settings, any(wanted), None)
        grads.append(found[0])
        return found[1:2]


class AddAndNormalize(Normalize):
    """`Add`, and a `Normalize` that forks, in one pass."""

    def __init__(self, eps: float, offset: float, dtype_of: Callable[..., torch.dtype]) -> None:
        super().__init__(eps, offset, dtype_of, forks=False)

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        x, residual, weight = values.pop(), values.pop(), tensors[0]
        of_sum = x.dtype
        if of_sum is not residual.dtype:
            of_sum = torch.promote_types(of_sum, residual.dtype)
        self.narrower = None if x.dtype is of_sum else x.dtype
        dtype = self.read_as or self.dtype_of(of_sum, weight.dtype)
        normed, total = add_rms_norm(x, residual, weight, *self.settings, dtype)
        values += total, normed
        return total, weight

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        grad, passing = grads.pop(), grads.pop()
        wide, of_weight, narrow = fused_rms_norm_backward(
            grad, *kept, passing, *self.settings, any(wanted), self.narrower
        )
        grads += wide, wide if narrow is None else narrow
        return (of_weight,)


class Rotate(Step):
    """`q, k, v` become heads, `[batch, heads, seq, dim]`, the first two rotated.

    Its tensors are `cos`, `sin`, and the weights of any norms of `q` and `k`.
    """

    def __init__(self, tokens: tuple[int, ...], dim: int, eps: float) -> None:
        self.heads, self.eps = (*tokens, -1, dim), eps

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        q, k, v = [each.view(self.heads).transpose(1, 2) for each in values[-3:]]
        values[-3:] = *rotary(q, k, *tensors, self.eps, False), v
        return (*tensors, None, None) if tensors[2] is None else (*tensors, q, k)

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        *turned, both = rotary_backward(grads[-3], grads[-2], *kept, self.eps, False, any(wanted))
        rows = self.heads[0] * self.heads[1]
        grads[-3:] = [each.transpose(1, 2).reshape(rows, -1) for each in (*turned, grads[-1])]
        return None, None, *((None, None) if both is None else both.unbind())


class Attend(Step):
    """Heads `q, k, v` become the attention's result. Tensors and `options` are the op's others."""

    def __init__(self, *options: Any) -> None:
        self.options = options

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        q, k, v = values[-3:]
        if trains:
            q.requires_grad_()  # by which the op knows to start compiling its backward
        out, lse = direct.attention(q, k, v, *tensors, *self.options)
        values[-3:] = (out.transpose(1, 2).reshape(-1, out.shape[1] * out.shape[3]),)
        return out, lse, q, k, v, *tensors

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        batch, heads, seq, dim = kept[0].shape
        grad = grads.pop().view(batch, seq, heads, dim).transpose(1, 2)
        grads += direct.attention_backward(grad, *kept[:2], False, *kept[2:], *self.options)[:3]
        return [None] * len(wanted)


class Gating(NamedTuple):
    """A gated activation, as ops. They take the gate, then `up` or `None`, then the options."""

    product: Callable[..., Tensor]
    backward: Callable[..., tuple[Tensor, ...]]
    options: tuple[str, ...] = ()


GATINGS: dict[str | None, Gating] = {
    "silu": Gating(glu.swiglu, glu.swiglu_backward),
    "gelu": Gating(glu.geglu, glu.geglu_backward, ("none",)),
    "gelu_tanh": Gating(glu.geglu, glu.geglu_backward, ("tanh",)),
}


class Gate(Step):
    """`gate, up` become their gated product. If `is_packed`, they are the halves of one value."""

    needs_node = False

    def __init__(self, gating: Gating, is_packed: bool) -> None:
        self.gating, self.is_packed = gating, is_packed

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        up = None if self.is_packed else values.pop()
        gate = values.pop()
        values.append(self.gating.product(gate, up, *self.gating.options))
        return gate, up

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        self.undo(grads, kept, with_product=False)
        return ()

    def undo(self, grads: list[Tensor], kept: Tensors, with_product: bool) -> Tensor:
        """`backward`, whose kernel can also write the product again."""
        *halves, product = self.gating.backward(
            grads.pop(), *kept, *self.gating.options, with_product
        )
        grads += halves[:1] if self.is_packed else halves
        return product
