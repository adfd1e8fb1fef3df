"""Compile the portable kernels for four GPUs. The interpreter accepts code that they do not."""

import re
from math import prod

import pytest
import torch
from offline import plan_for, ptx_of
from sampled import FAMILIES, affordable, distinct, meta, sample_plans, unreached
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.core.device import Device

# Back end, target, and bytes of shared memory. No file is tuned for these, so defaults apply.
OTHER_GPUS = {
    "sm_80": ("nvidia", GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_100": ("nvidia", GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": ("amd", GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
BF16 = torch.bfloat16


# These find every index by multiplying and shifting. Others divide once a program, which is cheap.
NEVER_DIVIDE = ("cat", "gather", "moe_sum")
VECTORISED = ("aligned", "many", "transposed", "expanded", "top2", "top8")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_class_compiles_with_its_shipped_config(family, request):
    plans = sample_plans("nvidia", family)
    assert not unreached("nvidia", family, plans), "`opreg tune` must reach every class"
    for shape_class, launch in distinct(affordable(plans, request).values()):
        ptx = ptx_of(launch, may_divide=family not in NEVER_DIVIDE)
        if family == "gather":
            assert "__assertfail" in ptx, shape_class
        if family in NEVER_DIVIDE and shape_class in VECTORISED:
            assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx), shape_class
            assert re.search(r"st\.global\S*\.(v4\.b32|v2\.b64)", ptx), shape_class


HUGE = 2**16 + 8
RARE_VARIANTS = {
    "wide moe_sum": ("moe_sum", meta(HUGE, 3, HUGE, dtype=torch.float64)),
    "wide cat": ("cat", [meta(HUGE, HUGE), meta(HUGE, HUGE + 1)], 1),
    "wide table": ("cat", [meta(HUGE, HUGE + 1)] * 9, 1),
    "wide tiles": ("cat", [meta(HUGE, HUGE).t(), meta(HUGE, HUGE, dtype=torch.half)] * 5),
    "rank 5 cat": (
        "cat",
        [meta(3, 5, 7, 9, 11, dtype=torch.cdouble).permute(4, 2, 0, 3, 1)] * 5,
        2,
    ),
    "promotion": ("cat", [meta(8, dtype=dtype) for dtype in (torch.bool, torch.int64, BF16)]),
    "wide flat gather": ("gather", meta(HUGE, HUGE), 1, meta(HUGE, 3, dtype=torch.int32)),
    "wide staged gather": ("gather", meta(2**20, 4096), 1, meta(2**20, 4096, dtype=torch.int64)),
    "long line of bytes": (
        "gather",
        meta(8, 128256, dtype=torch.bool),
        1,
        meta(8, 128256, dtype=torch.int64),
    ),
    "wide strips": ("gather", meta(HUGE, HUGE), 0, meta(HUGE, HUGE, dtype=torch.int64)),
    "staged bytes": (
        "gather",
        meta(999, 999, dtype=torch.int8),
        0,
        meta(999, 999, dtype=torch.int32),
    ),
}


@pytest.mark.parametrize("variant", RARE_VARIANTS)
def test_rare_variants_compile(variant):
    name, *args = RARE_VARIANTS[variant]
    plan = plan_for(name, *args, **({"negative_indices": True} if name == "gather" else {}))
    (launch,) = plan.launches
    assert launch.wide == variant.startswith("wide")
    assert ptx_of(launch)


def test_the_compiler_keeps_both_roundings_on_the_way_to_bf16():
    ptx = ptx_of(plan_for("cat", [meta(8, dtype=torch.int64), meta(8)]).launches[0])
    assert "cvt.rn.f32.s64" in ptx


def tile_size(launch):
    return prod(value for value in launch.constants.values() if type(value) is int and value > 0)


def test_kernels_that_start_early_compile_for_sm_100(monkeypatch):
    """Blackwell pipelines a loop of large tiles otherwise than Hopper does."""
    _, gpu_target, shared_memory = OTHER_GPUS["sm_100"]
    monkeypatch.setattr(Device, "looks_ahead", True)
    uncached = (sample_plans.__wrapped__("nvidia", family, "sm_100") for family in FAMILIES)
    launches = distinct([plan for plans in uncached for plan in plans.values()])
    early = [launch for _, launch in launches if launch.constants.get("launch_pdl")]
    assert "thin_linear_kernel" in {launch.kernel.fn.__name__ for launch in early}
    for launch in early:
        assert compile_launch(launch, gpu_target).metadata.shared <= shared_memory


@pytest.mark.parametrize("gpu", OTHER_GPUS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_compiles_for_other_gpus(family, gpu, request):
    backend, gpu_target, shared_memory = OTHER_GPUS[gpu]
    plans = sample_plans(backend, family, gpu)
    assert not unreached(backend, family, plans)
    plans = affordable(plans, request)
    launches = sorted((launch for _, launch in distinct(plans.values())), key=tile_size)
    assert all(
        each.constants.get("num_warps", 4) * gpu_target.warp_size <= 1024 for each in launches
    )
    # Each at its largest tile, which needs the most shared memory.
    for launch in {launch.kernel: launch for launch in launches}.values():
        compiled = compile_launch(launch, gpu_target)
        assert compiled.kernel
        assert compiled.metadata.shared <= shared_memory
