"""Plans, compiled variants, and the ways back to the native kernel."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_kernels import divide_all

import opreg
from opreg.core.device import CompileError
from opreg.core.op import op, override
from opreg.operators.moe.sum import planner as moe_sum
from opreg.runtime import registry, scopes
from opreg.runtime.variants import variants_of

pytestmark = pytest.mark.only("cat", "gather", "moe_sum")

ANY_SIZE = {"native_below": 0}


@pytest.fixture
def fresh(one_rig, config_file, monkeypatch):
    """Options for a scope with no plan and no compiled variant yet, and that scope's device."""
    options = {"configs": config_file({"cat": dict.fromkeys(("aligned", "unaligned"), ANY_SIZE)})}
    with one_rig.use(**options):
        device = scopes.active().profile.device(torch.empty(0, device=one_rig.device).device)
    monkeypatch.setattr(variants_of(device), "loaded", {})
    return options, device


def test_a_plan_is_not_reused_for_other_metadata(rig):
    pool, index = rig.random(600), rig.indices(16, 16, 16)
    for start in (0, 1, 4, 0):
        square = pool[start : start + 256].view(16, 16)
        for x in (square, square.t(), square.view(torch.int32), pool[:16].expand(16, 16)):
            for dim in (0, 1):
                rig.check(lambda x=x, dim=dim: torch.gather(x, dim, index[:, :1].expand(16, 16)))
                rig.check(lambda x=x, dim=dim: torch.cat([x, x], dim))


def test_a_growing_kv_cache_compiles_once(one_rig, fresh):
    options, device = fresh
    cache = one_rig.random(2, 2, 1, 16)
    with one_rig.use(**options):
        for _ in range(70):
            cache = torch.cat([cache, one_rig.random(2, 1, 2, 16).transpose(1, 2)], -2)
    assert len(variants_of(device).loaded) == 1


def test_new_sizes_and_counts_share_a_few_variants(one_rig, fresh):
    options, device = fresh
    with one_rig.use(**options):
        for n in range(2, 40):
            opreg.moe_sum(one_rig.random(n, 8, 8 * n))
            torch.gather(one_rig.random(n, n + 1), 1, one_rig.indices(n, n, n))
        assert len(variants_of(device).loaded) == 2
        for count in [*range(1, 40), 300]:
            torch.vstack([one_rig.random(2, 8)] * count)
        assert len(variants_of(device).loaded) == 2 + 4


def test_the_crossover_hands_calls_back_unless_forced(one_rig, config_file):
    bounds = {"native_below": 1024, "native_above": 4096}
    configs = config_file({"cat": {"aligned": bounds}})
    # Forced first, or on a card the kernel would still be compiling.
    for force, paths in [(True, ["triton"] * 3), (False, ["native", "triton", "native"])]:
        with one_rig.use(configs=configs, force=force), opreg.record() as log:
            for elements in (64, 256, 1024):
                x = one_rig.random(elements)
                assert torch.cat([x, x]).tolist() == x.tolist() * 2
        assert [row.path for row in log.rows] == paths
        assert force or "faster at this size" in log.rows[0].reason


def test_a_failed_compile_warns_once_and_goes_native_unless_forced(one_rig, fresh, monkeypatch):
    options, device = fresh
    attempts = []

    def fail(launch):
        attempts.append(launch)
        raise OSError("no ptxas")

    monkeypatch.setattr(device, "load", fail)
    monkeypatch.setattr(device, "compile_target", None)  # so that none compiles in the background
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with one_rig.use(**options, force=False), opreg.record() as log:
            for size in (8, 8, 16, 3):
                x = one_rig.random(size)
                assert torch.cat([x, x]).tolist() == x.tolist() * 2
    assert ["no ptxas" in str(warning.message) for warning in warned] == [True]
    assert {(row.path, row.reason) for row in log.rows} == {
        ("native", "the kernel failed to compile")
    }
    assert len(attempts) == 2, "one for each variant"
    with one_rig.use(**options), pytest.raises(CompileError, match="no ptxas"):
        torch.cat([x, x])


def test_a_launch_makes_its_device_current(one_rig, fresh, monkeypatch):
    options, device = fresh
    x, events = one_rig.random(8), ["elsewhere"]

    class Guard:
        def __enter__(self):
            events.append("current")

        def __exit__(self, *_):
            events.append("elsewhere")

    launches = []
    monkeypatch.setattr(device, "guard", Guard)
    monkeypatch.setattr(device, "is_current", lambda: events[-1] == "current")
    monkeypatch.setattr(device, "load", lambda _: lambda *_: launches.append(events[-1]))
    one_rig.run(lambda: torch.cat([x, x]), **options)
    assert (launches, events[-1]) == (["current"], "elsewhere")


def test_the_interpreter_leaves_huge_calls_to_native():
    x = torch.zeros(1, dtype=torch.int8).expand(2**26)
    with opreg.use(simulate=True), opreg.record() as log:
        assert torch.cat([x, x]).numel() == 2**27
    assert "the interpreter takes" in log.rows[0].reason


def test_a_composite_op_cannot_be_registered():
    declared = op("vstack", overloads=("vstack",), classes=(), settings={})(lambda target: None)
    with pytest.raises(ValueError, match="would lose gradients"):
        registry.refuse_composites(declared)


def test_an_override_must_take_the_shared_arguments():
    with pytest.raises(TypeError, match="a planner for moe_sum must take"):
        override(moe_sum.plan)(lambda target, input: None)


@given(
    divisor=st.integers(1, 2**31 - 1) | st.integers(1, 70) | st.sampled_from([2**30, 2**30 + 1]),
    scale=st.sampled_from([1, 1, 2**32]),
)
def test_division_by_multiply_and_shift_is_exact(one_rig, divisor, scale):
    dtype, divisor = (torch.int32, divisor) if scale == 1 else (torch.int64, divisor * scale - 1)
    top = torch.iinfo(dtype).max
    multiple = top // divisor * divisor
    edges = [0, 1, divisor - 1, divisor, multiple - 1, multiple, top - 1, top]
    values = torch.tensor(edges, dtype=dtype, device=one_rig.device)
    assert divide_all(one_rig, values, divisor).tolist() == [n // divisor for n in edges]
