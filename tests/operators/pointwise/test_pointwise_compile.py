"""Formulas and rare variants through the compilers, which are stricter than the interpreter."""

import re

import pytest
import torch
from ascend_offline import PYTHON, compile_all
from sampled import profile_of
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.core.describe import specs_of

BF16, FP32 = torch.bfloat16, torch.float32
HUGE = 2**16 + 8


def meta(*shape, dtype=BF16):
    return torch.empty(shape or (64, 64), dtype=dtype, device="meta")


def launch_of(backend, name, *args, **keywords):
    profile = profile_of(backend)
    op = profile.ops[name]
    target = profile.target(op, torch.device("cpu"))
    (launch,) = op.plan(target, *specs_of(args, []), **keywords).launches
    return launch


def ptx_of(name, *args, **keywords):
    launch = launch_of("nvidia", name, *args, **keywords)
    return compile_launch(launch, GPUTarget("cuda", 90, 32)).asm["ptx"]


# Between them: the math library, every number of arguments, bytes, bools and 64-bit offsets.
CALLS = [
    ("exp", meta()),
    ("pow", meta(), meta(64, 1)),
    ("mish_backward", meta(dtype=FP32), meta(dtype=FP32).t()),
    ("addcdiv", meta(dtype=FP32), meta(64, 128, dtype=FP32)[:, ::2], meta(64, dtype=FP32)),
    ("elu_backward", meta(), 1.0, 1.0, 1.0, False, meta()),
    ("add", meta(dtype=torch.uint8), 3),
    ("where", meta(dtype=torch.bool), meta(), meta(dtype=FP32)),
    ("lt", meta(HUGE, HUGE), meta(HUGE, HUGE).t()),
]


def test_for_a_gpu():
    for call in CALLS:
        assert not re.search(r"\b(div|rem)\.[su]\d\d", ptx_of(*call)), call[0]


@pytest.mark.skipif(not PYTHON, reason="OPREG_ASCEND_PYTHON is not set")
def test_for_ascend():
    launches = [launch_of("ascend", *call) for call in CALLS]
    for call, answer in zip(CALLS, compile_all(launches), strict=True):
        assert "error" not in answer, f"{call[0]}\n{answer.get('error')}"
        assert "ExtractedLoadOrStore" not in answer["ir"], f"{call[0]} has a scalar loop"


@pytest.mark.parametrize(
    ("name", "operands", "instruction"),
    [("div", 2, "div.rn.f32"), ("sqrt", 1, "sqrt.rn.f32"), ("rsqrt", 1, "rsqrt.approx.f32")],
)
def test_gpu_arithmetic_is_that_of_native_and_keeps_denormals(name, operands, instruction):
    ptx = ptx_of(name, *[meta(dtype=FP32)] * operands)
    assert instruction in ptx
    assert ".ftz" not in ptx


def test_a_mask_over_rows_fills_without_reading_the_tensor():
    ptx = ptx_of("masked_fill", meta(), meta(64, 1, dtype=torch.bool), 0, inplace=True)
    assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.b8"}
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}


def test_steps_in_16_bits_are_not_fused():
    y = meta(dtype=torch.float16)
    assert "fma" not in ptx_of("tanh_backward", y, y)
