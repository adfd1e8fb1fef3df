"""LoRA's thin products."""

from functools import partial

import pytest
import torch

import opreg
from opreg.operators.matmul.lora import lora_add, lora_gradients

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Tokens, inputs, outputs and rank; the dtypes of the activations and of the adapter.
CASES = [
    ((70, 264, 136, 16), BF16, FP32),
    ((1, 35, 41, 3), FP16, FP16),
    ((9, 48, 24, 40), FP32, FP32),
]
each_case = pytest.mark.parametrize(("sizes", "dtype", "wide"), CASES, ids=str)


def adapted(rig, sizes, dtype, wide):
    tokens, inputs, outputs, rank = sizes
    x, y = (rig.random(tokens, width, dtype=dtype) for width in (inputs, outputs))
    down, up = rig.random(rank, inputs, dtype=wide), rig.random(outputs, rank, dtype=wide)
    return x, y, down * inputs**-0.5, up * rank**-0.5


def assert_near(found, exact, dtype):
    assert found.is_contiguous()
    assert (found - exact).norm() <= 4 * torch.finfo(dtype).eps * exact.norm()


@each_case
def test_the_result_and_every_gradient(one_rig, sizes, dtype, wide):
    x, y, down, up = adapted(one_rig, sizes, dtype, wide)

    def both_passes():
        out, hidden = lora_add(x, y, down, up, 0.7, False)
        of_x, of_hidden = lora_add(y, None, down, up, 0.7, True)
        return out, of_x, *lora_gradients(x, y, hidden, of_hidden, 0.7, wide is FP32)

    found = one_rig.run(both_passes)
    leaves = [each.double().requires_grad_() for each in (x, down, up)]
    out = y + leaves[0] @ leaves[1].T @ leaves[2].T * 0.7
    assert [each.dtype for each in found] == [dtype, dtype, wide, wide]
    for ours, exact in zip(found, (out, *torch.autograd.grad(out, leaves, y.double()))):
        assert_near(ours, exact, dtype)


@each_case
def test_invariant_rows_have_the_bits_of_the_separate_ops(one_rig, sizes, dtype, wide):
    x, y, down, up = adapted(one_rig, sizes, dtype, wide)
    with one_rig.use(invariant=True):
        expected = y + x @ down.to(dtype).T @ up.to(dtype).T * 0.7
        for rows in (slice(None), slice(-1, None)):
            call = partial(lora_add, x[rows], y[rows], down, up, 0.7, False)
            assert torch.equal(one_rig.run(call, invariant=True)[0], expected[rows])


def test_a_large_rank_goes_to_pytorchs_matmul(one_rig):
    x, y, down, up = adapted(one_rig, (3, 16, 16, 65), FP32, FP32)
    with one_rig.use(include=["lora_add"]), opreg.record() as log:
        found = lora_add(x, y, down, up, 2.0, False)[0]
    assert [row.reason for row in log.rows] == ["the rank is over 64"]
    torch.testing.assert_close(found, y + 2 * x @ down.T @ up.T)


@pytest.mark.parametrize(("place", "name"), [*enumerate(["x", "total", "up", "up"])])
def test_a_shape_that_does_not_fit_is_named(one_rig, place, name):
    given = [*adapted(one_rig, (3, 16, 24, 4), FP32, FP32)]
    given[place] = given[place][1:] if place == 2 else given[place][:, 1:]
    with one_rig.use(), pytest.raises(ValueError, match=f"lora_add: {name} must have shape"):
        lora_add(*given, 2.0, False)
