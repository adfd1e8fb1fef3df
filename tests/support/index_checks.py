"""Inputs and checks for the indexing ops."""

import pytest
import torch
from hypothesis import settings
from layouts import shapes, twin, whole_storage
from rig import CARD, assert_identical


def examples(test):
    """Cambricon's plans are Ascend's, on fewer cores."""
    return pytest.mark.backends("portable", "ascend")(
        settings(max_examples=20 if CARD else 12)(test)
    )


def shapes_for(rig, max_rank, on_few_cores=300):
    """A chip with few cores takes a task for each row, and the interpreter a while for each."""
    most = on_few_cores if rig.has_own_kernels else 20_000
    return shapes(max_rank=max_rank).filter(lambda shape: torch.Size(shape).numel() <= most)


def distinct(rig, bound, *shape, dim=-1):
    """Indices that differ along `dim`."""
    full = list(shape)
    full[dim] = bound
    return torch.rand(full, device=rig.device).argsort(dim).narrow(dim, 0, shape[dim]).contiguous()


def check_update(rig, table, call, shape_class=None):
    """`call` changes `table`, and the memory around it, as it does natively."""
    ours, native = twin(table), twin(table)
    call(native)
    rig.run(lambda: call(ours), shape_class)
    assert_identical(whole_storage(ours), whole_storage(native))


def terms(rig, *shape, dtype=torch.bfloat16):
    """Values that fp32 adds exactly in any order, and 16 bits do not."""
    whole = torch.randint(-127, 128, shape, device=rig.device)
    return (whole / 8 if dtype.is_floating_point else whole).to(dtype)


def precisely(call, *tensors):
    wider = torch.float64 if tensors[0].is_floating_point() else torch.int64
    return call(*[tensor.to(wider, copy=True) for tensor in tensors]).to(tensors[0].dtype)


def check_sum(rig, call, table, values, shape_class=None, **options):
    """`call(table, values)` is exact, has the native layout, and changes nothing else."""
    ours, expected = twin(table), twin(table)
    native = call(expected, values).copy_(precisely(call, table, values))
    result = rig.run(lambda: call(ours, values), shape_class, **options)
    assert (result.dtype, result.stride()) == (native.dtype, native.stride())
    assert torch.equal(result, native)
    assert torch.equal(whole_storage(ours), whole_storage(expected))
