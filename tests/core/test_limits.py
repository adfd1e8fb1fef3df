"""Any valid `Limits` serve every op with no YAML, and others are refused."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from every_op import NEVER_ON_FEW_CORES, every_plan, unplanned
from rig import Rig

import opreg
from opreg import plugin
from opreg.core import compiler
from opreg.core.jit_device import JitDevice
from opreg.plugin import Limits
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for

KIB, CPU = 1024, torch.device("cpu")
FEW_CORES = {
    "least": Limits(1, 16 * KIB),
    "odd": Limits(7, 100_000, lacks={torch.float64}),
    "usual": Limits(8, 192 * KIB, launch_options={"num_warps": 1}),
    "large": Limits(64, 2**30),
    "few programs": Limits(48, 256 * KIB, max_programs=3),
}


@pytest.fixture
def chip(monkeypatch):
    """A back end that has the given limits, and nothing else."""

    def register(limits):
        def simulate():
            return plugin.simulated_device("Acme One", limits)

        backend = replace(known_backends()["portable"], name="acme", simulate=simulate)
        monkeypatch.setitem(known_backends(), "acme", backend)
        return profile_for(backend, True, True, None)

    return register


@pytest.mark.parametrize("limits", FEW_CORES)
def test_every_op_has_a_plan_that_fits(chip, limits):
    profile = chip(FEW_CORES[limits])
    plans, declined = every_plan(profile, CPU)
    too_large = {op for op in profile.ops if "attention" in op and limits == "least"}  # at 16 rows
    assert unplanned(profile, plans) == NEVER_ON_FEW_CORES | too_large, declined
    # A head of a rotation is never cut, and may not fit the least buffer.
    unfit = {op for op, why in declined.items() if "buffer" in str(why) or "grid" in str(why)}
    assert unfit - too_large <= ({"rotary", "rotary_backward"} if limits == "least" else set()), (
        declined
    )


def test_a_gpu_with_few_programs_declines_only_what_needs_more(chip):
    plans, declined = every_plan(chip(Limits(8, max_programs=64)), CPU)
    assert {"softmax", "index_select", "cross_entropy"} <= {op for op, _ in plans}
    assert declined["add"] == {"the grid is over the chip's 64 programs"}


@pytest.mark.parametrize("limits", ["least", "large", "few programs"])
def test_the_results_are_right(chip, limits):
    chip(FEW_CORES[limits])
    x, picks, rows = torch.randn(9, 700), torch.randint(700, (9, 70)), torch.randint(9, (70,))
    experts, ids = torch.randn(9, 3, 700), torch.randint(4, (9, 3))
    here, source = torch.tensor([0, -1, 1, -1]), torch.randn(70, 700)
    each_row, narrow = rows[:, None].expand(70, 700), x.to(torch.int8)
    for call in [
        lambda: x + x,
        lambda: F.silu(x.t()),
        lambda: torch.cat([x, x[:, :99]], 1),
        lambda: torch.cat([x.t(), x.t()]),
        lambda: torch.cat([x, narrow]),
        lambda: torch.gather(x, 1, picks),
        lambda: torch.gather(x, 0, each_row),
        lambda: x[rows],
        lambda: x.index_add(0, rows, source),
        lambda: x.softmax(1),
        lambda: x.sum(0),
        lambda: x.cumsum(1),
        lambda: x[:, :128].topk(3).indices,
        lambda: F.layer_norm(x[:, :128], [128]),
        lambda: opreg.moe_sum(experts),
        lambda: opreg.moe_sum(experts[:, :2, ::2]),
        lambda: opreg.moe_sum(experts, topk_ids=ids, expert_map=here),
    ]:
        found = Rig("acme", True, "cpu").run(call)
        torch.testing.assert_close(found, call(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("lacking", "call"),
    [
        (torch.float64, lambda x: x.sum(1, dtype=torch.float64)),
        (torch.int64, lambda x: x.argmax(1)),
        (torch.int64, lambda x: x.topk(2).indices),
        (torch.bool, lambda x: x > 0),
    ],
)
def test_a_result_of_a_dtype_that_the_chip_lacks_goes_native(chip, lacking, call):
    chip(Limits(8, 192 * KIB, lacks={lacking}))
    x = torch.randn(9, 64)
    with opreg.use(backend="acme", simulate=True), opreg.record() as log:
        found = call(x)
    assert torch.equal(found, call(x))
    assert {row.path for row in log.rows} == {"native"}


@pytest.mark.parametrize("buffer", [{}, {"buffer_bytes": 192 * KIB}])
def test_every_launch_gets_the_chips_options(chip, monkeypatch, buffer):
    limits = Limits(8, launch_options={"num_warps": 1, "acme_mode": "fast"}, **buffer)
    plans, _ = every_plan(chip(limits), CPU)
    loaded = []
    monkeypatch.setattr(compiler, "load_through_driver", lambda each, *_: loaded.append(each))
    for plan in plans.values():
        for launch in plan.launches:
            JitDevice(CPU, "Acme One", limits).load(launch)
    found = {(each.constants["num_warps"], each.constants["acme_mode"]) for each in loaded}
    assert found == {(1, "fast")}
    assert limits.with_options({"acme_mode": "tuned"})["acme_mode"] == "tuned"


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"cores": 0}, ValueError, "cores must be at least 1, not 0"),
        ({"cores": 8.0}, TypeError, "cores must be an int"),
        ({"buffer_bytes": 192}, ValueError, "buffer_bytes must be at least 16,384, not 192"),
        ({"buffer_bytes": None}, TypeError, "buffer_bytes must be an int"),
        ({"max_programs": -1}, ValueError, "max_programs must be at least 1"),
        ({"lacks": torch.float64}, TypeError, "lacks must be a set of dtype"),
        ({"lacks": {"float64"}}, TypeError, "lacks must be a set of dtype"),
        ({"lacks": {torch.float32}}, ValueError, "every kernel needs"),
        ({"launch_options": ("num_warps", 1)}, TypeError, "must map names to values"),
        ({"asserts": "no"}, TypeError, "asserts must be True or False"),
        ({"unsure_layout": "gelu"}, TypeError, "unsure_layout must be a set of str"),
    ],
)
def test_invalid_limits_are_refused(fields, error, message):
    with pytest.raises(error, match=message):
        Limits(**{"cores": 8} | fields)
