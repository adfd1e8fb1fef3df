"""`scaled_dot_product_attention` on a bare chip."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from toy_chip import assert_as_on_cpu, moved, on_chip, with_gradients

import opreg


def heads(*counts, dtype=torch.float32):
    return [torch.randn(1, count, 5, 16, dtype=dtype) for count in counts]


def kernels(log):
    return {row.op for row in log.rows if "attention" in row.op and row.path == "triton"}


@pytest.mark.parametrize("excluded", [False, True])
@on_chip
def test_the_kernels_and_their_plain_form_agree_with_the_cpu(excluded):
    def masked(q, k, v):
        sees = torch.ones(5, 5, dtype=torch.bool).tril(-1)  # the first query sees nothing
        return attention(q, k, v, sees.to(q.device))

    grouped = partial(attention, is_causal=True, enable_gqa=True)
    with opreg.use(exclude=["attention"] * excluded), opreg.record() as log:
        for function, args, tolerance in [
            (masked, heads(1, 1, 1), 1e-5),
            (partial(attention, scale=0.5), [*heads(2, 2, 2), torch.randn(2, 1, 5)], 1e-5),
            (grouped, heads(2, 1, 1, dtype=torch.bfloat16), 0.03),
        ]:
            both = partial(with_gradients, function)
            assert_as_on_cpu(both, *args, rtol=tolerance, atol=tolerance)
    assert len(kernels(log)) == (0 if excluded else 2)


@on_chip
def test_dropout_is_the_same_in_both_directions():
    q, k = moved(heads(1, 1))
    v = moved(torch.eye(5, 16)[None, None]).requires_grad_()
    with opreg.record() as log:
        weights = attention(q, k, v, dropout_p=0.5)[..., :5]
        weights.sum().backward()
    assert len(kernels(log)) == 2
    assert 0 < (weights == 0).sum() < 25
    torch.testing.assert_close(v.grad[..., 0].cpu(), weights.sum(2).cpu())


@on_chip
def test_other_calls_take_pytorchs_unfused_form():
    q, k, v = heads(2, 2, 2)
    with opreg.record() as log:
        assert_as_on_cpu(attention, q[0], k[0], v[0])
        with sdpa_kernel(SDPBackend.MATH):
            assert_as_on_cpu(attention, q, k, v)
    assert not kernels(log)
