"""What is particular to Ascend and Cambricon. The op tests run on these back ends as well."""

from dataclasses import replace

import pytest
import torch
from borrowed import borrow_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import CARD, RIGS, SIMULATED, Rig
from sampled import meta
from small_kernels import divide_unsigned

import opreg
from opreg.blocks import forks
from opreg.blocks.division import magic
from opreg.core.describe import specs_of
from opreg.core.op import Entry, Target
from opreg.formats.config.layers import entries_for
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for

BF16 = torch.bfloat16


def rig_of(vendor):
    rig = next(rig for rig in [*RIGS, *SIMULATED] if rig.backend.startswith(vendor))
    return replace(rig, include=("cat", "gather", "moe_sum"))


def target_of(vendor, name):
    profile = profile_for(known_backends()[vendor], True, True, None)
    return profile.ops[name], profile.target(profile.ops[name], torch.device("cpu"))


def gather(r, shape, dim, picked, expand=None):
    x, index = r.random(*shape, dtype=BF16), r.indices(shape[dim], *picked)
    return lambda: torch.gather(x, dim, index.expand(expand or picked))


def cat(r, shapes, dim=0, dtypes=(BF16,)):
    tensors = [r.random(*shape, dtype=dtypes[n % len(dtypes)]) for n, shape in enumerate(shapes)]
    return lambda: torch.cat(tensors, dim)


def moe_sum(r, *shape, step=1):
    x = r.random(*shape, dtype=torch.int8).to(torch.float32)[..., ::step]  # sums exactly
    return lambda: opreg.moe_sum(x)


# More tasks than cores, rows of several blocks, and a ragged end to each.
SHARED = {
    "top2": lambda r: moe_sum(r, 27, 2, 9001),
    "any_k": lambda r: moe_sum(r, 27, 3, 9001),
    "strided": lambda r: moe_sum(r, 3, 3, 9001, step=2),
    "rows": lambda r: gather(r, (3, 7, 9001), 1, (3, 11, 1), (3, 11, 9001)),
    "elements": lambda r: gather(r, (7, 33, 101), 1, (6, 70, 99)),
}
CLASSES = {
    **{(vendor, name): make for vendor in ("ascend", "cambricon") for name, make in SHARED.items()},
    ("ascend", "lines"): lambda r: gather(r, (5, 11, 3001), 2, (5, 10, 2500)),
    ("ascend", "adjacent"): lambda r: cat(r, [(53, 3, 300), (53, 3, 7), (53, 3, 99)], 2),
    ("ascend", "converted"): lambda r: cat(r, [(70, 999)] * 5, dtypes=(BF16, torch.half)),
    ("cambricon", "split"): lambda r: cat(r, [(300_001,), (5,), (99_999,)], 0, (BF16, torch.half)),
    ("cambricon", "per_core"): lambda r: cat(r, [(2457,)] * 20),
    ("cambricon", "tiles"): lambda r: cat(r, [(700, 67), (700, 61)], 1),
}


@pytest.mark.parametrize(("vendor", "shape_class"), CLASSES)
def test_every_class(vendor, shape_class):
    rig = rig_of(vendor)
    with opreg.record() as log:
        rig.check(CLASSES[vendor, shape_class](rig))
    assert log.rows[-1].shape_class == shape_class


@pytest.mark.parametrize("vendor", ["ascend", "cambricon"])
def test_the_vendor_supplies_all_three_ops(vendor):
    with opreg.use(backend=vendor, simulate=True):
        assert {opreg.ops()[name].backend for name in ("gather", "cat", "moe_sum")} == {vendor}


@pytest.mark.parametrize("vendor", ["ascend", "cambricon"])
@pytest.mark.parametrize(("shape", "dim"), [((9, 64), 1), ((9, 64), 0), ((9, 1), 0)])
@pytest.mark.parametrize("bad", [-1, 64, 2**32 + 1, -(2**32)])
def test_every_path_refuses_an_index_out_of_range(vendor, shape, dim, bad):
    index = torch.zeros(shape, dtype=torch.int64)
    index[-1, -1] = bad
    scope = opreg.use(backend=vendor, simulate=True, include=["gather"])
    with scope, opreg.record() as log, pytest.raises(RuntimeError, match="out of bounds"):
        torch.gather(torch.ones(64, 64), dim, index.expand(9, 64))
    assert log.rows[0].reason == "gather: index out of bounds"


