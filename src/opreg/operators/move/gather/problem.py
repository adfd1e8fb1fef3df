"""A gather call, checked and reduced to dims and strides. Every back end starts from this."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from opreg.core.geometry import Dim, dense_like, merge_dims
from opreg.core.plan import INT32_LIMIT, Decline, TensorSpec, destination


@dataclass
class Gather:
    input: TensorSpec
    index: TensorSpec
    result: TensorSpec
    size: int  # of the input along the gathered dim
    step: int  # the input's stride along it
    # The result's dims, innermost first, with strides in input, index and result. The input's is
    # 0 along the gathered dim, which is `dims[axis]`.
    dims: list[Dim]
    axis: int
    wide: bool

    def merged_dims(self) -> list[Dim]:
        return merge_dims(self.dims) or [(1, (0, 1, 1))]


def check(input: TensorSpec, dim: int, index: TensorSpec, out: TensorSpec | None) -> Gather:
    """Decline whatever PyTorch rejects, so that the error is its own."""
    # A 0-dim tensor counts as one element of a 1-D one.
    input_shape, index_shape = input.shape or (1,), index.shape or (1,)
    rank = len(input_shape)
    if not -rank <= dim < rank:
        raise Decline("dim is out of range")
    dim %= rank
    if len(index_shape) != rank:
        raise Decline("index and input differ in rank")
    if index.dtype != torch.int64 and index.dtype != torch.int32:
        raise Decline("index is neither int64 nor int32")
    if out is not None and out.dtype != input.dtype:
        raise Decline("out and input differ in dtype")
    for d in range(rank):
        if d != dim and index_shape[d] > input_shape[d]:
            raise Decline("index is larger than input outside dim")
    if input_shape[dim] == 0 and 0 not in index_shape:
        raise Decline("input is empty along dim")

    result = destination(dense_like(input, tuple(index.shape)), out)
    input_strides = list(input.strides or (1,))
    step, input_strides[dim] = input_strides[dim], 0
    strides = zip(input_strides, index.strides or (1,), result.strides or (1,))
    dims: list[Dim] = list(zip(index_shape, strides))
    gathered = dims[dim]
    dims.reverse()
    axis = rank - 1 - dim
    if out is not None:
        dims.sort(key=lambda dim: dim[1][2])
        axis = next(d for d in range(rank) if dims[d] is gathered)
    reach = max(input.span, index.span, result.span, input_shape[dim], step)
    # Offsets count words of up to 8 bytes.
    wide = reach * (2 if input.dtype.itemsize > 8 else 1) >= INT32_LIMIT
    return Gather(input, index, result, input_shape[dim], step, dims, axis, wide)
