"""A table's sparse gradient, and its way out of a compiled graph, which cannot return one.

In place of the weight, such a graph differentiates a *link*: a scalar that was made from the weight
outside the graph. Its backward pass puts the rows aside. Autograd then reaches the link, which
gives them to the weight as any op would, for hooks and `torch.autograd.grad` to see.
"""

from __future__ import annotations

import itertools
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from opreg.core.torch_private import after_backward, backward_pass_id, constant_for_dynamo
from opreg.distributed.channel import is_capturing
from opreg.distributed.collective import define

# An op cannot take an object, so it takes a key to this.
by_name: WeakValueDictionary[str, Gradients] = WeakValueDictionary()
_numbers = itertools.count()


class Gradients:
    """One for each table."""

    def __init__(self, table: nn.Module) -> None:
        self.name = f"table {next(_numbers)}"
        self.link: Any = None  # once the table has been compiled
        self.padded = False  # whether any gradient has been
        self._table: Any = ref(table)
        self._linked: Any = None
        self._aside: dict[int, list[Tensor]] = {}  # by backward pass
        by_name[self.name] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Gradients:
        return Gradients(memo[id(self._table())])

    def sparse(
        self, weight: Tensor, sums: Tensor, rows: Tensor, count: Tensor, pad: bool
    ) -> Tensor:
        pad = (pad or is_capturing(sums)) and weight.device == sums.device and len(weight) > 0
        if pad:
            # The padding adds zeros to a row that has a gradient anyway, if any has.
            rows, self.padded = torch.where(rows < 0, rows[:1].clamp(min=0), rows), True
        else:
            live = int(count)
            sums, rows = sums[:live].to(weight.device, copy=True), rows[:live].to(weight.device)
        # torch 2.11 warns of unchecked invariants even when its own argument turns them off.
        with torch.sparse.check_sparse_tensor_invariants(False):
            return torch.sparse_coo_tensor(
                rows.long()[None], sums, weight.shape, device=weight.device, is_coalesced=not pad
            )

    def connect(self) -> None:
        if self.link is None:
            self._linked = self._table().weight
            with torch.inference_mode(False), torch.enable_grad():
                self.link = _Link.apply(self._linked, ref(self))

    def disconnect(self) -> None:
        """Call when the weight may change. A graph that had the link is traced again."""
        self.link = self._linked = None

    def check_linked(self, weight: Tensor) -> None:
        linked = self._linked
        if linked is None or (weight.data_ptr(), weight.dtype) != (linked.data_ptr(), linked.dtype):
            raise RuntimeError(
                "under torch.compile, EngramEmbedding can train only the weight that it holds"
            )

    def put_aside(self, sums: Tensor, rows: Tensor, count: Tensor, pad: bool) -> None:
        number = backward_pass_id()
        # The graph may use its buffers again.
        grad = self.sparse(self._table().weight, sums.clone() if pad else sums, rows, count, pad)
        self._aside.setdefault(number, []).append(grad)
        after_backward(lambda: self._aside.pop(number, None))  # if the weight's was not asked for

    def take(self) -> Tensor | None:
        grads = self._aside.pop(backward_pass_id(), None)
        return sum(grads[1:], grads[0]) if grads else None


class _Link(torch.autograd.Function):
    """It saves no tensor, and so serves any number of backward passes."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gradients: ref[Gradients]) -> Tensor:
        ctx.gradients = gradients
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, None]:
        return ctx.gradients().take(), None


@constant_for_dynamo
def connect(name: str) -> bool:
    """Runs while a graph is traced, and outside it. An exported graph needs no link."""
    if torch.compiler.is_exporting():
        return False
    by_name[name].connect()
    return True


def _put_aside(link: Tensor, name: str, *gradient: Any) -> Tensor:
    by_name[name].put_aside(*gradient)
    return torch.zeros_like(link)


put_aside_op = define(
    "engram_put_aside(Tensor link, str name, Tensor sums, Tensor rows, Tensor count, bool pad) "
    "-> Tensor",
    _put_aside,
    lambda link, *_: torch.empty_like(link),
    capturable=False,
)
