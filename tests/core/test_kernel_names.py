"""Kernels have readable names in a profiler."""

import re

import pytest
import torch
from sampled import profile_of, target_of
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.core.describe import specs_of
from opreg.core.kernel_names import kernel_name

X = torch.empty(64, 256, device="meta")
CALLS = {
    "silu": ((X,), "opreg_silu_pointwise_flat"),
    "swiglu": ((X, X), "opreg_silu_glu"),
    "sigmoid": ((X,), "opreg_sigmoid_pointwise_flat"),
    "softmax": ((X, 1, False), "opreg_softmax_rowwise"),
    "argmin": ((X, 1), "opreg_argmin_fold"),
    "moe_sum": ((X.view(8, 8, 256),), "opreg_moe_sum"),
}


def launch_of(name, *args):
    op = profile_of("nvidia").ops[name]
    return op.plan(target_of("nvidia", op), *specs_of(args, [])).launches[0]


@pytest.mark.parametrize("op", CALLS)
def test_a_name_says_what_the_kernel_computes(op):
    args, name = CALLS[op]
    assert kernel_name(launch_of(op, *args)) == name


@pytest.mark.parametrize("op", ["silu", "sigmoid"])
def test_the_binary_bears_the_name(op):
    args, name = CALLS[op]
    launch = launch_of(op, *args)
    compiled = compile_launch(launch, GPUTarget("cuda", 90, 32))
    assert re.findall(r"\.entry (\w+)", compiled.asm["ptx"]) == [compiled.name] == [name]


def test_ops_that_share_a_variant_still_do():
    add, sub = launch_of("add", X, X), launch_of("sub", X, X)
    assert (add.variant, kernel_name(add)) == (sub.variant, kernel_name(sub))


@pytest.mark.gpu
def test_the_profiler_shows_the_names(card):
    x = card.random(64, 256)
    with card.use():
        for _ in range(2):  # the second time from the gate's cache
            with torch.profiler.profile() as profile:
                torch.nn.functional.silu(x).softmax(1).argmin(1)
                torch.get_device_module(x.device).synchronize()
    expected = {CALLS[op][1] for op in ("silu", "softmax", "argmin")}
    assert expected <= {event.name for event in profile.events()}
