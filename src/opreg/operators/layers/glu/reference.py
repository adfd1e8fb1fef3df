"""The gated activations in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.activations import activate, slope
from opreg.blocks.references import (
    need_floats,
    need_shape,
    rounded,
    widened,
)


def _split(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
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
    return _split(gate, up)


def swiglu(gate: Tensor, up: Tensor | None, *approximate: str) -> Tensor:
    gate, up = _checked(gate, up, *approximate)
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return rounded(activate(widened(gate), *approximate) * up, dtype)


def geglu(gate: Tensor, up: Tensor | None, approximate: str) -> Tensor:
    return swiglu(gate, up, approximate)


def fake(gate: Tensor, up: Tensor | None, *approximate: str) -> Tensor:
    gate, up = _checked(gate, up, *approximate)
    return gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))


def swiglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, with_product: bool, *approximate: str
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `gate` and `up`, and the product again for whoever did not keep it."""
    x, y = map(widened, _split(gate, up))
    grad_gate, grad_up = slope(x, *approximate) * y * grad, activate(x, *approximate) * grad
    product = swiglu(gate, up, *approximate) if with_product else None
    if up is None:
        return rounded(torch.cat((grad_gate, grad_up), -1), gate.dtype), None, product
    return rounded(grad_gate, gate.dtype), rounded(grad_up, up.dtype), product


def geglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, approximate: str, with_product: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return swiglu_backward(grad, gate, up, with_product, approximate)


def fake_backward(
    grad: Tensor, gate: Tensor, up: Tensor | None, *options: Any
) -> tuple[Tensor | None, ...]:
    product = fake(gate, up) if options[-1] else None
    return gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape), product
