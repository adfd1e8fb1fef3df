"""The dense products, on whole numbers where the order of a sum must not matter."""

import random
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from sampled import distinct, meta, profile_of, target_of
from torch.nn.functional import linear

import opreg
from opreg.core.arguments import grid_of
from opreg.core.compiler import compile_launch, cuda_target
from opreg.core.describe import specs_of
from opreg.core.plan import Decline
from opreg.operators.matmul import thin
from opreg.runtime.planned import plan_call

pytestmark = pytest.mark.only("matmul")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAN = float("nan")
DESCRIBED = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "descriptors": "all", "PARTS": 2}
DESCRIBED |= {"per_core": 1, "flatten": True}
SPLIT = {name: {"config": {"COLUMNS": 16, "DEPTH": 256, "SPLIT": 4}} for name in thin.CLASSES}


def whole(rig, *shape, dtype=BF16):
    """Every sum of their products is exact."""
    return torch.randint(-2, 3, shape, device=rig.device).to(dtype)


def laid_out(rig, layout, *shape, dtype=BF16):
    """With NaN all around it."""
    *batch, height, width = shape
    if layout == "transposed":
        return laid_out(rig, "padded", *batch, width, height, dtype=dtype).mT
    if layout == "expanded":
        return whole(rig, 1, width, dtype=dtype).expand(shape)
    start, step = {"padded": (0, 1), "misaligned": (1, 1), "spaced": (0, 2)}[layout]
    pool = torch.full((*batch, height + 1, 2 * width + 8), NAN, dtype=dtype, device=rig.device)
    view = pool[..., :height, start : start + step * width : step]
    return view.copy_(whole(rig, *shape))


def plan_of(name, *args, backend="nvidia", target=None):
    op = profile_of(backend).ops[name]
    return plan_call(op, target or target_of(backend, op), specs_of(args, []), {}).plan


@pytest.fixture
def configured(config_file):
    return lambda classes: config_file({"matmul": classes}, version=2)


def test_any_layouts_sizes_and_biases(rig):
    seeded = random.Random(str(rig))
    layouts = ["padded", "transposed", "misaligned", "spaced", "expanded"]
    for first, second in zip(layouts, seeded.sample(layouts, len(layouts))):
        dtype, batches = seeded.choice([BF16, FP16, FP32]), seeded.choice([1, 2])
        m, n, k = (seeded.choice(sizes) for sizes in ([1, 24, 67], [1, 8, 70], [1, 40, 67]))
        a = laid_out(rig, first, batches, m, k, dtype=dtype)
        b = laid_out(rig, second, batches, k, n, dtype=dtype)
        shape = seeded.choice([(), (n,), (m, 1), (batches, 1, n), (batches, m, n)])
        bias = whole(rig, *shape, dtype=dtype)
        rig.check(lambda a=a, b=b, c=bias: torch.baddbmm(c, a, b, beta=-2, alpha=0.5) + 0.0)


@pytest.mark.parametrize(("first", "second"), [*product(["padded", "transposed"], repeat=2)])
def test_descriptors_stay_within_their_matrices(one_rig, configured, first, second):
    a, b = laid_out(one_rig, first, 2, 72, 40), laid_out(one_rig, second, 2, 40, 88)
    pool = torch.full((2, 80, 96), 7, dtype=BF16, device=one_rig.device)
    expected = pool.clone()
    expected[:, :72, :88] = a @ b
    configs = configured({"*": {"config": DESCRIBED}})
    one_rig.run(lambda: torch.bmm(a, b, out=pool[:, :72, :88]), configs=configs)
    assert pool.equal(expected)


def test_descriptors_repeat_an_expanded_matrix(one_rig, configured):
    a, b = whole(one_rig, 2, 24, 16), whole(one_rig, 16, 8).expand(2, 16, 8)
    configs = configured({"*": {"config": DESCRIBED}})
    assert one_rig.run(lambda: torch.bmm(a, b), configs=configs).equal(a @ b)


def test_smaller_tiles_finish_what_whole_waves_leave(one_rig, configured):
    plan = plan_of("mm", meta(1280, 4096), meta(4096, 4096).t())
    assert [(each.programs, each.constants["ROWS"]) for each in plan.launches] == [
        (128, 128),
        (128, 64),
    ]
    rows, width = (386, 256) if one_rig.simulate else (1280, 4096)
    a, b = whole(one_rig, rows, 4096), whole(one_rig, width, 4096)
    coarse = {"*": {"config": {"ROWS": 128, "DEPTH": 2048, "per_core": 1}}}
    options = {"configs": configured(coarse)} if one_rig.simulate else {}
    assert one_rig.run(lambda: linear(a, b), "large", **options).equal(
        (a.float() @ b.float().t()).to(BF16)
    )


