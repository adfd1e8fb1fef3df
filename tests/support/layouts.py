"""Hypothesis strategies for how a tensor lies in memory."""

import torch
from hypothesis import strategies as st

# Around the vector widths, so that aligned and ragged cases both come up.
sizes = st.sampled_from([1, 1, 2, 3, 5, 8, 8, 16, 17, 32])


def shapes(min_rank=1, max_rank=4):
    return st.lists(sizes, min_size=min_rank, max_size=max_rank).filter(
        lambda shape: torch.Size(shape).numel() <= 20_000
    )


@st.composite
def strided(draw, values, may_expand=True):
    """A tensor shaped like `values`, but permuted, padded, stepped, offset or expanded."""
    if draw(st.booleans()):
        return values
    rank = values.dim()
    order = draw(st.just(list(reversed(range(rank)))) | st.permutations(range(rank)))
    strides, reach = [0] * rank, draw(st.sampled_from([1, 1, 1, 2]))
    for dim in order:
        strides[dim] = reach
        reach *= max(1, values.shape[dim]) + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 16]))
    view = values.new_zeros(reach + offset).as_strided(values.shape, strides, offset)
    view.copy_(values)
    for dim in range(rank):
        if may_expand and view.shape[dim] and draw(st.integers(0, 5)) == 5:
            view = view.narrow(dim, 0, 1).expand(values.shape)
    return view


def whole_storage(tensor):
    """Every element of the tensor's storage, to see a write that strayed from a view."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.as_strided((count,), (1,), 0)


def twin(tensor):
    """A copy with the same layout and the same neighbours."""
    copy = whole_storage(tensor).clone()
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def far_apart(values, dim):
    """`values`, spread along `dim` so that offsets pass 2**31. Untouched pages cost no memory."""
    strides = list(values.stride())
    strides[dim] = (2**31 // (values.shape[dim] - 1) // 16 + 1) * 16
    view = torch.empty_strided(values.shape, strides, dtype=values.dtype, device=values.device)
    return view.copy_(values)