DIVISORS = st.integers(1, 2**32 - 1) | st.integers(1, 200)


@settings(max_examples=2000)
@given(divisor=DIVISORS)
def test_a_magic_number_is_exact_for_every_32_bit_value(divisor):
    _, multiplier, code = magic(divisor)
    form, shift, multiplier = code >> 8, code & 255, multiplier % 2**32
    # Each form computes floor(n * m / 2**s). Its error grows with n, so it is exact everywhere if
    # it rounds up and is exact on the largest n that is one short of a multiple.
    m, s = [(1, shift), (multiplier, 32 + shift), (2**32 + multiplier, 33 + shift)][form]
    worst = 2**32 // divisor * divisor - 1
    assert m * divisor >= 2**s
    assert [n * m >> s for n in (worst, 2**32 - 1)] == [n // divisor for n in (worst, 2**32 - 1)]


def test_all_three_forms_occur():
    assert [magic(divisor)[2] >> 8 for divisor in (8, 3, 7)] == [0, 1, 2]


@pytest.mark.parametrize("umulhi", [False, True])
@given(divisor=DIVISORS, value=st.integers(0, 2**32 - 1))
def test_the_kernel_divides_exactly(one_rig, umulhi, divisor, value):
    multiple = (2**32 - 1) // divisor * divisor
    edges = [0, divisor - 1, divisor, multiple - 1, multiple, 2**31, 2**32 - 1, value]
    values = torch.tensor(edges, device=one_rig.device).to(torch.int32)
    found = divide_unsigned(one_rig, values, divisor, umulhi).tolist()
    assert [quotient % 2**32 for quotient in found] == [n // divisor for n in edges]


@pytest.mark.parametrize("vendor", ["ascend", "cambricon"])
def test_one_program_a_core_whatever_the_size(vendor):
    for name, args in [
        ("moe_sum", (meta(10**6, 8, 7168),)),
        ("gather", (meta(10**5, 4096), 1, meta(10**5, 4096, dtype=torch.int64))),
        ("cat", ([meta(10**5, 4096), meta(7, 4096)],)),
    ]:
        op, target = target_of(vendor, name)
        (launch,) = op.plan(target, *specs_of(args, [])).launches
        assert launch.programs == target.device.limits.cores


def test_cambricon_splits_evenly_or_gives_each_small_input_a_core():
    op, target = target_of("cambricon", "cat")
    for lengths, shape_class, programs, share in [
        ([4095] * 12, "per_core", 12, 4095),
        ([4096] * 12, "split", 16, 3072),
        ([1590, 10], "split", 16, 100),
    ]:
        plan = op.plan(target, *specs_of([[meta(length) for length in lengths]], []))
        (launch,) = plan.launches
        assert (plan.shape_class, launch.programs, launch.scalars[-1]) == (
            shape_class,
            programs,
            share,
        )
        assert launch.constants["num_warps"] == 1


def test_cambricon_cuts_a_block_down_to_nram():
    op, target = target_of("cambricon", "cat")
    args = specs_of([[meta(10**6, dtype=torch.int64), meta(10**6)]], [])
    blocks = set()
    for config in target.entries["split"].configs_to_try():
        launch = op.plan(target.with_entry("split", Entry(config)), *args).launches[0]
        assert launch.buffer_bytes * config["num_stages"] <= target.device.limits.buffer_bytes
        blocks.add(launch.constants["BLOCK_SIZE"])
    assert {512, 6000, 16000} <= blocks
    assert 32000 not in blocks


def test_upstream_pads_a_block_that_is_no_power_of_two():
    assert (forks.lanes_for(6000), forks.lanes_for(4096)) == (8192, 4096)


def test_simulation_holds_a_config_to_the_buffer(config_file):
    too_large = config_file({"moe_sum": {"top2": {"config": {"BLOCK_SIZE_SUB": 16384}}}})
    scope = opreg.use(backend="ascend", simulate=True, configs=too_large, include=["moe_sum"])
    with scope, opreg.record() as log:
        assert opreg.moe_sum(torch.ones(9, 2, 512)).eq(2).all()
    assert log.rows[0].path == "native"
    assert "a core has 196,608" in log.rows[0].reason


def test_a_scalar_path_waits_for_force_or_a_measurement(config_file):
    def path(**options):
        scope = opreg.use(backend="ascend", simulate=True, include=["gather"], **options)
        with scope, opreg.record() as log:
            torch.gather(torch.ones(4, 4), 0, torch.zeros(2, 4, dtype=torch.int64))
        return log.rows[0].path

    measured = config_file({"gather": {"elements": {}}}, measured={"torch": "2.7.1"})
    paths = [path(force=False), path(force=True), path(force=False, configs=measured)]
    assert paths == ["native", "triton", "triton"]


@pytest.mark.parametrize("chip", ["Ascend910B2", "Ascend910_9589", "Ascend950PR"])
def test_only_simt_chips_get_simt_options(chip, monkeypatch):
    op, target = target_of("ascend", "gather")
    monkeypatch.setattr(target.device, "name", chip)
    files = profile_for(known_backends()["ascend"], True, True, None).files(op)
    args = specs_of((meta(9, 9), 0, meta(9, 9, dtype=torch.int64)), [])
    names = ("num_warps", "shared_mem_dynamic_size", "enable_simt_reorder_instruction")
    # Even where a user's file hands them to a 910B.
    configs = entries_for(op, files, "Ascend950")["elements"].configs_to_try()
    launched = set()
    for config in configs:
        plan = op.plan(Target(target.device, {"elements": Entry(config)}), *args)
        launched.add(tuple(map(plan.launches[0].constants.get, (*names, "force_simt_only"))))
    shipped = entries_for(op, files, chip)["elements"].configs_to_try()
    if chip == "Ascend910B2":
        assert launched == {(None,) * 4}
        assert not any(name in config for config in shipped for name in names)
    else:
        sizes, flags = (120 * 1024, 216 * 1024), (False, True)
        assert launched == {(w, s, r, False) for w in (8, 16, 32) for s in sizes for r in flags}
        assert shipped == configs


@pytest.mark.gpu
@pytest.mark.skipif(CARD is not None and CARD.backend != "nvidia", reason="borrows an NVIDIA card")
@pytest.mark.parametrize("vendor", ["ascend", "cambricon"])
def test_large_sizes_on_a_borrowed_gpu(vendor):
    rig = rig_of(vendor)
    x = torch.randint(-128, 128, (2**19 + 3, 4096), dtype=torch.int8, device="cuda")
    rows, picks = rig.indices(len(x), len(x), 1), rig.indices(4096, 1, 4096)
    for call in [
        lambda: torch.gather(x, 0, rows.expand_as(x)),
        lambda: torch.gather(x, 1, picks.expand_as(x)),
        lambda: torch.gather(x[:4096], 0, picks.expand(20_000, -1)),
        lambda: torch.cat([x, x[1:999]]),
        lambda: torch.cat([x[:, :4001], x[:, :99]], 1),
        lambda: opreg.moe_sum(x.half()[:, None].expand(-1, 2, -1)),
    ]:
        assert torch.equal(rig.run(call), call())


@pytest.mark.gpu
@pytest.mark.skipif(CARD is not None and CARD.backend != "nvidia", reason="borrows an NVIDIA card")
@pytest.mark.parametrize(("shape", "dim"), [((9, 64), 1), ((9, 64), 0), ((9, 1), 0)])
def test_the_fault_flag_on_a_borrowed_gpu(shape, dim):
    rig = Rig(borrow_gpu("ascend", asserts=False), False, "cuda", ("gather",))
    x, index = rig.random(64, 64), rig.indices(64, *shape)
    wrong = index.clone()
    wrong[-1, -1] = 64
    with rig.use(), pytest.raises(IndexError, match="out of bounds"):
        torch.gather(x, dim, wrong.expand(9, 64))
    rig.check(lambda: torch.gather(x, dim, index.expand(9, 64)))
