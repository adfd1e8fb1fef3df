"""Patching with no gate where `torch.library.get_kernel` is missing, as on torch 2.7."""

import pytest
import torch
from rig import Rig, assert_identical

import opreg
from opreg.runtime import patch

RIG = Rig("ascend", True, "cpu", ("cat", "gather", "moe_sum"))


@pytest.fixture(autouse=True)
def _as_on_torch_2_7(monkeypatch, no_gate):
    if patch._CAN_CAPTURE:
        monkeypatch.setattr(patch, "_CAN_CAPTURE", False)
        monkeypatch.delattr(torch.library, "get_kernel")


def test_functional_calls_are_patched_and_out_calls_are_not():
    before = torch._C._dispatch_dump("aten::cat")
    x, index = RIG.random(4, 16).requires_grad_(), RIG.indices(16, 4, 16)
    RIG.check(lambda: torch.vstack([torch.gather(x, 1, index), x])).sum().backward()
    assert x.grad.sum() == 2 * x.numel()
    assert_identical(RIG.run(lambda: opreg.moe_sum(x.view(2, 2, 16))), x.view(2, 2, 16).sum(1))
    with RIG.use(), opreg.record() as log:
        torch.cat([x.detach()], out=torch.empty(4, 16))
    assert log.rows == []
    assert torch._C._dispatch_dump("aten::cat") == before


def test_a_declined_call_equals_native():
    x = RIG.random(2, 3, 4, 5, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    for call in [
        lambda: torch.cat([x.half(), x], 1),
        lambda: torch.cat([torch.empty(0), x], -2),
        lambda: torch.gather(x, 1, torch.zeros(2, 1, 4, 5, dtype=torch.int64), sparse_grad=True),
    ]:
        with RIG.use(), opreg.record() as log:
            result = call()
        assert [row.path for row in log.rows] == ["native"]
        assert_identical(result, call())


def test_errors_are_native():
    x = RIG.random(3, 4)
    RIG.check_error(lambda: torch.cat([x, x.t()]))
    RIG.check_error(lambda: torch.cat([]))
    RIG.check_error(lambda: torch.gather(x, 2, x.long()))
    RIG.check_error(lambda: torch.gather(x, 0, torch.full((1, 4), 3)))
