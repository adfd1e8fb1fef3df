"""`thin_linear` in plain PyTorch, and the checks on its arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.blocks.activations import APPROXIMATIONS, activate
from opreg.blocks.normalizing import normalized
from opreg.blocks.references import FLOATS, need_one_device, need_shape, need_tensor, widened

_OP = "thin_linear"


class Layers(NamedTuple):
    """The op's arguments, in their order: tensors, or for the planner their specs.

    The result has the layers' outputs side by side, or with an `activation` the gated product of
    the two. Last comes the `residual`. The second result is what the `norm` made of `x`.
    """

    x: Any  # [tokens, inputs]
    weights: list[Any]
    biases: list[Any]  # these three have an entry for each weight, which may be `None`
    downs: list[Any]  # LoRA's A
    ups: list[Any]  # and its B
    scale: float = 1.0  # of LoRA's term
    norm: Any = None  # the weight of an RMSNorm
    eps: float = 1e-6
    offset: float = 0.0
    norms_result: bool = False  # and not `x`
    activation: str | None = None
    residual: Any = None
    autocast: torch.dtype | None = None  # all factors are rounded to it, or else to the weights'

    @classmethod
    def plain(cls, x: Any, weights: list[Any], **fields: Any) -> Layers:
        lacking: Any = {name: [None] * len(weights) for name in ("biases", "downs", "ups")}
        return cls(x, weights, **lacking | fields)

    @property
    def dtype(self) -> torch.dtype:
        return self.autocast or self.weights[0].dtype

    @property
    def result_dtype(self) -> torch.dtype:
        if self.residual is None:
            return self.dtype
        return torch.promote_types(self.dtype, self.residual.dtype)

    @property
    def norms_x(self) -> bool:
        return self.norm is not None and not self.norms_result

    @property
    def widths(self) -> list[int]:
        """Of the result's parts."""
        return [each.shape[0] for each in self.weights[: 1 if self.activation else None]]


def fake(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    a = Layers(*arguments)
    need_tensor(_OP, "x", a.x, ("tokens", "inputs"), FLOATS)
    tokens, depth = a.x.shape
    if not 0 < len(a.weights) == len(a.biases) == len(a.downs) == len(a.ups):
        raise ValueError(f"{_OP}: weights, biases, downs and ups must be as long, and not empty")
    for weight, bias, down, up in zip(a.weights, a.biases, a.downs, a.ups):
        need_tensor(_OP, "a weight", weight, ("outputs", "inputs"), FLOATS)
        _need(a, "a weight", weight, weight.shape[0], depth)
        _need(a, "a bias", bias, weight.shape[0])
        if down is not None or up is not None:
            need_tensor(_OP, "a down", down, ("rank", "inputs"), FLOATS)
            need_tensor(_OP, "an up", up, ("outputs", "rank"), FLOATS)
            _need(a, "a down", down, down.shape[0], depth)
            _need(a, "an up", up, weight.shape[0], down.shape[0])
    if a.activation is not None:
        if a.activation not in APPROXIMATIONS:
            raise ValueError(f"{_OP}: there is no activation {a.activation!r}")
        if len(a.weights) != 2 or a.weights[0].shape != a.weights[1].shape:
            raise ValueError(f"{_OP}: an activation needs two weights of one shape")
    _need(a, "norm", a.norm, sum(a.widths) if a.norms_result else depth)
    _need(a, "residual", a.residual, tokens, sum(a.widths))
    normed = a.x.new_empty(a.x.shape, dtype=a.dtype) if a.norms_x else None
    return a.x.new_empty(tokens, sum(a.widths), dtype=a.result_dtype), normed


def _need(a: Layers, name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None:
        need_tensor(_OP, name, tensor, tuple(map(str, shape)), FLOATS)
        need_shape(_OP, name, tensor, shape)
        need_one_device(_OP, **{"x": a.x, name: tensor})


# fmt: off
def thin_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], downs: list[Tensor | None],
    ups: list[Tensor | None], scale: float, norm: Tensor | None, eps: float, offset: float,
    norms_result: bool, activation: str | None, residual: Tensor | None,
    autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    a = Layers(
        x, weights, biases, downs, ups, scale, norm, eps, offset, norms_result, activation,
        residual, autocast,
    )
    fake(*a)
    x = (normalized(x, a.norm, eps, offset) if a.norms_x else x).to(a.dtype).contiguous()
    outputs = []
    for weight, bias, down, up in zip(weights, biases, downs, ups):
        y = linear(x, weight.to(a.dtype), None if bias is None else bias.to(a.dtype))
        if down is not None and up is not None:
            y = y.addmm(linear(x, down.to(a.dtype)), up.to(a.dtype).T, alpha=scale)
        outputs.append(y)
    if activation is None:
        y = torch.cat(outputs, 1)
    else:
        y = (activate(widened(outputs[0]), *APPROXIMATIONS[activation]) * outputs[1]).to(a.dtype)
    if norm is not None and norms_result:
        y = normalized(y, norm, eps, offset).to(a.dtype)
    return y if residual is None else (y + residual).contiguous(), x if a.norms_x else None
# fmt: on
