"""A decoding step's projections, with the norm, activation or residual beside them folded in.

A `norm` here is any module, or `None`. Tensors are `[batch, 1, features]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opreg.models.linear import Linear, linear_of
from opreg.models.norm import Norm, normalize
from opreg.models.steps.chain import Chain
from opreg.models.steps.projections import project
from opreg.models.swap import autocast_dtype, inlined, weight_of
from opreg.operators.matmul.thin_linear.op import thin_linear
from opreg.operators.matmul.thin_linear.reference import Layers
from opreg.runtime.direct.dispatch import has_kernel


def entered(x: Tensor, norm: Any, modules: Sequence[Any]) -> Sequence[Tensor]:
    """What each of the modules makes of `norm(x)`."""
    linears: list[Any] = [*map(linear_of, modules)]
    if both := folded(x, linears, norm):
        return both[0].split([len(each.weight) for each in linears], -1)
    chain = Chain(x)
    if norm is not None:
        normalize(chain, norm)
    project(chain, modules)
    return chain.run()


def left(x: Tensor, module: Any, norm: Any, residual: Tensor, is_ours: bool = False) -> Tensor:
    """`residual + norm(module(x))`. The residual may be overwritten if it `is_ours`."""
    linears, rows = [linear_of(module)], residual.flatten(0, 1)
    layers = _with_norm(_layers(x, linears, residual=rows, norms_result=True), norm)
    if layers and has_kernel("thin_linear", *layers):
        return thin_linear(*layers)[0][:, None]
    if layers and is_ours and _is_one_product(layers):
        rows.addmm_(layers.x, layers.weights[0].T)
        return rows[:, None]
    return added(entered(x, None, [module])[0], norm, residual)


def added(x: Tensor, norm: Any, residual: Tensor) -> Tensor:
    return residual + (x if norm is None else norm(x))


def folded(
    x: Tensor, linears: list[Linear | None], norm: Any, activation: str | None = None
) -> tuple[Tensor, Tensor] | None:
    """`thin_linear` of `norm(x)`, and that. If no kernel takes it, nothing has run."""
    plain = _layers(x, linears, activation=activation)
    if (layers := _with_norm(plain, norm)) and has_kernel("thin_linear", *layers):
        out, normed = thin_linear(*layers)
        return out[:, None], x if normed is None else normed[:, None]
    # A norm that does not fold is a launch of its own, and must then give what `x` is like.
    if norm is None or plain is None or not has_kernel("thin_linear", *plain):
        return None
    x = norm(x)
    return thin_linear(*plain._replace(x=x.flatten(0, 1)))[0][:, None], x


def _is_one_product(a: Layers) -> bool:
    others = a.norm, a.autocast, *a.biases, *a.downs
    return all(each is None for each in others) and a.residual.dtype is a.x.dtype


def _layers(x: Tensor, linears: list[Any], **fields: Any) -> Layers | None:
    if type(x) is not Tensor or not all(linears) or any(each.dropout for each in linears):
        return None
    weights, biases, downs, ups, _, _ = map(list, zip(*linears))
    scale, *others = {each.scale for each in linears if each.down is not None} or {1.0}
    autocast = autocast_dtype(x)
    if others or (autocast is None and any(each.dtype is not x.dtype for each in weights)):
        return None
    rows = x.flatten(0, 1)
    return Layers(rows, weights, biases, downs, ups, float(scale), autocast=autocast, **fields)


def _with_norm(layers: Layers | None, module: Any) -> Layers | None:
    if layers is None or module is None:
        return layers
    norm, weight = inlined(module, Norm), weight_of(module)
    if norm is None or weight is None:
        return None
    # The op rounds a norm's result to the product's dtype, which autocast does only to an input.
    is_cast = layers.autocast is not None and not layers.norms_result
    if not is_cast and norm.dtype(layers.dtype, weight.dtype) is not layers.dtype:
        return None
    return layers._replace(norm=weight, eps=float(norm.eps(module)), offset=norm.offset)
