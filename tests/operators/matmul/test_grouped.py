"""The grouped products, against a loop over the groups."""

from itertools import accumulate, pairwise

import pytest
import torch
from sampled import distinct, profile_of, target_of
from torch.nn.functional import silu

import opreg
from opreg.fused import moe_experts
from opreg.fused.grouped import grouped_glu, grouped_mm
from opreg.operators.matmul.grouped import samples
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning

pytestmark = pytest.mark.only("grouped_mm")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAN = float("nan")
# Empty groups first, between and last, one of whole tiles, and rows that belong to none.
COUNTS, ROWS = (0, 3, 0, 64, 70, 1, 0), 144
SPANS = list(pairwise([0, *accumulate(COUNTS)]))
USED = sum(COUNTS)
DESCRIBED = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "descriptors": "all", "PARTS": 2}
DESCRIBED |= {"per_core": 1, "flatten": True, "STACK": 2}


def whole(rig, *shape, dtype=BF16):
    return torch.randint(-2, 3, shape, device=rig.device).to(dtype)


def rows_of(rig, width, dtype=BF16):
    rows = whole(rig, ROWS, width, dtype=dtype)
    rows[USED:] = NAN
    return rows


def ends_of(rig, ends=None):
    return torch.tensor(ends or [*accumulate(COUNTS)], dtype=torch.int32, device=rig.device)


def by_group(rows, matrices):
    return torch.cat([rows[start:end] @ each for (start, end), each in zip(SPANS, matrices)])


