"""Every Ascend kernel, at every shipped config, through Huawei's own compiler."""

import re

import pytest
import torch
from ascend_offline import PYTHON, compile_all
from every_op import NEVER_ON_FEW_CORES
from sampled import affordable, distinct, index, meta, profile_of, sample_plans

from opreg.core.describe import specs_of
from opreg.core.op import Entry, Target
from opreg.formats.config.layers import entries_for

pytestmark = pytest.mark.skipif(not PYTHON, reason="OPREG_ASCEND_PYTHON is not set")

BF16, FP32, INT64 = torch.bfloat16, torch.float32, torch.int64
HUGE = 2**20


# For each class, the call that needs most buffer comes first, and is compiled at every candidate.
CALLS = {
    ("moe_sum", "top2"): [
        (meta(9, 2, 7168, dtype=FP32),),
        (meta(9, 2, 64),),
        (meta(HUGE, 2, 7168),),
    ],
    ("moe_sum", "any_k"): [(meta(9, 8, 7168, dtype=FP32),), (meta(9, 8, 64, dtype=torch.half),)],
    ("moe_sum", "strided"): [(meta(9, 999, 2, dtype=FP32).mT,), (meta(9, 64, 8).mT,)],
    ("gather", "rows"): [
        (meta(4, 99, 256, dtype=INT64), 1, index(4, 9, 1).expand(4, 9, 256)),
        (meta(HUGE, 4096), 0, index(9, 1, dtype=torch.int32).expand(9, 4096)),
    ],
    ("gather", "lines"): [
        (meta(9, 8192, dtype=FP32), 1, index(9, 999)),
        (meta(9, 16384), 1, index(9, 999, dtype=torch.int32)),
        (meta(9, 16384, dtype=torch.bool), 1, index(9, 999)),
        (meta(HUGE, 4096), 1, index(HUGE, 8)),
    ],
    ("gather", "elements"): [
        (meta(3, 4, 5, 6, 7, dtype=INT64), 1, index(2, 3, 4, 5, 6)),
        (meta(99, 99, dtype=torch.int8), 0, index(9, 99, dtype=torch.int32)),
        (meta(HUGE, 4096), 0, index(9, 99)),
    ],
    ("cat", "adjacent"): [
        ([meta(9, 999, dtype=INT64)] * 2,),
        ([meta(2, 3, 9, 128)[..., :64], meta(3, 2, 9, 64).transpose(0, 1)], 3),
        ([meta(9, 999, dtype=torch.int8)] * 2, 1),
        ([meta(HUGE, 4096)] * 2, 1),
    ],
    ("cat", "converted"): [
        ([meta(9, 64, dtype=dtype) for dtype in (FP32, BF16, INT64, torch.bool, torch.int8)], 1),
        ([meta(999, dtype=dtype) for dtype in (BF16, torch.int16, torch.uint8)],),
        ([meta(999, dtype=dtype) for dtype in (INT64, torch.int8)],),
    ],
    ("cat", "strided"): [
        ([meta(999, 99, dtype=INT64).t(), meta(99, 999, dtype=FP32)],),
        ([meta(64, 99).t()] * 2,),
    ],
}


# The classes that are not listed there are compiled from the workloads' samples.
SAMPLED = {}
for op in profile_of("ascend").ops.values():
    unlisted = {each for each in op.classes if (op.name, each) not in CALLS}
    if unlisted and op.name not in NEVER_ON_FEW_CORES:
        SAMPLED[op.config_name] = unlisted


def profile():
    return profile_of("ascend")


def launches_of(name, shape_class, args, config, **keywords):
    device = profile().device(torch.device("cpu"))
    plan = (
        profile()
        .ops[name]
        .plan(Target(device, {shape_class: Entry(config)}), *specs_of(args, []), **keywords)
    )
    return device, plan


@pytest.mark.parametrize(("name", "shape_class"), CALLS)
def test_compiles_within_the_buffer_and_stays_vector_code(name, shape_class):
    op, launches = profile().ops[name], {}
    keywords = {"negative_indices": True} if name == "gather" else {}
    for chip in ("Ascend910B2", "Ascend910_9589"):
        entry = entries_for(op, profile().files(op), chip)[shape_class]
        hungriest, *others = CALLS[name, shape_class]
        trials = [(hungriest, config) for config in entry.configs_to_try()]
        for args, config in trials + [(args, entry.config) for args in others]:
            device, plan = launches_of(name, shape_class, args, config, **keywords)
            for launch in plan.launches:
                assert launch.buffer_bytes <= device.limits.buffer_bytes
                launches[launch.variant] = launch
    for launch, answer in zip(launches.values(), compile_all(launches.values())):
        assert "error" not in answer, f"{launch.dtypes} {launch.constants}\n{answer.get('error')}"
        assert "assert" not in answer["ir"]
        assert "mulsi_extended" not in answer["ir"], "a signed high multiply"
        assert not re.search(r"@vdiv", answer["ir"]), "a vector division, which goes through fp32"
        # Either gives a scalar loop over a tile away. The one store of a 1 is for the fault flag.
        scalar_access = r"ExtractedLoadOrStore|memref\.store (?!%c1_i32,)"
        is_scalar = re.search(scalar_access, answer["ir"]) is not None
        assert is_scalar == (shape_class == "elements"), (launch.dtypes, launch.constants)


@pytest.mark.parametrize("family", SAMPLED)
def test_every_class_of_the_shared_kernels_compiles(family, request):
    plans = {plan.shape_class: plan for plan in sample_plans("ascend", family).values()}
    wanted = {(family, each): plans[each] for each in sorted(SAMPLED[family])}
    found = distinct(affordable(wanted, request).values())
    limit = profile().device(torch.device("cpu")).limits.buffer_bytes
    wrong = []
    for (shape_class, launch), answer in zip(found, compile_all(launch for _, launch in found)):
        assert launch.buffer_bytes <= limit
        if "error" in answer or "mulsi_extended" in answer["ir"]:
            problem = answer.get("error", "a signed high multiply")
            wrong.append(f"{shape_class}: {launch.kernel.__name__} {launch.constants}\n{problem}")
    assert not wrong, "\n".join(wrong)


def test_the_kernels_that_share_a_class_with_another_compile():
    ops = {"normal_": "random", "nll_loss": "nll_loss", "foreach_norm": "clipping"}
    plans = [sample_plans("ascend", family)[op, "any"] for op, family in ops.items()]
    answers = compile_all(launch for _, launch in distinct(plans))
    assert [answer["error"] for answer in answers if "error" in answer] == []


def test_an_overflow_of_the_buffer_fails():
    config = {"BLOCK_SIZE": 32768, "BLOCK_SIZE_SUB": 32768, "multibuffer": True}
    _, plan = launches_of("moe_sum", "top2", CALLS["moe_sum", "top2"][0], config)
    (answer,) = compile_all(plan.launches)
    assert "ub overflow" in answer["error"].lower()
