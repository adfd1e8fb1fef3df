"""A cat call, checked and reduced to dims and strides. Every back end starts from this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import torch

from opreg.core.compiler import TRITON_TYPES
from opreg.core.device import Device
from opreg.core.geometry import Dim, dense_strides, merge_dims
from opreg.core.plan import Decline, TensorSpec, destination

PLAIN_DISCOUNT = 64
_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


@dataclass(slots=True)
class Cat:
    result: TensorSpec
    inputs: list[TensorSpec]  # those that are not empty
    positions: list[int]  # of each among the call's tensors
    lengths: list[int]  # of each along `dims[axis]`
    # The result's merged dims, innermost first, with strides in each input and then the result.
    dims: list[Dim]
    axis: int
    converts: bool  # some input has another dtype than the result
    reach: int  # no offset in any tensor is larger, in bytes

    @property
    def size_of_long_list(self) -> int:
        """For `Plan.size`, and as `gate/size.h` has it. Planning costs the host for each input, so
        the crossover goes by their average. PyTorch joins plain ones in batches, near its limit.
        """
        is_plain = not self.converts and all([tensor.contiguous for tensor in self.inputs])
        average = self.result.numel * self.result.dtype.itemsize // len(self.inputs)
        return average // PLAIN_DISCOUNT if is_plain else average


def check(device: Device, tensors: Sequence[TensorSpec], dim: int, out: TensorSpec | None) -> Cat:
    """Decline whatever PyTorch rejects, so that the error is its own."""
    # PyTorch skips inputs of shape (0,) whatever the others' rank, as KV caches rely on.
    for model in tensors:
        if model.shape != (0,):
            break
    shape = list(model.shape)
    rank = len(shape)
    if not -rank <= dim < rank:
        raise Decline("dim is out of range")
    dim %= rank
    dtype = model.dtype
    converts = out is not None and out.dtype != dtype
    inputs, positions, lengths = [], [], []
    joined = longest = 0
    contiguous = out is None
    for position, tensor in enumerate(tensors):
        converts |= tensor.dtype != dtype
        sizes = list(tensor.shape)
        if sizes == [0]:
            continue
        shape[dim] = length = sizes[dim] if len(sizes) == rank else 0
        if sizes != shape:
            raise Decline("the inputs' shapes do not match")
        joined += length
        if span := prod(sizes) if tensor.contiguous else tensor.span:
            contiguous &= tensor.contiguous
            inputs.append(tensor)
            positions.append(position)
            lengths.append(length)
            if span > longest:
                longest = span
    shape[dim] = joined
    if converts:
        dtype = _promote({tensor.dtype for tensor in tensors}, out)

    row_major = rank not in _CHANNELS_LAST or not _are_channels_last(tensors, _CHANNELS_LAST[rank])
    order: Sequence[int] = range(rank - 1, -1, -1) if row_major else _CHANNELS_LAST[rank]
    strides = dense_strides(shape, order)
    result = TensorSpec(tuple(shape), strides, dtype, model.device, 0, row_major)
    if not row_major and (result := device.new_result("cat", result)).contiguous:
        row_major, order = True, range(rank - 1, -1, -1)
    if out is not None:
        result = destination(result, out)
        order = sorted(order, key=result.strides.__getitem__)
    if contiguous and row_major:
        dims, axis, scale = _merge_contiguous(lengths, shape, dim)
    else:
        dims, axis, scale = _merge(inputs, lengths, result, dim, order)
    lengths = [length * scale for length in lengths]
    widest = max([t.dtype.itemsize for t in (*tensors, result)]) if converts else dtype.itemsize
    reach = max(longest, result.span) * widest
    return Cat(result, inputs, positions, lengths, dims, axis, converts, reach)


def _promote(dtypes: set[torch.dtype], out: TensorSpec | None) -> torch.dtype:
    if not TRITON_TYPES.keys() >= dtypes or (out is not None and out.dtype not in TRITON_TYPES):
        raise Decline("complex, fp8 and wide unsigned dtypes are copied but not converted")
    promoted = reduce(torch.promote_types, dtypes)
    if out is not None and not torch.can_cast(promoted, out.dtype):
        raise Decline("the inputs cannot be cast to out's dtype")
    return promoted


def _are_channels_last(tensors: Sequence[TensorSpec], order: Sequence[int]) -> bool:
    """`Tensor::suggest_memory_format`: strides rise in `order`, and ties mean row-major."""
    for tensor in tensors:
        shape, strides = tensor.shape, tensor.strides
        if len(shape) != len(order) or strides[1] == 0 or 0 in shape:
            return False
        reach = 0
        for dim in order:
            if strides[dim] < reach or (dim == 0 and reach == strides[1]):
                return False
            reach = strides[dim] * shape[dim]
    return True


def _merge_contiguous(lengths: list[int], shape: list[int], dim: int) -> tuple[list[Dim], int, int]:
    """`_merge` in a third of the time, for a KV cache, which is planned anew at every step."""
    rows, scale = prod(shape[:dim]), prod(shape[dim + 1 :])
    dims: list[Dim] = [(shape[dim] * scale, (1,) * (len(lengths) + 1))]
    if rows > 1:
        dims.append((rows, tuple([length * scale for length in (*lengths, shape[dim])])))
    return dims, 0, scale


def _merge(
    inputs: list[TensorSpec], lengths: list[int], result: TensorSpec, dim: int, order: Sequence[int]
) -> tuple[list[Dim], int, int]:
    """The merged dims, where the joined one stands, and the size of what was merged into it."""
    by_dim = list(zip(result.shape, zip(*[t.strides for t in inputs], result.strides)))
    dims = [by_dim[d] for d in order]
    axis = order.index(dim)
    inner, outer = merge_dims(dims[:axis]), merge_dims(dims[axis + 1 :])
    size, steps = dims[axis]
    # The stride of a dim of size 1 means nothing, and must not rule out a merge or a vector.
    lengths = [*lengths, size]
    if inner:
        scale, below = inner[-1]
        for length, step, stride in zip(lengths, steps, below):
            if length > 1 and step != scale * stride:
                break
        else:
            inner[-1] = (size * scale, below)
            return inner + outer, len(inner) - 1, scale
    steps = tuple([step if n > 1 else 0 if inner else 1 for n, step in zip(lengths, steps)])
    return [*inner, (size, steps), *outer], len(inner), 1
