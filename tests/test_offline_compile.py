"""Compile the portable kernels for four GPUs. The interpreter accepts code that they do not."""

import re

import pytest
import torch
from triton.backends.compiler import GPUTarget

from opreg.bench.case import all_workloads
from opreg.core.compiler import compile_launch
from opreg.core.describe import specs_of
from opreg.core.fastcall import argument_bits, scratch_pointers
from opreg.core.op import Target
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for
from opreg.settings.layers import entries_for

SM_90 = GPUTarget("cuda", 90, 32)
SHARED_MEMORY = 227 * 1024
# Back end, target, and bytes of shared memory. No file is tuned for these, so defaults apply.
OTHER_GPUS = {
    "sm_80": ("nvidia", GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_100": ("nvidia", GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": ("amd", GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
BF16 = torch.bfloat16


def plan_for(name, *args, **kwargs):
    profile = profile_for(known_backends()["nvidia"], True, True, None)
    op = profile.ops[name]
    target = profile.target(op, torch.device("cpu"))
    return op.plan(target, *specs_of(args, []), **kwargs)


def ptx_of(plan):
    (launch,) = plan.launches
    compiled = compile_launch(launch, SM_90)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    assert not re.search(r"\b(div|rem)\.[su]\d\d", compiled.asm["ptx"]), "an integer division"
    assert scratch_pointers(compiled.asm["ptx"], argument_bits(launch)) == 2
    return compiled.asm["ptx"]


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("name", all_workloads())
def test_every_class_compiles_with_its_shipped_config(name):
    plans = {}
    for sample in all_workloads()[name].samples:
        plan = plan_for(name, *sample(2**25).arguments("meta"))
        plans.setdefault(plan.shape_class, plan)
    profile = profile_for(known_backends()["nvidia"], True, True, None)
    assert set(plans) == set(profile.ops[name].classes), "`opreg tune` must reach every class"
    for shape_class, plan in plans.items():
        ptx = ptx_of(plan)
        assert ("__assertfail" in ptx) == (name == "gather"), shape_class
        if shape_class in ("aligned", "many", "transposed", "expanded", "top2", "top8"):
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
    assert plan.launches[0].wide == variant.startswith("wide")
    assert ptx_of(plan)


def test_the_compiler_keeps_both_roundings_on_the_way_to_bf16():
    ptx = ptx_of(plan_for("cat", [meta(8, dtype=torch.int64), meta(8)]))
    assert "cvt.rn.f32.s64" in ptx


@pytest.mark.parametrize("gpu", OTHER_GPUS)
@pytest.mark.parametrize("name", all_workloads())
def test_every_class_compiles_for_other_gpus(name, gpu):
    backend, gpu_target, shared_memory = OTHER_GPUS[gpu]
    profile = profile_for(known_backends()[backend], True, True, None)
    op = profile.ops[name]
    target = Target(profile.device(torch.device("cpu")), entries_for(op, profile.files(op), gpu))
    launches = {}
    for sample in all_workloads()[name].samples:
        plan = op.plan(target, *specs_of(sample(2**25).arguments("meta"), []))
        launches.setdefault(plan.shape_class, plan.launches[0])
    assert set(launches) == set(op.classes)
    for launch in launches.values():
        compiled = compile_launch(launch, gpu_target)
        assert compiled.kernel
        assert compiled.metadata.shared <= shared_memory
        assert compiled.metadata.num_warps * gpu_target.warp_size <= 1024
