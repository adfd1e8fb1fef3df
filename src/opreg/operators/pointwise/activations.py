"""Activations, and their backwards."""

from __future__ import annotations

import torch

from opreg.blocks import activations
from opreg.blocks.activations import logistic
from opreg.blocks.libdevice import libdevice
from opreg.core.kernel_names import shown_as
from opreg.core.language import jit, tl
from opreg.core.op import Op
from opreg.core.plan import Decline
from opreg.operators.pointwise.declare import pointwise
from opreg.operators.pointwise.formula import (
    FLOATS,
    NUMBERS,
    Formula,
    Input,
    Number,
    rounded,
    rounds_each_step,
    same_dtype,
)
from opreg.operators.pointwise.functions import complement, larger, smaller, times

FLOATS_ONLY = "integers and mixed dtypes"
# For ops that multiply by a sixth, which some of PyTorch's fp64 kernels hold in fp32.
BELOW_FP64 = FLOATS - {torch.float64}


def _activation(
    name: str, function: object, overloads: str = "", dtypes: frozenset[torch.dtype] = FLOATS
) -> Op:
    """An op on tensors of one float dtype, followed by any parameters."""

    def describe(*arguments: Input | Number) -> Formula:
        tensors = tuple([each for each in arguments if isinstance(each, Input)])
        numbers = tuple([each for each in arguments if not isinstance(each, Input)])
        dtype = same_dtype(*arguments[: 1 + name.endswith("_backward")], among=dtypes)
        return Formula(function, tensors, dtype, numbers)

    declined = FLOATS_ONLY if dtypes == FLOATS else f"fp64, {FLOATS_ONLY}"
    return pointwise(name, overloads, falls_back_on=declined)(describe)


def _backward(name: str, function: object) -> Op:
    return _activation(name, function, _with_out(name))


def _with_out(name: str) -> str:
    return f"{name} {name}.grad_input"


@pointwise("relu", "relu relu_")
def relu(input: Input) -> Formula:
    return Formula(larger, (input,), same_dtype(input, among=NUMBERS), (0,))


