"""The interpreter computes what a card would, where Triton's own does not."""

import pytest
import torch
import triton
import triton.language as tl

from opreg import plugin


@triton.jit
def square_kernel(a, b, out, PRECISION: tl.constexpr):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    product = tl.dot(tl.load(a + tile), tl.trans(tl.load(b + tile)), input_precision=PRECISION)
    tl.store(out + tile, product.to(out.dtype.element_ty))


@pytest.mark.only("dotted")
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.bfloat16, "tf32"), (torch.float32, "ieee"), (torch.float32, "tf32")],
)
def test_dot_multiplies_values_at_the_precision_asked_for(one_rig, dtype, precision):
    @plugin.op("dotted", overloads=["mul.Tensor"])
    def plan(target, a, b):
        out = plugin.dense_like(a, a.shape)
        return plugin.Plan(out, (plugin.launch(square_kernel, 1, a, b, out, precision),))

    a = torch.full((16, 16), 1 + 2**-20, dtype=dtype, device=one_rig.device)
    b = torch.eye(16, dtype=dtype, device=one_rig.device) * -3
    kept = a if precision == "ieee" else torch.ones_like(a)
    assert torch.equal(one_rig.run(lambda: a * b), kept * -3)