def check_products(rig, dtype, depth, width, **options):
    a, grad, ends = rows_of(rig, depth, dtype), rows_of(rig, width, dtype), ends_of(rig)
    b = whole(rig, len(COUNTS), depth, width, dtype=dtype)
    a[3] = NAN  # which must not reach the neighbouring group's sums

    def products():
        by_rows = [grouped_mm(a, each, ends)[:USED] for each in (b, b.mT.contiguous().mT)]
        return *by_rows, grouped_mm(a.t(), grad, ends)

    *by_rows, outer = rig.run(products, **options)
    sums = torch.stack([a[start:end].t() @ grad[start:end] for start, end in SPANS])
    for found, expected in (*[(each, by_group(a, b)) for each in by_rows], (outer, sums)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def check_gated(rig, dtype, depth, width, **options):
    x = rig.random(ROWS // 3, depth + 8, dtype=dtype)[:, :depth]
    gate_up = rig.random(len(COUNTS), 2 * width, depth, dtype=dtype) * depth**-0.5
    sources = torch.randperm(ROWS, device=rig.device).int()
    maps = sources.argsort().view(-1, 3).int(), sources
    (active, projected), (again, nothing) = rig.run(
        lambda: [grouped_glu(x, gate_up, ends_of(rig), *maps, "silu", it) for it in (True, False)],
        **options,
    )
    expected = by_group(x[sources // 3].double(), gate_up.double().mT)
    torch.testing.assert_close(projected[:USED], expected.to(dtype))
    gate, up = expected.chunk(2, 1)
    torch.testing.assert_close(active[:USED], (silu(gate) * up).to(dtype))
    assert nothing is None
    assert again[:USED].equal(active[:USED])


@pytest.mark.parametrize("check", [check_products, check_gated])
def test_each_chip(rig, check):
    dtype, depth, width = {"ascend": (FP16, 40, 24), "cambricon": (FP32, 13, 7)}.get(
        rig.backend, (BF16, 40, 24)
    )
    check(rig, dtype, depth, width)


@pytest.mark.parametrize("check", [check_products, check_gated])
def test_descriptors_stay_within_each_group(one_rig, config_file, check):
    configs = config_file({"grouped_mm": {"*": {"config": DESCRIBED}}}, version=2)
    check(one_rig, BF16, 40, 72, configs=configs)


def test_more_groups_than_are_counted_at_once(one_rig):
    a, b = whole(one_rig, 3, 8), whole(one_rig, 258, 8, 8)
    ends = ends_of(one_rig, [1] * 256 + [2, 3])
    expected = torch.stack([a[0] @ b[0], a[1] @ b[256], a[2] @ b[257]])
    assert one_rig.run(lambda: grouped_mm(a, b, ends)).equal(expected)


def test_ends_that_make_no_sense_stay_within_the_tensors(one_rig):
    pool, b = torch.full((400, 8), NAN, dtype=BF16, device=one_rig.device), whole(one_rig, 6, 8, 8)
    a = pool[100:300].fill_(1)
    ends = ends_of(one_rig, [2**31 - 1, -7, 999, 0, 200, -(2**31)])
    found = one_rig.run(lambda: [grouped_mm(a, b, ends), grouped_mm(a.t(), a, ends)])
    assert all(each.isfinite().all() for each in found)


def test_verifying_ignores_the_rows_of_no_group(one_rig):
    a, b = rows_of(one_rig, 16), whole(one_rig, len(COUNTS), 16, 8)
    op = profile_of("portable").ops["grouped_mm"]
    native = op.reference(a, b, ends_of(one_rig))
    for row, is_right in ((USED, True), (USED - 1, False)):
        ours = native.clone()
        ours[row] = 777
        args = (a, b, ends_of(one_rig))
        wrong = mismatch(ours, native, args, rerunning(op.reference, args), False, op.ambiguous)
        assert (wrong is None) == is_right


@pytest.mark.parametrize("form", samples.FORMS)
def test_a_new_number_of_tokens_compiles_nothing(form):
    cases = [samples.product(form, n, samples.QWEN3_30B) for n in (1, 7, 16, 1500, 70_001)]
    op = profile_of("nvidia").ops[cases[0].op]
    plans = [case.plan(op, target_of("nvidia", op), case.arguments("meta")) for case in cases]
    assert len(distinct(plans)) == len(plans[0].launches)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_experts_take_no_more_memory_and_repeat_for_any_batch(card, dtype):
    with torch.device(card.device):
        layer = samples.layer(3000, (4, 32, 1024, 384))
    grad, *args = [each.to(dtype) if each.dtype == BF16 else each for each in layer]
    peaks = []
    for options in ({}, {"exclude": ["grouped_mm"]}):
        with opreg.use(force=not options, **options):
            torch.cuda.reset_peak_memory_stats()
            samples.with_backward(moe_experts, grad, *args)
            peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] <= peaks[1] + 2**20
    with card.use():
        all_rows = moe_experts(*args)
        assert moe_experts(*[each[-50:] for each in args[:3]], *args[3:]).equal(all_rows[-50:])


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="torch is too old")
def test_pytorchs_function_is_patched_with_its_gradients(one_rig):
    a, b = whole(one_rig, USED + 6, 16), whole(one_rig, 3, 24, 16)
    ends = ends_of(one_rig, [8, 8, len(a)])

    def with_gradients():
        rows, matrices = (each.clone().requires_grad_() for each in (a, b))
        result = torch.nn.functional.grouped_mm(rows, matrices.mT, offs=ends)
        return result, *torch.autograd.grad(result, (rows, matrices), result.detach().sign())

    assert all(map(torch.equal, one_rig.run(with_gradients), with_gradients()))


@pytest.mark.parametrize("config", [{}, DESCRIBED], ids=["pointers", "descriptors"])
def test_a_widened_result_is_not_rounded(one_rig, config_file, config):
    a, b = (one_rig.random(ROWS, width, dtype=BF16) for width in (40, 72))
    configs = config_file({"grouped_mm": {"*": {"config": config}}}, version=2)
    found = one_rig.run(lambda: grouped_mm(a.t(), b, ends_of(one_rig), True), configs=configs)
    sums = [a[start:end].t().double() @ b[start:end].double() for start, end in SPANS]
    torch.testing.assert_close(found, torch.stack(sums).float(), rtol=1e-4, atol=1e-4)
