"""All of OpInfo for cat and gather, and the composites over them, bit for bit and never native."""

import re

import pytest
import torch
from opinfos import sample_inputs
from rig import assert_identical, needs_fp64

import opreg

pytestmark = pytest.mark.only("cat", "gather")

COMPOSITES = ["take_along_dim", "vstack", "hstack", "dstack", "stack", "column_stack"]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


@pytest.fixture
def info(request):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == request.param)


def call(info, sample, **extra):
    return info(sample.input, *sample.args, **sample.kwargs, **extra)


def may_go_native(row):
    converts_complex = len(set(row.dtypes)) > 1 and any(dtype.is_complex for dtype in row.dtypes)
    only_empties = 0 in row.shapes[-1]
    return (row.op == "cat" and converts_complex) or only_empties or needs_fp64(row)


@pytest.mark.parametrize("info", ["gather", "cat"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_samples_and_reference_inputs(rig, info, dtype):
    check_samples(rig, info, dtype)


@pytest.mark.parametrize("info", COMPOSITES, indirect=True)
def test_samples_of_the_composites(rig, info):
    check_samples(rig, info, torch.bfloat16)


def check_samples(rig, info, dtype):
    samples = list(sample_inputs(info, rig.device, dtype, reference=True))
    with opreg.record() as log:
        for sample in samples:
            expected = call(info, sample)
            with rig.use():
                assert_identical(call(info, sample), expected)
                out = torch.zeros_like(expected)
                assert_identical(call(info, sample, out=out), expected)
    assert any(row.config for row in log.rows)
    assert [row for row in log.rows if row.path == "native" and not may_go_native(row)] == []


@pytest.mark.parametrize("info", ["gather", "cat", *COMPOSITES], indirect=True)
def test_gradients(one_rig, info):

    def gradients(sample):
        inputs = sample.input if isinstance(sample.input, list | tuple) else [sample.input]
        result = call(info, sample)
        weights = torch.arange(result.numel(), device=one_rig.device).view_as(result)
        return torch.autograd.grad((result * weights).sum(), inputs)

    samples = list(info.sample_inputs(one_rig.device, torch.float32, requires_grad=True))
    with one_rig.use(), opreg.record() as log:
        patched = list(map(gradients, samples))
    assert any(row.config for row in log.rows)
    torch.testing.assert_close(patched, list(map(gradients, samples)))


@pytest.mark.parametrize("info", ["gather", "cat", *COMPOSITES], indirect=True)
def test_error_inputs(rig, info):
    if info.error_inputs_func is None:
        pytest.skip("PyTorch lists none")
    for case in info.error_inputs(rig.device):
        with rig.use(), pytest.raises(case.error_type) as raised:
            call(info, case.sample_input)
        assert re.search(case.error_regex, str(raised.value))
