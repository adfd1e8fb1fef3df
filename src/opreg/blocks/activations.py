"""SiLU and GELU, which pointwise ops and gated layers share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.core.kernel_names import shown_as
from opreg.core.language import jit, tl
from opreg.core.plan import Decline

SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
# GELU's tanh form is x * logistic(LINEAR * x + CUBIC * x**3).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@shown_as("sigmoid")
@jit
def logistic(x: tl.tensor) -> tl.tensor:
    """With the fast exponential, whose error shows only where the result is next to 0 or 1."""
    return 1 / (1 + tl.exp(-x))


@jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@jit
def silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    gate = logistic(x)
    return grad * gate * (1 + x * (1 - gate))


@jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * 0.5 * (1 + tl.erf(x * SQRT_HALF))


@jit
def gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    density = tl.exp(-0.5 * x * x) * NORMAL_PEAK
    return grad * (0.5 * (1 + tl.erf(x * SQRT_HALF)) + x * density)


@jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * logistic(x * (x * x * CUBIC + LINEAR))


@jit
def gelu_tanh_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    gate = logistic(x * (x * x * CUBIC + LINEAR))
    return grad * (gate + x * gate * (1 - gate) * (x * x * CUBIC * 3 + LINEAR))


# Each activation with its backward.
SILU = (silu, silu_backward)
GELUS = {
    "none": (gelu, gelu_backward),
    "tanh": (gelu_tanh, gelu_tanh_backward),
}


def activate(x: Tensor, *approximate: str) -> Tensor:
    """In PyTorch: GELU if there is an `approximate`, and else SiLU."""
    return functional.gelu(x, approximate=approximate[0]) if approximate else functional.silu(x)


def slope(x: Tensor, *approximate: str) -> Tensor:
    if approximate:
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate[0])
    share = x.sigmoid()  # `silu_backward` has no derivative of its own
    return share * (1 + x * (1 - share))


# By the names that the experts take: each with its backward, and what tells it from SiLU.
ACTIVATIONS = {"silu": SILU, "gelu": GELUS["none"], "gelu_tanh": GELUS["tanh"]}
APPROXIMATIONS = {"silu": (), "gelu": ("none",), "gelu_tanh": ("tanh",)}


def activation_named(name: str) -> tuple[Any, Any]:
    if name not in ACTIVATIONS:
        raise Decline("the activation is unknown")
    return ACTIVATIONS[name]
