"""A cat call, checked and reduced to dims and strides. Every back end starts from this."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch

from opreg.core.compiler import TRITON_TYPES
from opreg.core.geometry import Dim, dense_strides, merge_dims
from opreg.core.plan import INT32_LIMIT, Decline, TensorSpec, destination

_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


class Cat(NamedTuple):
    result: TensorSpec
    inputs: list[TensorSpec]  # those that are not empty
    positions: list[int]  # of each among the call's tensors
    lengths: list[int]  # of each along `dims[axis]`
    # The result's merged dims, innermost first, with strides in each input and then the result.
    dims: list[Dim]
    axis: int
    converts: bool  # some input has another dtype than the result
    reach: int  # the largest offset in any tensor, in bytes

    @property
    def wide(self) -> bool:
        return self.reach >= INT32_LIMIT


def check(tensors: Sequence[TensorSpec], dim: int, out: TensorSpec | None) -> Cat:
    """Decline whatever PyTorch rejects, so that the error is its own."""
    # PyTorch skips inputs of shape (0,) whatever the others' rank, as KV caches rely on.
    shapes = [tuple(tensor.shape) for tensor in tensors]
    counted = [shape for shape in shapes if shape != (0,)] or shapes
    rank = len(counted[0])
    if not -rank <= dim < rank:
        raise Decline("dim is out of range")
    dim %= rank
    before, after = counted[0][:dim], counted[0][dim + 1 :]
    length = 0
    for shape in counted:
        if len(shape) != rank or shape[:dim] != before or shape[dim + 1 :] != after:
            raise Decline("the inputs' shapes do not match")
        length += shape[dim]

    dtypes = {tensor.dtype for tensor in tensors}
    converts = len(dtypes) > 1 or (out is not None and out.dtype not in dtypes)
    dtype = _result_dtype(dtypes, out) if converts else tensors[0].dtype
    shape = (*before, length, *after)
    order = _CHANNELS_LAST.get(rank)
    if order and not all(_is_channels_last(tensor, order) for tensor in tensors):
        order = None
    if order and 0 in shape:
        raise Decline("the result is empty")
    result = TensorSpec(shape, dense_strides(shape, order), dtype, tensors[0].device)
    result = destination(result, out)

    positions = [position for position, shape in enumerate(shapes) if 0 not in shape]
    inputs = [tensors[position] for position in positions]
    lengths = [shapes[position][dim] for position in positions]
    if out is not None:
        order = tuple(sorted(range(rank), key=result.strides.__getitem__))
    dims, axis, scale = _merge(inputs, lengths, result, dim, order or range(rank - 1, -1, -1))
    reach = max([tensor.span * tensor.dtype.itemsize for tensor in (*inputs, result)])
    lengths = [length * scale for length in lengths]
    return Cat(result, inputs, positions, lengths, dims, axis, converts, reach)


def _result_dtype(dtypes: set[torch.dtype], out: TensorSpec | None) -> torch.dtype:
    if not TRITON_TYPES.keys() >= dtypes or (out is not None and out.dtype not in TRITON_TYPES):
        raise Decline("complex, fp8 and wide unsigned dtypes are copied but not converted")
    promoted = reduce(torch.promote_types, dtypes)
    if out is not None and not torch.can_cast(promoted, out.dtype):
        raise Decline("the inputs cannot be cast to out's dtype")
    return promoted


def _is_channels_last(tensor: TensorSpec, order: Sequence[int]) -> bool:
    """`Tensor::suggest_memory_format`: strides rise in `order`, and ties mean row-major."""
    shape, strides = tensor[:2]
    if len(shape) != len(order) or strides[1] == 0 or 0 in shape:
        return False
    reach = 0
    for dim in order:
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * shape[dim]
    return True


def _merge(
    inputs: list[TensorSpec], lengths: list[int], result: TensorSpec, dim: int, order: Sequence[int]
) -> tuple[list[Dim], int, int]:
    """The merged dims, where the joined one stands, and the size of what was merged into it."""
    strides = list(zip(*[tensor.strides for tensor in inputs], result.strides, strict=True))
    dims = [(result.shape[d], strides[d]) for d in order]
    axis = order.index(dim)
    inner, outer = merge_dims(dims[:axis]), merge_dims(dims[axis + 1 :])
    size, steps = dims[axis]
    # The stride of a dim of size 1 means nothing, and must not rule out a merge or a vector.
    pieces = list(zip((*lengths, size), steps, strict=True))
    if inner:
        scale, below = inner[-1]
        if all([n == 1 or s == scale * b for (n, s), b in zip(pieces, below, strict=True)]):
            return [*inner[:-1], (size * scale, below), *outer], len(inner) - 1, scale
    steps = tuple([step if n > 1 else 0 if inner else 1 for n, step in pieces])
    return [*inner, (size, steps), *outer], len(inner), 1
