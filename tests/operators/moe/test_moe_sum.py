import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import far_apart, sizes, strided, twin, whole_storage
from rig import assert_identical

import opreg

pytestmark = pytest.mark.only("moe_sum")

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def exact(x):
    return x.double().sum(1).to(x.dtype)


@pytest.mark.backends("nvidia", "ascend", "cambricon")
@given(data=st.data())
def test_any_layout(rig, data):
    tokens, topk, hidden = data.draw(sizes), data.draw(st.integers(0, 10)), data.draw(sizes)
    dtype = data.draw(st.sampled_from(DTYPES[::2]))
    x = data.draw(strided(rig.random(tokens, topk, hidden, dtype=dtype)))
    output = data.draw(strided(rig.random(tokens, hidden, dtype=dtype), may_expand=False))
    expected = twin(output).copy_(exact(x))
    assert rig.run(lambda: opreg.moe_sum(x, output)) is output
    torch.testing.assert_close(whole_storage(output), whole_storage(expected))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("topk", "hidden", "shape_class"),
    [
        (2, 2880, "top2"),
        (4, 2880, "top4"),
        (8, 2880, "top8"),
        (11, 2880, "any_k"),
        (2, 2881, "strided"),
    ],
)
@pytest.mark.backends("nvidia", "amd", "ascend", "cambricon")
def test_every_class_over_several_blocks(rig, topk, hidden, shape_class, dtype):
    x = rig.random(5 if rig.simulate else 13, topk, hidden, dtype=dtype)
    result = rig.run(lambda: opreg.moe_sum(x), shape_class)
    assert result.is_contiguous()
    torch.testing.assert_close(result, exact(x))


@pytest.mark.parametrize("topk", [8, 64])
def test_sums_in_fp32_and_rounds_once_to_nearest(rig, topk):
    x = torch.ones(1, topk, 8, dtype=torch.bfloat16, device=rig.device)
    x[:, 0] = 256  # a bf16 sum would stay here, and truncation would end 2 lower
    assert rig.run(lambda: opreg.moe_sum(x)).tolist() == [[256 + topk] * 8]


@pytest.mark.parametrize("topk", [2, 3])
def test_special_values(rig, topk):
    row = [float("nan"), float("inf"), -float("inf"), -0.0, 3e38, 1e-40, 1, 2]
    x = torch.tensor(row, device=rig.device).bfloat16().repeat(1, topk, 1)
    result, expected = rig.run(lambda: opreg.moe_sum(x)), x.sum(1)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert not result[0, 3].signbit()


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 2, 0), (3, 0, 8)])
def test_empty(rig, shape):
    x = rig.random(*shape)
    assert_identical(rig.run(lambda: opreg.moe_sum(x)), x.sum(1))


@pytest.mark.backends("portable", "ascend")
def test_more_tokens_than_a_grid_axis_holds(rig):
    x = rig.random(70_000, 2, 4)
    assert_identical(rig.run(lambda: opreg.moe_sum(x)), x.sum(1))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_past_int32_on_a_small_view(rig, dim):
    x = rig.random(3, 4, 8, dtype=torch.bfloat16)
    far, output = far_apart(x, dim), far_apart(torch.zeros_like(x[:, 0]), 0)
    torch.testing.assert_close(rig.run(lambda: opreg.moe_sum(far)), exact(x))
    torch.testing.assert_close(rig.run(lambda: opreg.moe_sum(x, output)), exact(x))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [4096, 4097])
def test_more_than_int32_elements(card, hidden):
    x = card.random(2**19 + 3, 1, hidden, dtype=torch.bfloat16)
    assert torch.equal(card.run(lambda: opreg.moe_sum(x.expand(-1, 2, -1))), x[:, 0] * 2)


def test_output_may_overlap_input(rig):
    x = rig.random(64, 3, 8)
    expected = exact(x)
    with rig.use():
        torch.testing.assert_close(opreg.moe_sum(x, x.view(-1, 8)[:64]), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_errors_name_the_argument(rig, requires_grad):
    x = rig.random(3, 2, 4).requires_grad_(requires_grad)
    for arguments, error, message in [
        (([1.0],), TypeError, "input must be a tensor"),
        ((x[0],), ValueError, r"input must have shape \[tokens, top_k, hidden\], not \[2, 4\]"),
        ((x.long(),), TypeError, "input must be fp16, bf16, fp32 or fp64, not torch.int64"),
        ((x, 3), TypeError, "output must be a tensor"),
        ((x, rig.random(3, 5)), ValueError, r"output must have shape \[3, 4\], not \[3, 5\]"),
        ((x, rig.random(0)), ValueError, "output must have shape"),
        ((x, rig.random(3, 4).half()), TypeError, "output must have dtype torch.float32"),
        ((x, torch.empty(3, 4, device="meta")), ValueError, "output must be on device"),
        ((x, rig.random(1, 4).expand(3, 4)), ValueError, "output is an expanded view"),
    ]:
        with rig.use(), pytest.raises(error, match=message):
            opreg.moe_sum(*arguments)


def test_is_a_well_formed_custom_op(rig):
    x, output = rig.random(3, 2, 8), rig.random(3, 8)
    with rig.use():
        torch.library.opcheck(torch.ops.opreg.moe_sum_into.default, (x, output))
        torch.library.opcheck(torch.ops.opreg.moe_sum.default, (x.requires_grad_(),))
    torch.testing.assert_close(rig.run(lambda: torch.ops.opreg.moe_sum(x)), exact(x))


@pytest.mark.parametrize("with_output", [False, True])
def test_gradients(rig, with_output):
    def function(x):
        return opreg.moe_sum(x, x.new_empty(3, 8)[:, ::2] if with_output else None)

    x = rig.random(3, 2, 4, dtype=torch.float64).requires_grad_()
    assert rig.run(lambda: torch.autograd.gradcheck(function, (x,), fast_mode=True))
    assert rig.run(lambda: torch.autograd.gradgradcheck(function, (x,), fast_mode=True))


@pytest.mark.parametrize("by_name", [False, True])
def test_writing_output_invalidates_what_autograd_saved(rig, by_name):
    x, output, weight = rig.random(3, 2, 4), rig.random(3, 4), rig.random(3, 4).requires_grad_()
    loss = (weight * output).sum()
    rig.run(lambda: (torch.ops.opreg.moe_sum_into if by_name else opreg.moe_sum)(x, output))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
