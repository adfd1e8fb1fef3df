"""An indexing call, checked and reduced to dims and strides.

Whatever PyTorch rejects is declined, so that the error is its own. So are calls that move nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from opreg.core.geometry import Dim, dense_like, dense_strides, memory_order
from opreg.core.plan import OUT, Decline, TensorSpec, destination

Shape = tuple[int, ...]


class Operand(NamedTuple):
    position: int  # among the launch's pointers
    spec: TensorSpec
    start: int = 0  # elements past the tensor's address


class Pick(NamedTuple):
    """An index tensor, with the size and stride of the table's dim that it picks along."""

    ids: Operand
    size: int
    step: int


class Access(NamedTuple):
    """Pairs each element of `values` with one of `table`."""

    table: Operand
    values: Operand
    picks: Sequence[Pick]
    # The dims of `values`, innermost first, with strides in the table, the values and each index.
    # The table's is 0 where only the indices move through it.
    dims: list[Dim]
    wraps: bool = False  # a negative index counts from the end

    @property
    def numel(self) -> int:
        return prod([size for size, _ in self.dims])


def dims_of(shape: Sequence[int], *strides: Sequence[int]) -> list[Dim]:
    if 0 in shape:
        raise Decline("nothing is indexed")
    return list(zip(shape, zip(*strides)))[::-1] or [(1, (0,) * len(strides))]


def pick_along(table: TensorSpec, dim: int, index: Operand) -> Pick:
    if index.spec.dtype != torch.int64 and index.spec.dtype != torch.int32:
        raise Decline("an index is neither int64 nor int32")
    size, step = (table.shape or (1,))[dim], (table.strides or (1,))[dim]
    if size == 0:
        raise Decline("the input is empty along an indexed dim")
    return Pick(index, size, step)


def written(result: TensorSpec, out: TensorSpec | None) -> Operand:
    if out is not None and out.dtype != result.dtype:
        raise Decline("out and input differ in dtype")
    return Operand(OUT, destination(result, out))


def updated(input: TensorSpec, out: TensorSpec | None, inplace: bool) -> Operand:
    """The table of an op that returns `input` with some of its elements changed."""
    return written(dense_like(input, tuple(input.shape)), input if inplace else out)


def sliced_shape(table: TensorSpec, dim: int, index: TensorSpec) -> Shape:
    """The shape of the slices that a vector of indices picks along `dim`."""
    if len(index.shape) > 1:
        raise Decline("index is not a vector")
    if not table.shape and index.numel != 1:
        raise Decline("a 0-dim input takes one index")
    return tuple(_replaced(table.shape, dim, index.numel)) if table.shape else ()


def by_slices(table: Operand, dim: int, index: Operand, values: Operand) -> Access:
    """As `index_select`, `index_copy` and `index_add` pair them."""
    shape = sliced_shape(table.spec, dim, index.spec)
    if values.spec.shape != shape:
        raise Decline("source does not have the shape of the slices")
    index_strides = _replaced([0] * len(shape), dim, (index.spec.strides or (1,))[0])
    strides = _replaced(table.spec.strides, dim, 0), values.spec.strides, index_strides
    return Access(table, values, [pick_along(table.spec, dim, index)], dims_of(shape, *strides))


def by_elements(table: Operand, dim: int, index: Operand, values: Operand) -> Access:
    """As `scatter` pairs them. A 0-dim tensor counts as one element of a 1-D one."""
    room, shape, supply = [each.spec.shape or (1,) for each in (table, index, values)]
    if not len(room) == len(shape) == len(supply):
        raise Decline("index, input and src differ in rank")
    for d, size in enumerate(shape):
        if size > supply[d] or (d != dim and size > room[d]):
            raise Decline("index is larger than src, or than input outside dim")
    strides = _replaced(table.spec.strides, dim, 0), values.spec.strides, index.spec.strides
    dims = dims_of(shape, *[each or (1,) for each in strides])
    return Access(table, values, [pick_along(table.spec, dim, index)], dims)


class Subscript:
    """`table[indices]`, where `None` stands for a whole dim. The table is the first tensor."""

    def __init__(self, table: TensorSpec, indices: Sequence[TensorSpec | None]) -> None:
        given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
        if not given or len(indices) > len(table.shape):
            raise Decline("there are no indices, or more than dims")
        self.picks = [
            pick_along(table, dim, Operand(position, index))
            for position, (dim, index) in enumerate(given, 1)
        ]
        rank = max([len(index.shape) for _, index in given])
        padded = [(1,) * (rank - len(index.shape)) + tuple(index.shape) for _, index in given]
        picked = tuple([max(sizes) for sizes in zip(*padded)])

        # The indices' dims replace those that they index, or come first if those are not adjacent.
        indexed = [dim for dim, _ in given]
        whole = [dim for dim in range(len(table.shape)) if dim not in indexed]
        before = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
        sizes, strides = [table.shape[d] for d in whole], [table.strides[d] for d in whole]
        self.shape = (*sizes[:before], *picked, *sizes[before:])
        self._table_strides = (*strides[:before], *[0] * rank, *strides[before:])
        self._index_strides = [
            (*[0] * before, *_broadcast(index, picked), *[0] * (len(whole) - before))
            for _, index in given
        ]
        self._after = len(whole) - before

    def access(self, table: Operand, values: Operand) -> Access:
        strides = self._table_strides, _broadcast(values.spec, self.shape), *self._index_strides
        return Access(table, values, self.picks, dims_of(self.shape, *strides), wraps=True)

    def result_strides(self) -> Shape:
        """PyTorch orders the result's dims as the table's and the indices' lie in memory."""
        if 0 in self.shape:
            raise Decline("nothing is indexed")
        operands = [self._table_strides, *map(self._reshaped, self.picks, self._index_strides)]
        order = memory_order(self.shape, operands)
        long = [dim for dim in order if self.shape[dim] > 1]
        # Some devices first copy such indices, and go by the copies' strides.
        specs = [pick.ids.spec for pick in self.picks]
        is_widened = any(s.dtype == torch.int32 and s.shape[1:] and not s.contiguous for s in specs)
        if is_widened or (len(specs) > 1 and long != sorted(long, reverse=True)):
            raise Decline("the result's layout depends on the device")
        return dense_strides(self.shape, order)

    def _reshaped(self, pick: Pick, strides: Shape) -> list[int]:
        """The strides of an index once reshaped to the result's rank, in dims of size 1 too."""
        reshaped, following = list(strides), (pick.ids.spec.strides or (1,))[-1]
        for dim in range(len(strides) - 1, -1, -1):
            if self.shape[dim] == 1:
                reshaped[dim] = following
            elif dim < len(strides) - self._after and strides[dim]:
                following = strides[dim] * self.shape[dim]
        return reshaped


def _replaced(items: Sequence[int], position: int, item: int) -> list[int]:
    return [*items[:position], item, *items[position + 1 :]]


def _broadcast(tensor: TensorSpec, shape: Shape) -> Shape:
    """The tensor's strides once expanded to `shape`."""
    missing = len(shape) - len(tensor.shape)
    if missing < 0 or any(n not in (1, size) for n, size in zip(tensor.shape, shape[missing:])):
        raise Decline("the shapes do not broadcast")
    strides = [stride if n > 1 else 0 for n, stride in zip(tensor.shape, tensor.strides)]
    return (*[0] * missing, *strides)
