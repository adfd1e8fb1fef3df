"""RMSNorm."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import children_of, parameters_of
from opreg.models.formula import Example, Random
from opreg.models.steps.chain import Chain, Fork
from opreg.models.steps.layers import Add, AddAndNormalize, Normalize
from opreg.models.swap import Swap, inlined, is_unary, weight_of


class Norm(Swap):
    """Scales by `offset + weight`. Unless it `narrows`, a wider weight widens its result."""

    does = "RMSNorm"
    rounds_once = True

    def __init__(self, stock: Any, eps_name: str, offset: float, narrows: bool) -> None:
        super().__init__(stock)
        self.eps_name, self.offset, self.narrows = eps_name, offset, narrows

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        weight = parameters_of(module).get("weight")
        is_vector = weight is not None and weight.dim() == 1 and weight.shape != (1,)
        if is_vector and not children_of(module) and is_unary(module):
            floats = [name for name, value in vars(module).items() if type(value) is float]
            yield from product(floats, (0.0, 1.0), (False, True))

    def references(self) -> list[Callable[..., Any]]:
        def scale(module: Any) -> Any:
            return self.offset + module.weight if self.offset else module.weight

        def by_rsqrt(module: Any, x: Any) -> Any:
            out = x.float() * (x.float().pow(2).mean(-1, True) + self.eps(module)).rsqrt()
            return (out * scale(module)).to(x.dtype if self.narrows else wide(module, x))

        def by_sqrt(module: Any, x: Any) -> Any:
            out = x.float() / (x.float().pow(2).mean(-1, True) + self.eps(module)).sqrt()
            return (out * scale(module)).to(x.dtype if self.narrows else wide(module, x))

        def by_operator(module: Any, x: Any) -> Any:
            shape, weight = module.weight.shape, scale(module).float()
            out = functional.rms_norm(x.float(), shape, weight, self.eps(module))
            return out.to(x.dtype if self.narrows else wide(module, x))

        def wide(module: Any, x: Any) -> Any:
            return x.dtype if x.dtype is module.weight.dtype else torch.float32

        return [by_rsqrt, by_sqrt, by_operator]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        return {"weight": weights(16)}, (values(2, 3, 16),)

    def eps(self, module: Any) -> float:
        return getattr(module, self.eps_name)

    def dtype(self, x: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return x if x is weight or self.narrows else torch.promote_types(x, weight)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        weight = weight_of(module)
        if len(args) != 1 or kwargs or weight is None or type(x := args[0]) is not Tensor:
            return self.stock.forward(module, *args, **kwargs)
        dtype = self.dtype(x.dtype, weight.dtype)
        return fused.rms_norm(x, weight, self.eps(module), offset=self.offset, dtype=dtype)


class WeightlessNorm(Swap):
    does = "RMSNorm"
    rounds_once = True

    def __init__(self, stock: Any, eps_name: str) -> None:
        super().__init__(stock)
        self.eps_name = eps_name

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if not parameters_of(module) and not children_of(module) and is_unary(module):
            yield from ((name,) for name, value in vars(module).items() if type(value) is float)

    def references(self) -> list[Callable[..., Any]]:
        def reference(module: Any, x: Any) -> Any:
            squares = x.float().pow(2).mean(-1, True) + getattr(module, self.eps_name)
            return (x.float() * squares.rsqrt()).to(x.dtype)

        return [reference]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        return {}, (values(2, 3, 16),)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is not Tensor or not x.is_floating_point() or not x.dim():
            return self.stock.forward(module, *args, **kwargs)
        return fused.rms_norm(x, x.new_ones(x.shape[-1]), getattr(module, self.eps_name))


def normalize(chain: Chain, module: Any, forks: bool = False) -> None:
    """Replace the top value by what any module makes of it, or if it `forks`, push that."""
    norm = inlined(module, Norm) if chain.is_plain else None
    if norm is not None and (weight := weight_of(module)) is not None:
        chain.add(Normalize(norm.eps(module), norm.offset, norm.dtype, forks), weight)
    else:
        chain.call(*[_same] * forks, module)


def add_and_normalize(chain: Chain, module: Any) -> None:
    """Replace the top two values by their sum, and what any module makes of that."""
    norm = inlined(module, Norm) if chain.has_pair else None
    if norm is not None and (weight := weight_of(module)) is not None:
        chain.add(AddAndNormalize(norm.eps(module), norm.offset, norm.dtype), weight)
    else:
        add(chain)
        chain.call(_same, module)


def add_and_fork(chain: Chain) -> None:
    """Replace each of the top two values by their sum."""
    add(chain)
    if chain.is_plain:
        chain.add(Fork())
    else:
        chain.call(_same, _same)


def add(chain: Chain) -> None:
    if chain.has_pair:
        chain.add(Add())
    else:
        chain.call(operator.add, takes=2)


def _same(x: Tensor) -> Tensor:
    return x
