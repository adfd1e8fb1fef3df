"""The gated activations of an MLP."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.blocks.references import need_floats, need_shape, rounded, widened
from opreg.runtime.direct.library import define


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, the last dim of `gate` holds the gate and then `up`."""
    return _swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate) * up`, with `up` as in `swiglu`."""
    return _geglu(gate, up, approximate)


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    half = gate.shape[-1] // 2
    return (gate[..., :half], gate[..., half:]) if up is None else (gate, up)


def _checked(gate: Tensor, up: Tensor | None, *approximate: str) -> tuple[Tensor, Tensor]:
    """The gate and `up`. Here and below, only GeGLU has an `approximate`."""
    op = "geglu" if approximate else "swiglu"
    if approximate not in ((), ("tanh",), ("none",)):
        raise ValueError(f"{op}: approximate must be 'tanh' or 'none', not {approximate[0]!r}")
    if up is None:
        need_floats(op, gate=gate)
        if gate.shape[-1] % 2:
            raise ValueError(
                f"{op}: without up, gate's last dim must be even, not {gate.shape[-1]}"
            )
    else:
        need_floats(op, gate=gate, up=up)
        need_shape(op, "up", up, gate.shape)
    return _halves(gate, up)


def _activate(x: Tensor, *approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate[0]) if approximate else functional.silu(x)


def _slope(x: Tensor, *approximate: str) -> Tensor:
    if approximate:
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate[0])
    share = x.sigmoid()  # `silu_backward` has no derivative of its own
    return share * (1 + x * (1 - share))


def _plain(gate: Tensor, up: Tensor | None, *approximate: str) -> Tensor:
    gate, up = _checked(gate, up, *approximate)
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return rounded(_activate(widened(gate), *approximate) * up, dtype)


def _fake(gate: Tensor, up: Tensor | None, *approximate: str) -> Tensor:
    gate, up = _checked(gate, up, *approximate)
    return gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))


def plain_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, *options: Any
) -> tuple[Tensor | None, ...]:
    """The gradients of `gate` and `up`, and the product again for whoever did not keep it."""
    *approximate, with_product = options
    x, y = map(widened, _halves(gate, up))
    grad_gate, grad_up = _slope(x, *approximate) * y * grad, _activate(x, *approximate) * grad
    product = _plain(gate, up, *approximate) if with_product else None
    if up is None:
        return rounded(torch.cat((grad_gate, grad_up), -1), gate.dtype), None, product
    return rounded(grad_gate, gate.dtype), rounded(grad_up, up.dtype), product


def _fake_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, *options: Any
) -> tuple[Tensor | None, ...]:
    product = _fake(gate, up) if options[-1] else None
    return gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape), product


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.approximate = inputs[2:]


def _gradient(fused: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    backward = plain_backward if torch.is_grad_enabled() else fused
    grads = backward(grad, *ctx.saved_tensors, *ctx.approximate, False)
    return *grads[:2], *[None] * len(ctx.approximate)


def _signature(gate: Tensor, up: Tensor | None, *_: str) -> str:
    return "*_ -> *_" if up is None else "* * -> *"


def _define(name: str, arguments: str) -> tuple[Any, Any]:
    schema = f"{name}_backward(Tensor grad, {arguments}, bool with_product)"
    schema += " -> (Tensor, Tensor?, Tensor?)"
    backward = define(schema, plain_backward, _fake_backward)
    gradient = partial(_gradient, backward)
    schema = f"{name}({arguments}) -> Tensor"
    return define(schema, _plain, _fake, _save, gradient, _signature), backward


_swiglu, swiglu_backward = _define("swiglu", "Tensor gate, Tensor? up")
_geglu, geglu_backward = _define("geglu", "Tensor gate, Tensor? up, str approximate")
