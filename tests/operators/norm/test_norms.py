"""layer_norm and rms_norm, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from row_checks import assert_close, check

import opreg
from opreg.runtime import scopes
from opreg.runtime.router import Router

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
pytestmark = pytest.mark.only("norm", "norm_backward")

aten = torch.ops.aten

# The input's shape, how many dims are normalized, and a view of it.
CALLS = {
    "ragged": ((70, 100), 1, lambda x: x),
    "two dims": ((3, 2, 5, 16), 2, lambda x: x),
    "heads": ((2, 9, 4, 64), 1, lambda x: x.transpose(1, 2)),
    "channels": ((2, 24, 50), 1, lambda x: x.mT),
    "sliced": ((6, 3, 1001), 1, lambda x: x[:, 1, 1:]),
}


def arguments(rig, name, dtype):
    shape, rank, view = CALLS[name]
    x = view(rig.random(*shape, dtype=dtype) + 3)
    row = list(x.shape[-rank:])
    return x, row, rig.random(*row, dtype=dtype), rig.random(*row, dtype=dtype)


def gradients(norm, grad, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(norm(*leaves), leaves, grad)


def directly(rig, name, *args):
    """Only CUDA has kernels of its own for rms_norm, so elsewhere PyTorch never calls these."""
    with rig.use():
        router = Router(scopes.active().profile.deciders[name], native=None)
        return router.route(*args)


@pytest.mark.parametrize("name", CALLS)
def test_layer_norm_and_its_gradients(rig, name):
    x, row, weight, bias = arguments(rig, name, FP32)
    check(rig, torch.native_layer_norm, x, row, weight, bias, 1e-3)

    def norm(x, weight, bias):
        return F.layer_norm(x, row, weight, bias)

    check(rig, lambda *args: gradients(norm, *args), rig.random(*x.shape), x, weight, bias)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP64])
def test_layer_norm_in_other_dtypes_and_without_a_parameter(one_rig, dtype):
    x, row, weight, bias = arguments(one_rig, "ragged", dtype)
    for parameters in ((None, bias), (weight, None), (None, None)):
        check(one_rig, torch.native_layer_norm, x, row, *parameters, 1e-3)


@pytest.mark.parametrize("length", [777, 20001])
def test_a_flat_row_normalizes_to_zeros(one_rig, length):
    x = torch.full((2, length), 12345.678, device=one_rig.device)
    output, mean, _ = one_rig.run(lambda: torch.native_layer_norm(x, [length], None, None, 1e-12))
    assert not output.any()
    assert torch.equal(mean, x[:, :1])


def test_one_outlier_leaves_the_rest_of_a_row_accurate(one_rig):
    x = one_rig.random(2, 20001)
    x[:, 0] = 1e4
    found = one_rig.run(lambda: F.layer_norm(x, [20001]))
    torch.testing.assert_close(
        found.double(), F.layer_norm(x.double(), [20001]), rtol=1e-5, atol=1e-7
    )


@pytest.mark.parametrize("mask", [[True, False, True], [True, True, False], [True, False, False]])
def test_only_the_gradients_asked_for_are_returned(one_rig, mask):
    x, row, weight, bias = arguments(one_rig, "ragged", FP32)
    _, mean, rstd = torch.native_layer_norm(x, row, weight, bias, 1e-5)
    grad = one_rig.random(1, 100).expand_as(x)
    args = (grad, x, row, mean, rstd, weight if mask[1] else None, bias, mask)
    ours = one_rig.run(lambda: aten.native_layer_norm_backward(*args))
    assert [each is not None for each in ours] == mask
    torch.testing.assert_close(ours, aten.native_layer_norm_backward(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "eps"), [("ragged", 0.01), ("heads", None), ("channels", 0.0)])
def test_rms_norm_and_its_gradients(rig, name, eps):
    x, row, weight, _ = arguments(rig, name, BF16)
    grad = rig.random(*x.shape, dtype=BF16)
    output, rstd = directly(rig, "rms_norm", x, row, weight, eps)
    found = directly(rig, "rms_norm_backward", grad, x, row, rstd, weight, [True, True])

    def norm(x, weight):
        return aten._fused_rms_norm(x, row, weight, torch.finfo(FP32).eps if eps is None else eps)

    precise = [tensor.double() for tensor in (grad, x, weight)]
    expected = (*norm(*precise[1:]), *gradients(lambda *args: norm(*args)[0], *precise))
    layouts = (x.contiguous(), norm(x, weight)[1], x.contiguous(), weight)
    for each in zip((output, rstd, *found), layouts, expected, strict=True):
        assert_close(*each)


def test_rms_norm_keeps_its_gradients_in_and_after_a_scope(one_rig):
    x, row, weight, _ = arguments(one_rig, "ragged", FP32)
    leaves = x.requires_grad_(), weight.requires_grad_()
    expected = torch.autograd.grad(F.rms_norm(x, row, weight).sum(), leaves)
    with one_rig.use(), opreg.record() as log:
        loss = F.rms_norm(x, row, weight).sum()
        inside = torch.autograd.grad(loss, leaves, retain_graph=True)
    for found in (inside, torch.autograd.grad(loss, leaves)):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    ran = {row.op for row in log.rows if row.path == "triton"}
    assert ran == ({"rms_norm", "rms_norm_backward"} if one_rig.device == "cuda" else set())
