"""Variants that the workloads do not reach. The interpreter accepts code that compilers do not."""

import pytest
import torch
from offline import plan_for, ptx_of
from sampled import meta

from opreg.core.device import Device

FP64, INT64 = torch.float64, torch.int64
HUGE = 2**16 + 8

RARE_VARIANTS = {
    "wide argmax of slices": ("argmax", meta(HUGE, HUGE, dtype=FP64)[:, 1:]),
    "wide exchange": ("log_softmax", meta(HUGE, HUGE + 1), 1),
    "wide scan in parts": ("cumsum", meta(2**27, 20, dtype=torch.bool), 0),
    "wide selection": ("topk", meta(HUGE, HUGE + 1, dtype=INT64), 3, 1, False),
    "wide extraction": ("topk", meta(2**27, 20, dtype=FP64), 3),
    "fp64 norm in parts": ("rms_norm", meta(3, HUGE, dtype=FP64), [HUGE], None, None),
    "wide norm backward": (
        "rms_norm_backward",
        *(meta(2**25, 99), meta(2**25, 99), [99], meta(2**25, 1, dtype=torch.float32)),
        *(meta(99), [True, True]),
    ),
    "greatest of doubles": ("amax", meta(3, 999, dtype=FP64), [1]),
    "least of bytes": ("amin", meta(3, HUGE + 1, dtype=torch.uint8), [1]),
}


@pytest.mark.parametrize("variant", RARE_VARIANTS)
def test_rare_variants_compile(variant):
    plan = plan_for(*RARE_VARIANTS[variant])
    assert plan.launches[0].wide or not variant.startswith("wide")
    for launch in plan.launches:
        assert ptx_of(launch, may_divide=True)


def test_chained_launches_wait_before_they_touch_memory(monkeypatch):
    monkeypatch.setattr(Device, "looks_ahead", True)
    launches = plan_for("sum", meta(9999, 999), [0]).launches
    assert [each.constants["launch_pdl"] for each in launches] == [False, True]
    for launch, signals in zip(launches, (True, False)):
        before, wait, _ = ptx_of(launch, may_divide=True).partition("griddepcontrol.wait")
        assert wait
        assert "ld.global" not in before
        assert ("launch_dependents" in before) == signals


def test_only_inputs_that_are_walked_in_order_are_prefetched(monkeypatch):
    monkeypatch.setattr(Device, "looks_ahead", True)

    def launch_for(input):
        return plan_for("layer_norm", input, input.shape[-1:], None, None, 1e-5).launches[-1]

    assert "prefetch.L2" in ptx_of(launch_for(meta(999, 3001)), may_divide=True)
    assert launch_for(meta(99, 192, 3136).mT).constants["FETCHES"]
    for input in (
        meta(999, 6000)[:, :3000],
        meta(192, 99999).t(),
        meta(99, 99, 3001).transpose(0, 1),
    ):
        assert not launch_for(input).constants["FETCHES"]


@pytest.mark.parametrize("width", [768, 1024, 3072, 4096])
def test_the_gradient_of_a_bias_takes_no_new_kernel_at_a_new_length(width):
    plans = [plan_for("sum", meta(rows, width), [0]) for rows in range(4000, 40_000, 997)]
    assert len({plan.variants for plan in plans}) == 1


def test_many_bands_across_memory_take_fewer_warps():
    few, many = [plan_for("sum", meta(batch, 512, 2048), [1]).launches[0] for batch in (16, 64)]
    assert many.constants["num_warps"] < few.constants["num_warps"]


def test_a_sum_over_repeated_heads_is_narrow():
    assert plan_for("sum", meta(4, 2048, 8, 4, 64), [3]).shape_class == "narrow"
    assert plan_for("sum", meta(4, 2048, 8, 6, 128), [3]).shape_class == "outer_short"
