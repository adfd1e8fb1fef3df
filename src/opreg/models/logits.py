"""The logits of a step whose loss did not need them: a tensor that is computed when first read.

It has its place in autograd's graph from the start. So DDP, FSDP and hooks treat it as any other
output, and only its values wait.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import (
    hide_from_dynamo,
    hollow_tensor,
    is_inside_function,
    keeps_graph,
)
from opreg.models.projection import Projection, gradients

REMEDY = "To compute them in every step, call opreg.accelerate(model, fused_loss=False)."
TOO_LATE = (
    "opreg.accelerate computes the logits of a training step when they are first read, and lm_head"
    f" has changed or been freed since this step. Read them before the optimizer's step. {REMEDY}"
)

aten = torch.ops.aten


class TooLate(RuntimeError):
    """What an output is computed from has changed before its first read."""


def deferred(projection: Projection) -> Tensor:
    return _Project.apply(projection.hidden, projection.weight, projection.bias, projection)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, source: Projection) -> Tensor:
        ctx.softcap = source.softcap
        ctx.save_for_backward(hidden, weight, bias)
        ctx.set_materialize_grads(False)
        return Logits(source, (source.dtype,))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # DDP sends every output a gradient, used or not
            return None, None, None, None
        return *gradients(grad, ctx.saved_tensors, ctx.softcap, ctx.needs_input_grad), None


def linked(loss: Tensor, logits: Logits, criterion: Callable[[Tensor], Tensor]) -> Tensor:
    """`loss`, whose gradient passes through `logits` once somebody watches theirs."""
    logits.detour = _Detour(criterion)
    return _Linked.apply(loss, logits, logits.detour)


class _Detour:
    """The loss once more, from a copy of the logits. Their own tensor would tie a cycle."""

    def __init__(self, criterion: Callable[[Tensor], Tensor]) -> None:
        self._criterion = criterion
        self.ends: tuple[Tensor, Tensor] | None = None

    def take(self, logits: Tensor) -> None:
        if self.ends is None:
            with torch.inference_mode(False), torch.enable_grad():
                copy = logits.clone()
                self.ends = self._criterion(copy), copy


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, detour: _Detour) -> Tensor:
        ctx.detour = detour
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.detour.ends is None:
            return grad, None, None
        loss, copy = ctx.detour.ends
        if not (keeps := keeps_graph()):
            ctx.detour.ends = None
        return None, *torch.autograd.grad(loss, copy, grad, keeps, torch.is_grad_enabled()), None


class Logits(Tensor):
    """Until it is read it has a `source`, and the dtypes to which it has been cast in turn."""

    source: Projection | None
    casts: tuple[torch.dtype, ...]
    computed: Tensor
    detour: _Detour | None = None

    def __new__(cls, source: Projection, casts: tuple[torch.dtype, ...]) -> Logits:
        made = hollow_tensor(cls, source.shape, casts[-1], source.hidden.device)
        made.source, made.casts = source, casts
        return made

    def __init__(self, *args: Any) -> None:
        pass

    def read(self) -> Tensor:
        if self.source is not None:
            with torch.inference_mode(False), torch.no_grad():
                if not self.source.is_intact():
                    raise TooLate(TOO_LATE)
                values = self.source.logits()
                for dtype in self.casts:
                    values = values.to(dtype)
            self.computed, self.source = values, None
        return self.computed

    @classmethod
    @hide_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Logits):
            if first.source is not None and _passes_on(op, first, kwargs):
                return Logits(first.source, (*first.casts, kwargs.get("dtype") or first.dtype))
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"{op} cannot reshape these logits in place. {REMEDY}")
        return op(*_values(args), **{name: _values(each) for name, each in kwargs.items()})

    def register_hook(self, hook: Any) -> Any:
        # FSDP hooks every output, only to learn when the backward begins.
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if self.detour is not None and not home.startswith("torch."):
            self.detour.take(self)
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        if self.detour is not None:
            self.detour.take(self)
        super().retain_grad()

    # These reach for the memory, and not through an op.

    def data_ptr(self) -> int:
        return self.read().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.read().untyped_storage()

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._as_leaf().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        try:
            return repr(self._as_leaf())
        except TooLate as reason:
            return f"<no logits: {reason}>"

    def _as_leaf(self) -> Tensor:
        return self.read().detach().requires_grad_(self.requires_grad)


def _passes_on(op: Any, logits: Logits, options: dict[str, Any]) -> bool:
    """What wrappers do to every output: mixed precision casts it, and DDP clones it."""
    if op is aten.clone.default:
        return is_inside_function() and not options
    if op is not aten._to_copy.default or not options.get("dtype", logits.dtype).is_floating_point:
        return False
    return options.keys() == {"dtype"}


def _values(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return [_values(each) for each in argument]
    return argument.read() if isinstance(argument, Logits) else argument
