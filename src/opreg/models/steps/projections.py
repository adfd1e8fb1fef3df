"""The step for linear layers that read one input, with any LoRA adapters on them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.fused.loss_chunks import has_wide_matmul
from opreg.models.linear import Linear, is_idle, linear_of
from opreg.models.padding.request import packing_of
from opreg.models.steps.chain import Chain, Step, Tensors, Wanted
from opreg.models.steps.layers import Gate, Normalize
from opreg.operators.matmul.lora import lora_add, lora_gradients

# Up to so many weights, copying them and their outputs' gradients together costs the device less
# than it saves. Measured on an H200, for the queries, keys and values of Llama-3.2-1B.
JOINED_ELEMENTS = 2**23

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
    before = chain.steps[-1][0] if chain.steps else None
    if before is None:
        x = chain.values[-1]
        if not x.is_contiguous() and any([each.dropout for each in linears]):
            return False  # dropout draws in the order of memory
        if chain.autocast not in (None, x.dtype):  # or the node would save the wide one too
            chain.call(partial(_cast, dtype=chain.autocast))
    elif isinstance(before, Normalize):
        before.read_as = chain.autocast
    gate = chain.steps.pop()[0] if isinstance(before, Gate) else None
    tensors = [each.weight for each in linears] + [each.bias for each in linears]
    adapters = []
    for place, each in enumerate(linears):
        if each.down is not None:
            adapters.append(Adapter(place, each))
            mask = _mask(each, chain.tokens.numel()) if each.dropout else None
            tensors += each.down, each.up, mask
    chain.add(Project(len(linears), adapters, chain.autocast, gate), *tensors)
    return True


def _mask(adapted: Any, rows: int) -> Tensor:
    """What PEFT's dropout would draw, which depends on its input's shape and dtype alone."""
    down, packing = adapted.down, packing_of(rows)
    drawn = down.new_empty(rows if packing is None else prod(packing.shape), down.shape[1])
    mask = torch.native_dropout(drawn, adapted.dropout, True)[1]
    return mask if packing is None else packing.take(mask)


class Project(Step):
    """`x` becomes a result for each layer. The tensors are weights, biases, then each adapter's.

    After a `gate`, `x` is not kept for the backward pass, which makes it again on its way.
    """

    def __init__(
        self, count: int, adapters: list[Adapter], autocast: torch.dtype | None, gate: Any
    ) -> None:
        self.count, self.adapters, self.autocast, self.gate = count, adapters, autocast, gate
        self.needs_node = count > 1 or bool(adapters or gate)
        self.is_read = True

    def give_up(self) -> bool:
        self.is_read = False
        return False

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        halves = self.gate.forward(values, (), trains) if self.gate else ()
        count, x = self.count, _cast(values.pop(), self.autocast)
        terms = tensors[: 2 * count]
        if trains and self.autocast:  # else autocast may have them in its cache
            terms = [None if each is None else _cast(each, self.autocast) for each in terms]
        kept = [*terms[:count]]
        if self.is_read:
            outs = [linear(x, weight, bias) for weight, bias in zip(kept, terms[count:])]
        else:
            outs = [x.new_empty(x.shape[0], weight.shape[0]) for weight in kept]
        for adapter, first in zip(self.adapters, range(2 * count, len(tensors), Adapter.TAKES)):
            kept += adapter.forward(x, outs, *tensors[first : first + Adapter.TAKES])
        values += outs
        self.dtype = x.dtype
        self.reads_x = bool(self.adapters) or any([each.requires_grad for each in tensors[:count]])
        return [*kept, *halves] if self.gate else [*kept, x if self.reads_x else None]

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        count, x = self.count, kept[-1]
        outs, weights = [_cast(each, self.dtype) for each in grads[-count:]], kept[:count]
        del grads[-count:]
        parts = outs
        if is_joined := count > 2 and _joins(weights, wanted[:count]):
            parts, weights = [torch.cat(outs, 1)], [torch.cat([*weights])]
        total = None
        for part, weight in zip(parts, weights) if goes_on or self.gate else ():
            total = _add_product(total, part, weight)
        adapted: list[Any] = []
        for adapter, first in zip(self.adapters, range(count, len(kept), Adapter.KEEPS)):
            own = kept[first : first + Adapter.KEEPS]
            total, of_hidden = adapter.pass_back(total, outs, *own)
            adapted.append((adapter, of_hidden, *own))
        grads.append(total)  # type: ignore[arg-type]  # `None` only if the pass ends here
        del total
        if self.gate:
            x = self.gate.undo(grads, kept[-2:], with_product=self.reads_x)
            x = _cast(x, self.dtype) if self.reads_x else None
        found: Any = [dtype and _outer(part, x, dtype) for part, dtype in zip(parts, wanted)]
        if is_joined:
            found = [*found[0].split_with_sizes([out.shape[1] for out in outs])]
        found += [dtype and out.sum(0, dtype=dtype) for out, dtype in zip(outs, wanted[count:])]
        for adapter, *own in adapted:
            dtype = wanted[len(found)] or wanted[len(found) + 1]
            found += adapter.gradients(dtype, x, outs, *own) if dtype else [None] * Adapter.TAKES
        return found


class Adapter:
    """LoRA on the result at one `place`. It takes its two matrices and any mask of dropout's."""

    TAKES, KEEPS = 3, 4

    def __init__(self, place: int, adapted: Linear) -> None:
        self.place, self.scale, self.dropout = place, float(adapted.scale), adapted.dropout

    def forward(
        self, x: Tensor, outs: list[Tensor], down: Tensor, up: Tensor, mask: Any
    ) -> Tensors:
        x = x if mask is None else self.masked(x, mask)
        outs[self.place], hidden = lora_add(x, outs[self.place], down, up, self.scale, False)
        return down, up, mask, hidden

    def pass_back(
        self, total: Any, outs: list[Tensor], down: Tensor, up: Tensor, mask: Any, hidden: Tensor
    ) -> tuple[Any, Tensor]:
        """Its share of the input's gradient added to any `total`, and the gradient of `hidden`."""
        adds = total is not None and mask is None
        given = outs[self.place], total if adds else None, down, up
        share, of_hidden = lora_add(*given, self.scale, True)
        if adds:
            return share, of_hidden
        return None if total is None else total.add_(self.masked(share, mask)), of_hidden

    def gradients(
        self, dtype: torch.dtype, x: Tensor, outs: list[Tensor], of_hidden: Tensor, *kept: Any
    ) -> Tensors:
        mask, hidden = kept[2:]
        x, widens = x if mask is None else self.masked(x, mask), dtype is torch.float32
        return *lora_gradients(x, outs[self.place], hidden, of_hidden, self.scale, widens), None

    def masked(self, x: Tensor, mask: Tensor) -> Tensor:
        """Dropout by a known mask, which is also its gradient."""
        return torch.ops.aten.native_dropout_backward.default(x, mask, 1 / (1 - self.dropout))


def _cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None or x.dtype is dtype else x.to(dtype)


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b) if total is None else torch.addmm(total, a, b, out=total)


def _joins(weights: Tensors, wanted: Wanted) -> bool:
    """Whether to find their gradients as those of one layer, in fewer launches."""
    is_alike = wanted[0] is not None and wanted.count(wanted[0]) == len(wanted)
    return is_alike and sum([each.numel() for each in weights]) <= JOINED_ELEMENTS


def _outer(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight's gradient, in its `dtype` if the matmul can write that. Else autograd casts it."""
    if dtype is not x.dtype and dtype is torch.float32 and _has_wide_matmul(x.device):
        return torch.mm(grad.t(), x, dtype)
    return torch.mm(grad.t(), x)
