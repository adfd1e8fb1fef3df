"""The shape and strides that PyTorch's `TensorIterator` gives a result."""

from __future__ import annotations

from collections.abc import Sequence

from opreg.core.geometry import dense_strides, memory_order
from opreg.core.plan import Decline, TensorSpec

Shape = tuple[int, ...]

CHANNELS_LAST = (1, 3, 2, 0)


def broadcast_shape(tensors: Sequence[TensorSpec]) -> Shape:
    shape = tensors[0].shape
    for tensor in tensors[1:]:
        other = tensor.shape
        if other != shape:
            if len(other) > len(shape):
                shape, other = other, shape
            sizes = list(shape)
            for dim, size in enumerate(other, len(shape) - len(other)):
                if sizes[dim] == 1:
                    sizes[dim] = size
                elif size != 1 and size != sizes[dim]:
                    raise Decline("the shapes do not broadcast")
            shape = tuple(sizes)
    return tuple(shape)


def broadcast_strides(tensor: TensorSpec, shape: Shape) -> Shape:
    if tensor.shape == shape:
        return tensor.strides
    missing = len(shape) - len(tensor.shape)
    own = zip(tensor.shape, tensor.strides, shape[missing:])
    return (0,) * missing + tuple([stride if size == full else 0 for size, stride, full in own])


def result_strides(tensors: Sequence[TensorSpec], shape: Shape, has_numbers: bool) -> Shape:
    # These shortcuts show only in the strides of dims of size 1. A number is a 0-dim tensor.
    if not has_numbers and all(tensor.shape == shape for tensor in tensors):
        if all(tensor.contiguous for tensor in tensors):
            return dense_strides(shape)
        if len(shape) == 4 and all(_is_dense(tensor, CHANNELS_LAST) for tensor in tensors):
            return dense_strides(shape, CHANNELS_LAST)
        first = tensors[0]
        if all(tensor.strides == first.strides for tensor in tensors) and _has_no_gaps(first):
            return first.strides
    order = memory_order(shape, [broadcast_strides(tensor, shape) for tensor in tensors])
    strides = dense_strides(shape, order)
    if 0 in shape and order != sorted(order, reverse=True):
        outside = order[[shape[dim] for dim in order].index(0) + 1 :]
        return tuple([0 if dim in outside else stride for dim, stride in enumerate(strides)])
    return strides


def copy_of(tensor: TensorSpec) -> TensorSpec:
    """The layout that `tensor.to(dtype)` has."""
    if _has_no_gaps(tensor):
        return tensor
    strides = dense_strides(tensor.shape, memory_order(tensor.shape, [tensor.strides]))
    copy = tensor._replace(strides=strides)
    return copy._replace(contiguous=_is_dense(copy, range(len(strides) - 1, -1, -1)))


def _is_dense(tensor: TensorSpec, order: Sequence[int]) -> bool:
    step = 1
    for dim in order:
        if tensor.shape[dim] != 1 and tensor.strides[dim] != step:
            return False
        step *= tensor.shape[dim]
    return True


def _has_no_gaps(tensor: TensorSpec) -> bool:
    dims = range(len(tensor.shape))
    return tensor.contiguous or _is_dense(tensor, sorted(dims, key=tensor.strides.__getitem__))
