"""The formulas that only a bare chip loads: their values, and through the compilers."""

import pytest
import torch
from ascend_offline import PYTHON, compile_all
from sampled import profile_of
from toy_chip import assert_as_on_cpu, on_chip
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.core.describe import specs_of
from opreg.runtime.registry import bare_ops

BINARY = ("atan2", "hypot", "copysign", "bitwise_left_shift", "bitwise_right_shift")


def operands_of(name):
    if "shift" in name:
        return torch.tensor([[-128], [-1], [3]], dtype=torch.int8), torch.arange(-1, 10).char()
    x = torch.tensor([-torch.inf, -30, -1, -0.3, -0.0, 0, 1e-6, 0.7, 1, 2.5, torch.inf, torch.nan])
    return (x, x[:-1, None]) if name in BINARY else (x,)


@on_chip
def test_values_at_the_edges():
    for name in bare_ops():
        assert_as_on_cpu(getattr(torch, name), *operands_of(name))


def launches(backend):
    profile = profile_of(backend)
    target = profile.target(profile.ops["exp"], torch.device("cpu"))
    plans = [op.plan(target, *specs_of(operands_of(op.name), [])) for op in bare_ops().values()]
    return [plan.launches[0] for plan in plans]


def test_they_compile_for_gfx942():
    for launch in launches("amd"):
        assert compile_launch(launch, GPUTarget("hip", "gfx942", 64)).asm["hsaco"]


@pytest.mark.skipif(not PYTHON, reason="OPREG_ASCEND_PYTHON is not set")
def test_they_compile_for_ascend():
    answers = dict(zip(bare_ops(), compile_all(launches("ascend")), strict=True))
    assert not {name: each["error"][-300:] for name, each in answers.items() if "error" in each}
