"""Scores and masks so large that one rounding of them exceeds the range of an exponential."""

import numpy as np
import pytest
import torch
from attended import assert_close, expected
from triton.runtime.interpreter import interpreter_builder

from opreg.fused import attention

pytestmark = pytest.mark.only("attention")

BF16, KEYS = torch.bfloat16, 384


@pytest.fixture(autouse=True)
def _contracting(monkeypatch):
    """Make the interpreter subtract from a product before it is rounded, as a compiler does."""
    builder = type(interpreter_builder)
    multiply, subtract = builder.create_fmul, builder.create_fsub

    def multiplied(self, a, b):
        product = multiply(self, a, b)
        product.unrounded = a.data.astype(np.float64) * b.data
        return product

    def subtracted(self, a, b):
        difference = subtract(self, a, b)
        if hasattr(a, "unrounded"):
            difference.data[...] = a.unrounded - b.data
        return difference

    monkeypatch.setattr(builder, "create_fmul", multiplied)
    monkeypatch.setattr(builder, "create_fsub", subtracted)


def check_decoding(rig, size=1, mask=None):
    q, k, v = (rig.random(1, 1, tokens, 16, dtype=BF16) for tokens in (1, KEYS, KEYS))
    arguments = q * size, k * size, v, mask
    assert_close([rig.run(lambda: attention(*arguments))], [expected(*arguments)])


@pytest.mark.parametrize("fill", [-1e10, -1e30, torch.finfo(BF16).min / 2])
@pytest.mark.parametrize(("seen", "hole"), [(-0.5, slice(4, -20)), (-2000, slice(-20))])
def test_a_program_may_begin_with_nothing_but_a_huge_finite_mask(one_rig, fill, seen, hole):
    """A split begins in the first hole. The second row is so faint that nothing is skipped."""
    mask = torch.full((KEYS,), seen, dtype=BF16, device=one_rig.device)
    mask[hole] = fill
    check_decoding(one_rig, mask=mask)


def test_huge_scores_choose_one_key(one_rig):
    check_decoding(one_rig, size=2**20)


def test_a_cap_far_above_the_scores_changes_nothing(one_rig):
    tensors = [one_rig.random(1, 1, 8, 16) for _ in range(3)]
    with one_rig.use():
        found = attention(*tensors, softcap=1e9)
    assert_close([found], [expected(*tensors)])