def test_tasks_cover_a_tall_result(one_rig, configured):
    a, b = whole(one_rig, 16 * 17 + 3, 8), whole(one_rig, 8, 24)
    configs = configured({"*": {"config": {"ROWS": 16, "COLUMNS": 16, "DEPTH": 16}}})
    assert one_rig.run(lambda: a @ b, configs=configs).equal(a @ b)


@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (3, FP16), (16, BF16)])
def test_a_few_rows_in_each_form_of_sum(one_rig, configured, rows, dtype):
    x, weight = (laid_out(one_rig, "padded", n, 2056, dtype=dtype) for n in (rows, 21))
    bias, shape_class = whole(one_rig, 21, dtype=dtype), f"thin_{8 if rows == 3 else rows}"
    for options in ({}, {"configs": configured(SPLIT)}):
        found = one_rig.run(lambda: linear(x, weight, bias), shape_class, **options)
        assert found.equal(linear(x, weight, bias))


def test_all_that_linear_reaches(one_rig):
    x, weight, bias = whole(one_rig, 2, 3, 16), whole(one_rig, 8, 16), whole(one_rig, 8)
    calls = [(x, weight, bias), (x, weight), (x, weight[0]), (x[0, 0], weight[0])]
    calls += [(x.transpose(0, 1), weight)]
    with one_rig.use(), opreg.record() as log:
        found = [linear(*args) for args in calls]
    assert all(ours.equal(linear(*args)) for ours, args in zip(found, calls))
    assert {row.path for row in log.rows} == {"triton"}
    assert {row.op for row in log.rows} >= {"addmm", "mm", "mv", "dot"}


def test_zero_scales_and_no_depth(one_rig):
    a, b, c = whole(one_rig, 20, 8), whole(one_rig, 8, 16), whole(one_rig, 20, 16)
    spoilt = torch.full_like(c, NAN)
    assert one_rig.run(lambda: torch.addmm(spoilt, a, b, beta=0)).equal(a @ b)
    assert one_rig.run(lambda: torch.addmm(c, spoilt[:, :8], b, alpha=0, beta=2)).equal(2 * c)
    assert one_rig.run(lambda: c.clone().addmm_(a[:, :0], b[:0], beta=3)).equal(3 * c)
    assert one_rig.run(lambda: a[:, :0] @ b[:0]).equal(torch.zeros_like(c))


def test_bad_calls_raise_as_they_do_natively(one_rig):
    a, b = whole(one_rig, 4, 8), whole(one_rig, 8, 16)
    for call in (
        lambda: torch.mm(a, a),
        lambda: torch.mm(a, b.float()),
        lambda: torch.addmm(a, a, b),
        lambda: b[0].clone().addmm_(a, b),
        lambda: b[:0, :0].clone().addmm_(a, b),
        lambda: torch.bmm(a.expand(2, 4, 8), b[None]),
    ):
        one_rig.check_error(call)


@contextmanager
def flag(name, value):
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, before)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_fixed_order_gives_a_row_the_same_bits_in_any_batch(one_rig, configured, dtype):
    """Large terms cancel, and what is left shows the order. The interpreter rounds its sum once a
    step, so there all steps are made alike; a card is tried across its classes and tiles.
    """
    depth, width, counts = 2048, 16, (1, 9, 17, 40)
    classes = {"*": {"config": {"DEPTH": 256}}, **SPLIT}
    if not one_rig.simulate:
        depth, width, counts, classes = 4096, 4096, (1, 9, 17, 200, 500, 1280, 4000), {}
    x, weight = (one_rig.random(n, depth, dtype=dtype) for n in (max(counts), width))
    x[:, 0], x[:, -1], weight[:, 0], weight[:, -1] = 2**10, 2**10, 2**10, -(2**10)
    bias = one_rig.random(width, dtype=dtype)

    def last_rows(fixed):
        everywhere = {"config": classes.get("*", {}).get("config", {}) | {"fixed_order": fixed}}
        configs = configured(classes | {"*": everywhere})
        rows = one_rig.run(
            lambda: [linear(x[-n:], weight, bias)[-1] for n in counts], configs=configs
        )
        return {tuple(row.tolist()) for row in rows}

    assert len(last_rows(True)) == 1
    assert dtype == FP32 or len(last_rows(False)) > 1


