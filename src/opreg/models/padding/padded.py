"""A tensor of stock's shape that holds only the packed tokens, until somebody reads it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import as_plain_tensors, hide_from_dynamo
from opreg.models.logits import Logits
from opreg.models.padding import request
from opreg.models.padding.packing import Packing
from opreg.models.padding.replay import Replay

# What a head may do to each token around its projection, if given no other tensor.
_ROWWISE = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.div, Tensor.__truediv__}
_ROWWISE |= {Tensor.float, Tensor.to, Tensor.contiguous}


@dataclass(eq=False)
class Rows:
    """The source of a `Padded`, as a `Projection` is that of `Logits`."""

    hidden: Tensor  # the packed tokens
    packing: Packing
    replay: Replay | None = None  # or else the padding is zeros
    anchor: Tensor | None = None
    whole: Any = None  # gives all positions from the replay's output
    weight = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packing.padded_shape(self.hidden)

    def is_intact(self) -> bool:
        """As far as the head goes. The replay has its own test, and its own error."""
        source = self.hidden.source if isinstance(self.hidden, Logits) else None
        return source is None or source.is_intact()

    def logits(self) -> Tensor:
        if self.replay is None:
            return self.packing.spread(self.hidden)
        values = self.replay.values(self.whole)
        return values.read() if isinstance(values, Logits) else values


class Padded(Logits):
    rows: Rows
    _rests: list[Tensor]  # the gradient at the padding, if this backward pass has one
    kept: Tensor | None = None  # by `retain_grad`

    @staticmethod
    def of(rows: Rows) -> Tensor:
        return _Spread.apply(rows.hidden, rows.anchor, rows)

    def then(self, step: Callable[[Tensor], Tensor]) -> Tensor:
        """`step(self)`, for a step that treats each token by itself."""
        rows, before = self.rows, self.rows.whole
        if (packed := step(rows.hidden)) is rows.hidden:
            return self
        return Padded.of(replace(rows, hidden=packed, whole=lambda output: step(before(output))))

    def _is_rowwise(self, function: Any, rest: Any) -> bool:
        if function is Tensor.__getitem__:
            parts = rest[0] if isinstance(rest[0], tuple) else rest
            return all(_takes_all(part) for part in parts)
        return function in _ROWWISE and all(map(_is_scalar_or_float_dtype, rest))

    @classmethod
    @hide_from_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        # Only for the model's own code: the result is no child of `first` in autograd's graph.
        is_inside = request.labels.get() is not None and torch.is_grad_enabled()
        if is_inside and is_packed(first):
            if first._is_rowwise(function, (*args[1:], *kwargs.values())):
                if function is Tensor.__getitem__:
                    return first
                return first.then(lambda x, rest=args[1:]: function(x, *rest, **kwargs))
        with as_plain_tensors():
            return function(*args, **kwargs)

    # The loss is computed from the packed tokens, so that is where every gradient passes.

    def register_hook(self, hook: Any) -> Any:
        rows = self.rows
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if home.startswith("torch."):  # FSDP only wants to learn when the backward begins
            return rows.hidden.register_hook(hook)  # type: ignore[no-untyped-call]
        packing, rests = rows.packing, self._rests

        def on_packed(grad: Tensor) -> Tensor | None:
            if (changed := hook(packing.spread(grad, *rests))) is None:
                return None
            for rest in rests:  # which the replay has yet to take
                rest.copy_(packing.spread(torch.zeros_like(grad), changed))
            return packing.pack_gradient(changed)

        if (node := rows.hidden.grad_fn) is not None:
            node.register_hook(lambda *_: rests.clear())
        return rows.hidden.register_hook(on_packed)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        me = weakref.ref(self)

        def keep(grad: Tensor) -> None:
            if (padded := me()) is not None:
                padded.kept = grad if padded.kept is None else padded.kept + grad

        self.register_hook(keep)

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return self.kept


def is_packed(value: Any) -> bool:
    """Whether this is a `Padded` that nobody has read, and so nobody has written to."""
    return type(value) is Padded and value.source is not None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, anchor: Tensor | None, rows: Rows) -> Tensor:
        made: Any = Padded(rows, (packed.dtype,))  # type: ignore[arg-type]
        made.rows = rows
        made._rests = ctx.rests = []
        ctx.packing, ctx.replay, ctx.whole = rows.packing, rows.replay, rows.whole
        ctx.set_materialize_grads(False)
        return made

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # DDP sends every output a gradient, used or not
            return None, None, None
        packed = ctx.packing.pack_gradient(grad)
        rest = ctx.packing.spread(torch.zeros_like(packed), grad)
        if ctx.needs_input_grad[1] and rest.any():
            ctx.replay.pending.append((ctx.whole, rest))
            ctx.rests[:] = [rest]
        return packed, None, None


def _takes_all(index: Any) -> bool:
    return index is ... or (isinstance(index, slice) and index in (slice(None), slice(0, None)))


def _is_scalar_or_float_dtype(value: Any) -> bool:
    if isinstance(value, torch.dtype):
        return value.is_floating_point
    return isinstance(value, int | float | torch.device)