@shown_as("threshold")
@jit
def _above(x: tl.tensor, other: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(x <= limit, 0, other)


@pointwise("threshold_backward", _with_out("threshold_backward"), falls_back_on="mixed dtypes")
def threshold_backward(grad: Input, input: Input, limit: Number) -> Formula:
    dtype = same_dtype(grad, input, among=NUMBERS)
    if dtype.itemsize == 2 and rounded(limit, dtype) != limit:
        raise Decline("PyTorch's devices round the threshold in different ways")
    return Formula(_above, (input, grad), dtype, (rounded(limit, dtype),))


@shown_as("dropout_backward")
@jit
def _kept(grad: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return grad * mask * scale


@pointwise("native_dropout_backward", "native_dropout_backward", falls_back_on=FLOATS_ONLY)
def native_dropout_backward(grad: Input, mask: Input, scale: Number) -> Formula:
    same_dtype(mask, among=(torch.bool,))
    return Formula(_kept, (grad, mask), same_dtype(grad), (scale,))


@jit
def _leaky(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * slope)


@jit
def _leaky_backward(x: tl.tensor, grad: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, grad, grad * slope)


leaky_relu = _activation("leaky_relu", _leaky)


@pointwise("leaky_relu_backward", _with_out("leaky_relu_backward"), falls_back_on=FLOATS_ONLY)
def leaky_relu_backward(grad: Input, input: Input, slope: Number, is_result: bool) -> Formula:
    if is_result and not slope >= 0:
        raise Decline("the result does not tell the input's sign")
    return Formula(_leaky_backward, (input, grad), same_dtype(grad, input), (slope,))


@jit
def _sigmoid_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return times(times(grad, complement(y)), y)


@jit
def _tanh_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return times(grad, complement(times(y, y)))


def _backward_from_result(name: str, function: object) -> Op:
    def describe(grad: Input, result: Input) -> Formula:
        dtype = same_dtype(grad, result)
        return Formula(function, (grad, result), dtype, widens=not rounds_each_step(grad))

    return pointwise(name, _with_out(name), falls_back_on=FLOATS_ONLY)(describe)


sigmoid_backward = _backward_from_result("sigmoid_backward", _sigmoid_backward)
tanh_backward = _backward_from_result("tanh_backward", _tanh_backward)


silu = _activation("silu", activations.silu)
silu_backward = _backward("silu_backward", activations.silu_backward)


@pointwise("gelu", falls_back_on=FLOATS_ONLY)
def gelu(input: Input, *, approximate: str = "none") -> Formula:
    return Formula(
        _form(approximate, activations.gelu, activations.gelu_tanh), (input,), same_dtype(input)
    )


@pointwise("gelu_backward", _with_out("gelu_backward"), falls_back_on=FLOATS_ONLY)
def gelu_backward(grad: Input, input: Input, *, approximate: str = "none") -> Formula:
    function = _form(approximate, activations.gelu_backward, activations.gelu_tanh_backward)
    return Formula(function, (grad, input), same_dtype(grad, input))


def _form(approximate: str, exact: object, tanh: object) -> object:
    if approximate not in ("none", "tanh"):
        raise Decline("the approximation is unknown")
    return exact if approximate == "none" else tanh


@jit
def _softplus(x: tl.tensor, beta: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(x * beta > limit, x, libdevice.log1p(tl.exp(x * beta)) / beta)


@jit
def _softplus_backward(
    grad: tl.tensor, x: tl.tensor, beta: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    growth = tl.exp(x * beta)
    return tl.where(x * beta > limit, grad, grad * growth / (growth + 1))


softplus = _activation("softplus", _softplus, "softplus softplus.out")
softplus_backward = _backward("softplus_backward", _softplus_backward)


@jit
def _elu(x: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x * scale, libdevice.expm1(x * input_scale) * (alpha * scale))


@jit
def _elu_backward(
    grad: tl.tensor, x: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor
) -> tl.tensor:
    below = grad * input_scale * (alpha * scale) * tl.exp(x * input_scale)
    return tl.where(x <= 0, below, grad * scale)


@jit
def _elu_backward_from_result(
    grad: tl.tensor, y: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor
) -> tl.tensor:
    return tl.where(y <= 0, grad * input_scale * (y + alpha * scale), grad * scale)


elu = _activation("elu", _elu)


@pointwise("elu_backward", _with_out("elu_backward"), falls_back_on=FLOATS_ONLY)
def elu_backward(
    grad: Input, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Input
) -> Formula:
    if is_result and not alpha >= 0:
        raise Decline("the result does not tell the input's sign")
    function = _elu_backward_from_result if is_result else _elu_backward
    return Formula(function, (grad, x), same_dtype(grad, x), (alpha, scale, input_scale))


@jit
def _mish(x: tl.tensor) -> tl.tensor:
    return x * libdevice.tanh(libdevice.log1p(tl.exp(x)))


@jit
def _mish_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    gate = libdevice.tanh(libdevice.log1p(tl.exp(x)))
    return grad * (gate + x * logistic(x) * (1 - gate * gate))


mish = _activation("mish", _mish)
mish_backward = _activation("mish_backward", _mish_backward, "mish_backward")


@jit
def _hardtanh_backward(grad: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((x <= low) | (x >= high), 0, grad)


@jit
def _hardsigmoid(x: tl.tensor) -> tl.tensor:
    return smaller(larger(x + 3, 0), 6) * (1 / 6)


@jit
def _hardsigmoid_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where((x > -3) & (x < 3), grad * (1 / 6), 0)


@jit
def _hardswish(x: tl.tensor) -> tl.tensor:
    return x * smaller(larger(x + 3, 0), 6) * (1 / 6)


@jit
def _hardswish_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x <= -3, 0, tl.where(x < 3, grad * (x / 3 + 0.5), grad))


hardtanh_backward = _backward("hardtanh_backward", _hardtanh_backward)  # its forward is `clamp`
hardsigmoid = _activation("hardsigmoid", _hardsigmoid, dtypes=BELOW_FP64)
hardsigmoid_backward = _activation(
    "hardsigmoid_backward", _hardsigmoid_backward, _with_out("hardsigmoid_backward"), BELOW_FP64
)
hardswish = _activation("hardswish", _hardswish, dtypes=BELOW_FP64)
hardswish_backward = _activation("hardswish_backward", _hardswish_backward, "hardswish_backward")