def test_pytorchs_flags_reach_the_plan(monkeypatch):
    target = target_of("nvidia", profile_of("nvidia").ops["mm"])
    monkeypatch.setattr(target.device, "runs_ptx", True)
    square = meta(64, 64, dtype=FP32)
    for allowed in (False, True):
        with flag("allow_tf32", allowed):
            (launch,) = plan_of("mm", square, square, target=target).launches
        assert launch.constants["TF32"] is allowed
    for allowed, split in ((True, 4), ((False, False), 1)):
        with flag("allow_bf16_reduced_precision_reduction", allowed):
            (launch,) = plan_of("mm", meta(4, 4096), meta(4096, 4096).t(), target=target).launches
        assert launch.constants["SPLIT"] == split


@pytest.mark.gpu
def test_tf32_is_as_accurate_as_natively(card):
    a, b = card.random(300, 2048).abs(), card.random(2048, 200).abs()
    truth, errors = a.double() @ b.double(), []
    for allowed in (False, True):
        with flag("allow_tf32", allowed):
            errors += [(each - truth).norm() for each in (card.run(lambda: a @ b), a @ b)]
    exact, _, ours, native = errors
    assert exact < 1e-5 * truth.norm()
    assert exact < ours < 2 * native


@pytest.mark.gpu
def test_a_chain_sees_each_result_and_new_weights(card):
    """A kernel that starts early must still wait for whatever wrote its inputs."""
    size = 4096
    orders = [torch.randperm(size, device=card.device) for _ in range(4)]
    eye, x = torch.eye(size, dtype=BF16, device=card.device), card.random(4, size, dtype=BF16)
    weights, expected = [eye[order] for order in orders], x

    def chain():
        y = x
        for weight in weights * 10:
            y = linear(y, weight)
        return linear(y, linear(eye[:16], weights[0]))  # which is weights[0].T[:16]

    for order in orders * 10:
        expected = expected[:, order]
    expected = expected @ weights[0][:, :16]
    assert card.run(chain).equal(expected)
    with card.use(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = chain()
    x.neg_()
    graph.replay()
    assert captured.equal(-expected)


def test_a_new_length_compiles_nothing():
    lengths, weight = [*range(1, 70), *range(100, 20_000, 331)], meta(4096, 1024)
    for call in (
        lambda n: (meta(n, 1024), weight.t()),
        lambda n: (meta(n, 4096), weight),
        lambda n: (meta(n, 4096).t(), meta(n, 1024)),
    ):
        plans = [plan_of("mm", *call(n)) for n in lengths]
        assert len(distinct(plans)) <= len({plan.shape_class for plan in plans})


@pytest.mark.parametrize(("backend", "programs"), [("ascend", 24), ("cambricon", 16)])
@pytest.mark.parametrize("rows", [1, 5000])
def test_one_program_for_each_matrix_core(backend, programs, rows):
    (launch,) = plan_of("mm", meta(rows, 512), meta(8192, 512).t(), backend=backend).launches
    assert grid_of(launch) == (programs, 1, 1)


def test_offsets_past_int32_are_wide():
    (launch,) = plan_of("mm", meta(20_000, 64), meta(64, 151_936)).launches
    assert launch.wide


@pytest.mark.parametrize("bias", [(4096,), (4096, 4096)])
def test_hoppers_largest_tiles_leave_room_for_a_bias(bias):
    (launch,) = plan_of("addmm", meta(*bias), meta(4096, 4096), meta(4096, 4096).t()).launches
    assert compile_launch(launch, cuda_target(9, 0)).metadata.shared <= 227 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 700, 5000])
def test_results_in_fp32(card, rows):
    a, b = whole(card, rows, 2048), whole(card, 2048, 2048).t()
    total = whole(card, rows, 2048, dtype=FP32)
    card.check(lambda: torch.mm(a, b, out_dtype=FP32))
    card.check(lambda: torch.addmm(total, a, b, out_dtype=FP32))


def test_a_result_in_fp32_is_planned_for_halves_only():
    a = meta(64, 64, dtype=BF16)
    assert plan_of("mm", a, a, FP32).result.dtype == FP32
    with pytest.raises(Decline, match="differ in dtype"):
        plan_of("mm", a, a, FP16)
