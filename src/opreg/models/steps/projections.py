"""The step for linear layers that read one input, with any LoRA adapters on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.core.torch_private import can_bypass_dispatcher
from opreg.fused.loss_chunks import has_wide_matmul
from opreg.models.linear import Linear, is_idle, linear_of
from opreg.models.padding.request import packing_of
from opreg.models.steps.chain import Chain, Step, Tensors, Wanted
from opreg.models.steps.layers import Gate, Normalize

_has_wide_matmul = cache(has_wide_matmul)


def project(chain: Chain, modules: Sequence[Any]) -> None:
    """Replace the top value by what each of the modules makes of it."""
    if not add_linears(chain, [*map(linear_of, modules)]):
        chain.call(*modules)


def drop(chain: Chain, dropout: Any) -> None:
    if not is_idle(dropout):
        chain.call(dropout)


def add_linears(chain: Chain, linears: list[Any]) -> bool:
    """Whether they could be added. Any may be `None`."""
    if not chain.is_plain or not all([each and each.weight.shape[0] > 1 for each in linears]):
        return False
    drops = any([each.dropout for each in linears])
    before = chain.steps[-1][0] if chain.steps else None
    if before is None:
        if drops and not chain.values[-1].is_contiguous():
            return False  # dropout draws in the order of memory
        if chain.autocast not in (
            None,
            chain.values[-1].dtype,
        ):  # or the node would save the wide one too
            chain.call(partial(_cast, dtype=chain.autocast))
    elif isinstance(before, Normalize):
        before.read_as = chain.autocast
    gate = chain.steps.pop()[0] if isinstance(before, Gate) else None
    tensors = [each.weight for each in linears] + [each.bias for each in linears]
    adapted = [place for place, each in enumerate(linears) if each.down is not None]
    branches = []
    for places in [[place] for place in adapted] if drops else [adapted] * bool(adapted):
        own = [linears[place] for place in places]
        branches.append(Adapters(places, own))
        tensors.append(_mask(own[0], chain.tokens.numel()) if own[0].dropout else None)
        tensors += [each.down for each in own] + [each.up for each in own]
    chain.add(Project(len(linears), branches, chain.autocast, gate), *tensors)
    return True


def _mask(adapted: Linear, rows: int) -> Tensor:
    """What PEFT's dropout would draw, which depends on its input's shape and dtype alone."""
    down: Any = adapted.down
    packing = packing_of(rows)
    drawn = down.new_empty(rows if packing is None else prod(packing.shape), down.shape[1])
    mask = torch.native_dropout(drawn, adapted.dropout, True)[1]
    return mask if packing is None else packing.take(mask)


class Project(Step):
    """`x` becomes a result for each layer. The tensors are weights, biases, then each branch's.

    After a `gate`, `x` is not kept for the backward pass, which makes it again on its way.
    """

    def __init__(
        self, count: int, branches: list[Adapters], autocast: torch.dtype | None, gate: Any
    ) -> None:
        self.count, self.branches, self.autocast, self.gate = count, branches, autocast, gate
        self.needs_node = count > 1 or bool(branches or gate)
        self.multiply: Callable[..., Tensor] = linear

    def give_up(self) -> bool:
        self.multiply = lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0])
        return False

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        halves = self.gate.forward(values, (), trains) if self.gate else ()
        count, x = self.count, _cast(values.pop(), self.autocast)
        terms = tensors[: 2 * count]
        if trains and self.autocast:  # else autocast may have them in its cache
            terms = [None if each is None else _cast(each, self.autocast) for each in terms]
        outs = [
            self.multiply(x, weight, bias) for weight, bias in zip(terms[:count], terms[count:])
        ]
        kept, first = [*terms[:count]], 2 * count
        for branch in self.branches:
            kept += branch.forward(x, outs, tensors[first : (first := first + branch.takes)])
        values += outs
        self.dtype = x.dtype
        self.reads_x = bool(self.branches) or any([each.requires_grad for each in tensors[:count]])
        return [*kept, *halves] if self.gate else [*kept, x if self.reads_x else None]

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        count, x = self.count, kept[-1]
        outs = [_cast(each, self.dtype) for each in grads[-count:]]
        del grads[-count:]
        branches, first = [], count
        for branch in self.branches:
            own = kept[first : (first := first + branch.keeps)]
            branches.append((branch, own, branch.hidden_gradient(outs, own)))
        if goes_on or self.gate:
            total = torch.mm(outs[0], kept[0])
            for out, weight in zip(outs[1:], kept[1:count]):
                total = _add_product(total, out, weight)
            for branch, own, of_hidden in branches:
                total = branch.add_input_gradient(total, of_hidden, own)
            grads.append(total)
            del total
        if self.gate:
            x = self.gate.undo(grads, kept[-2:], with_product=self.reads_x)
            x = _cast(x, self.dtype) if self.reads_x else None
        found = [dtype and _product(out.t(), x, dtype) for out, dtype in zip(outs, wanted)]
        found += [dtype and out.sum(0, dtype=dtype) for out, dtype in zip(outs, wanted[count:])]
        for branch, own, of_hidden in branches:
            asked = wanted[len(found) : len(found) + branch.takes]
            found += branch.gradients(x, outs, of_hidden, own, asked)
        return found


class Adapters:
    """Those on some of a step's layers, whose `down`s are one matmul. With dropout, only one.

    It takes dropout's mask, the `down`s and the `up`s. It keeps the mask, the joined `down`, what
    that made of the input, and the `up`s.
    """

    def __init__(self, places: list[int], linears: list[Any]) -> None:
        self.places, self.dropout = places, linears[0].dropout
        self.ranks = [each.down.shape[0] for each in linears]
        self.scales = [each.scale for each in linears]
        self.takes, self.keeps = 1 + 2 * len(places), 3 + len(places)

    def forward(self, x: Tensor, outs: list[Tensor], tensors: Tensors) -> Tensors:
        mask, count = tensors[0], len(self.places)
        down = _cast(torch.cat(tensors[1 : 1 + count]) if count > 1 else tensors[1], x.dtype)
        ups = [_cast(each, x.dtype) for each in tensors[1 + count :]]
        hidden = linear(self.masked(x, mask), down)
        for place, part, up, scale in zip(self.places, self.parts(hidden, 1), ups, self.scales):
            outs[place] = _add_product(outs[place], part, up.t(), scale)
        return mask, down, hidden, *ups

    def hidden_gradient(self, outs: list[Tensor], kept: Tensors) -> Tensor:
        grad = torch.empty_like(kept[2])
        for place, part, up, scale in zip(self.places, self.parts(grad, 1), kept[3:], self.scales):
            torch.addmm(part, outs[place], up, beta=0, alpha=scale, out=part)
        return grad

    def add_input_gradient(self, total: Tensor, of_hidden: Tensor, kept: Tensors) -> Tensor:
        mask, down = kept[:2]
        if mask is None:
            return _add_product(total, of_hidden, down)
        return total.add_(self.masked(torch.mm(of_hidden, down), mask))

    def gradients(
        self, x: Tensor, outs: list[Tensor], of_hidden: Tensor, kept: Tensors, wanted: Wanted
    ) -> Tensors:
        count = len(self.places)
        of_downs: Tensors = [None] * count
        if dtypes := [dtype for dtype in wanted[1 : 1 + count] if dtype]:
            of_downs = self.parts(_product(of_hidden.t(), self.masked(x, kept[0]), dtypes[0]), 0)
        each = zip(self.places, self.parts(kept[2], 1), wanted[1 + count :], self.scales)
        of_ups = [dtype and _product(outs[at].t(), part, dtype, s) for at, part, dtype, s in each]
        return None, *of_downs, *of_ups

    def parts(self, joined: Tensor, dim: int) -> Sequence[Tensor]:
        return joined.split_with_sizes(self.ranks, dim) if len(self.ranks) > 1 else (joined,)

    def masked(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Dropout by a known mask, which is also its gradient."""
        if mask is None:
            return x
        return torch.ops.aten.native_dropout_backward.default(x, mask, 1 / (1 - self.dropout))


def _cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None or x.dtype is dtype else x.to(dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """In place, unless a dispatch mode may have kept `total`, as a selective checkpoint does."""
    if can_bypass_dispatcher(()):
        return total.addmm_(a, b, alpha=scale)
    return torch.addmm(total, a, b, alpha=scale)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, scale: float = 1) -> Tensor:
    """A weight's gradient, in its `dtype` if the matmul can write that. Else autograd casts it."""
    widens = dtype is not a.dtype and dtype is torch.float32 and _has_wide_matmul(a.device)
    options: Any = (dtype,) if widens else ()
    if scale == 1:
        return torch.mm(a, b, *options)
    out = a.new_empty(a.shape[0], b.shape[1], dtype=dtype if widens else a.dtype)
    return torch.addmm(out, a, b, *options, beta=0, alpha=scale, out=out)
