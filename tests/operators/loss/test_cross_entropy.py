"""`fused.cross_entropy`, against PyTorch's in fp64."""

import re
from math import inf, nan

import pytest
import torch
from ascend_offline import PYTHON, compile_all
from offline import plan_for, ptx_of
from rig import CARD, python
from sampled import meta, profile_of, target_of
from stock_loss import TERMS, stock

import opreg
from opreg.core.describe import specs_of
from opreg.fused import cross_entropy

pytestmark = pytest.mark.only("cross_entropy")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def with_gradient(function, logits, target, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, target, **options)
    upstream = torch.arange(3, 3 + loss.numel(), device=loss.device).view(loss.shape).to(loss.dtype)
    return loss.detach(), torch.autograd.grad(loss, logits, upstream)[0]


def check(rig, logits, target, shape_class=None, **options):
    before = logits.clone()
    with rig.use(), opreg.record() as log:
        loss, grad = with_gradient(cross_entropy, logits, target, **options)
    op = "score_logits" if options.keys() & {"class_weight", *TERMS} else "cross_entropy"
    ran = {(row.op, row.path) for row in log.rows}
    assert ran == {(op, "triton"), (f"{op}_backward", "triton")}
    assert shape_class in (None, log.rows[-1].shape_class)
    right_loss, right_grad = with_gradient(stock, logits.double(), target, **options)
    torch.testing.assert_close(loss, right_loss.float(), equal_nan=True)
    info = torch.finfo(logits.dtype)
    torch.testing.assert_close(
        grad,
        right_grad.to(logits.dtype),
        rtol=max(info.eps, 3e-5),
        atol=info.eps * info.smallest_normal
        + 1e-6 * ("softcap" in options or op != "cross_entropy"),
        equal_nan=True,
    )
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    return loss, grad


# Each takes a function that makes logits of a shape, and the class of its backward.
LAYOUTS = {
    "one class": (lambda new: new(2, 1), "short"),
    "less than a vector": (lambda new: new(3, 3), "short"),
    "one row, no batch": (lambda new: new(77), "short"),
    "aligned": (lambda new: new(2, 2056), "aligned"),
    "odd": (lambda new: new(3, 2051), "skewed"),
    "shifted against labels": (lambda new: new(2, 3, 2056)[:, :-1], "aligned"),
    "odd and shifted": (lambda new: new(2, 3, 2051)[:, :-1], "shifted"),
    "padded vocabulary": (lambda new: new(2, 2060)[:, 1:2057], "shifted"),
    "sequence first": (lambda new: new(2, 2, 40).transpose(0, 1), "short"),
    "classes second": (lambda new: new(1, 40, 3).transpose(1, 2), "short"),
    "expanded": (lambda new: new(1, 40).expand(3, 40), "short"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(rig, layout):
    make, shape_class = LAYOUTS[layout]
    number = list(LAYOUTS).index(layout)
    for turn in range(3) if CARD else [number % 3]:
        dtype, reduction = (
            (BF16, FP32, FP16)[turn],
            ("mean", "none", "sum")[(turn + number // 3) % 3],
        )
        logits = make(lambda *shape, dtype=dtype: 3 * rig.random(*shape, dtype=dtype))
        target = rig.indices(logits.shape[-1], *logits.shape[:-1], 2)[..., 1]
        check(rig, logits, target, shape_class, reduction=reduction)


@pytest.mark.parametrize(
    ("layout", "reduction", "terms"),
    [
        ("aligned", "mean", "label_smoothing"),
        ("odd", "mean", "class_weight label_smoothing z_loss"),
        ("odd and shifted", "none", "class_weight label_smoothing softcap"),
        ("less than a vector", "sum", "class_weight z_loss"),
        ("sequence first", "mean", "class_weight"),
        ("one row, no batch", "none", "z_loss softcap"),
    ],
)
def test_smoothing_z_loss_and_class_weights(rig, layout, reduction, terms):
    dtype = BF16 if "softcap" in terms else FP32
    logits = LAYOUTS[layout][0](lambda *shape: 3 * rig.random(*shape, dtype=dtype))
    target = rig.indices(logits.shape[-1], *logits.shape[:-1], 2)[..., 1]
    if target.dim():
        target[(0,) * target.dim()] = -100
    values = TERMS | {"class_weight": rig.random(logits.shape[-1]).abs(), "softcap": 4.0}
    check(
        rig, logits, target, reduction=reduction, **{name: values[name] for name in terms.split()}
    )


@pytest.mark.parametrize("term", TERMS)
def test_those_terms_at_infinite_and_huge_logits(one_rig, term):
    logits = one_rig.random(4, 33)
    logits[0, 3], logits[1, 7], logits[3] = -inf, nan, nan
    logits[2] += 1e6 if term == "label_smoothing" else 50
    target = torch.tensor([1, 1, 1, -100], device=logits.device)
    options = {"reduction": "none", term: TERMS[term]}
    loss, grad = one_rig.run(lambda: with_gradient(cross_entropy, logits, target, **options))
    right = with_gradient(stock, logits[:3].double(), target[:3], **options)
    torch.testing.assert_close((loss[:3], grad[:3]), right, equal_nan=True, check_dtype=False)
    assert not loss[3]
    assert not grad[3].any()


def test_a_row_in_pieces_with_targets_at_its_ends(rig, config_file):
    config = {"config": {"BLOCK": 512, "TASKS_PER_CORE": 2}}
    configs = config_file({"cross_entropy": {"skewed": config}})
    logits = 5 * rig.random(2, 2051, dtype=BF16)
    logits[0, :1100] = -inf  # whole pieces of them
    target = torch.tensor([2050, 0], device=rig.device)
    loss, grad = rig.run(lambda: with_gradient(cross_entropy, logits, target), configs=configs)
    right_loss, right_grad = with_gradient(stock, logits.double(), target)
    torch.testing.assert_close((loss, grad), (right_loss.float(), right_grad.to(BF16)))


@pytest.mark.parametrize("softcap", [2.5, 10_000])
def test_softcap(rig, softcap):
    logits = 4 * rig.random(3, 101)
    logits[0, 5] = -inf
    check(rig, logits, torch.tensor([0, 100, -100], device=rig.device), softcap=softcap)


@pytest.mark.parametrize("ignored", [[1], [0, 1]])
@pytest.mark.parametrize("ignore_index", [3, -(2**40)])
def test_ignored_targets(one_rig, ignore_index, ignored):
    target = torch.tensor([1, 2], device=one_rig.device)
    target[ignored] = ignore_index
    for reduction in ("mean", "sum", "none"):
        options = {"ignore_index": ignore_index, "reduction": reduction}
        _, grad = check(one_rig, one_rig.random(2, 9), target, **options)
        assert not grad[ignored].any()


def test_infinite_and_huge_logits(one_rig):
    logits = one_rig.random(6, 33)
    logits[0, 1], logits[1], logits[2, 7], logits[3, 7] = -inf, -inf, inf, nan
    logits[4] += 1e6
    logits[5, 2:] = torch.finfo(FP32).min
    check(one_rig, logits, torch.ones(6, dtype=torch.int32, device=logits.device), reduction="none")


@pytest.mark.skipif(CARD, reason="a failed assertion leaves a card unusable")
@pytest.mark.parametrize("label", [-1, 9, 2**32 + 1])
@pytest.mark.parametrize("class_weight", [None, torch.ones(9)])
def test_a_target_out_of_bounds_is_an_error(rig, label, class_weight):
    with rig.use(), pytest.raises(IndexError, match="out of bounds"):
        cross_entropy(rig.random(1, 9), torch.tensor([label]), class_weight=class_weight)


@pytest.mark.gpu
def test_a_target_out_of_bounds_is_an_assertion_on_a_card():
    done = python(f"""
        import torch, opreg.fused
        opreg.enable(force=True, include=["cross_entropy"])
        logits = torch.ones(1, 9, device="{CARD.device}")
        opreg.fused.cross_entropy(logits, torch.tensor([9]).to(logits.device)).item()
    """)
    assert done.returncode
    assert "a target is out of bounds" in done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "classes"), [(1100, 50257), (40, 262144)])
def test_real_sizes(card, rows, classes):
    check(card, 3 * card.random(rows, classes, dtype=BF16), card.indices(classes, rows))


@pytest.mark.gpu
def test_offsets_past_int32(card):
    logits = torch.empty_strided((3, 5000), (2**30 + 8, 1), dtype=BF16, device=card.device)
    check(card, logits.copy_(card.random(3, 5000)), card.indices(5000, 3))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 5])
def test_the_plain_form(rows, reduction):
    logits, target = torch.randn(rows, 7, dtype=torch.float64), torch.tensor([6, -100, 0, 1, 1])
    for options in ({}, {"softcap": 1.5}, {"class_weight": torch.rand(7), **TERMS}):
        ours, right = (
            with_gradient(function, logits, target[:rows], reduction=reduction, **options)
            for function in (cross_entropy, stock)
        )
        torch.testing.assert_close(ours, right, equal_nan=True)


def test_only_the_logits_themselves_are_kept(one_rig):
    logits, kept = one_rig.random(2, 3, 64, dtype=BF16).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        one_rig.run(lambda: cross_entropy(logits[:, :-1], one_rig.indices(64, 2, 2)))
    assert [each.data_ptr() for each in kept if each.numel() > 8] == [logits.data_ptr()]


@pytest.mark.parametrize("terms", [{}, {"class_weight": torch.tensor([1.0, 2, 3, 4]), **TERMS}])
def test_higher_and_forward_derivatives(terms):
    logits = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)

    def loss(logits):
        return cross_entropy(logits, torch.tensor([1, -100, 3]), softcap=2.0, **terms)

    assert torch.autograd.gradcheck(loss, logits, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, logits)


def test_the_registered_op(one_rig):
    logits, target = one_rig.random(2, 9).requires_grad_(), one_rig.indices(9, 2)
    arguments = (logits, target, -100, "mean", None)
    one_rig.run(lambda: torch.library.opcheck(torch.ops.opreg.cross_entropy, arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [[1.0]]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.ones(2, 3, dtype=torch.int64)}, TypeError, "floating dtype"),
        ({"logits": torch.ones(2, 0)}, ValueError, "no classes"),
        ({"target": torch.ones(2, 3)}, TypeError, "class numbers"),
        (
            {"target": torch.ones(2, 1, dtype=torch.int64)},
            ValueError,
            r"shape \[2\].* not \[2, 1\]",
        ),
        ({"target": torch.ones(2, dtype=torch.int64, device="meta")}, ValueError, "one device"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an int"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": nan}, ValueError, "softcap must be positive"),
        ({"softcap": "30"}, TypeError, "softcap must be a number"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"label_smoothing": None}, TypeError, "label_smoothing must be a number"),
        ({"z_loss": -1}, ValueError, "z_loss must be finite and not negative"),
        ({"class_weight": [1.0] * 3}, TypeError, "class_weight must be a tensor"),
        ({"class_weight": torch.ones(2)}, ValueError, r"class_weight must have shape \[3\]"),
        ({"class_weight": torch.ones(3, requires_grad=True)}, ValueError, "has no gradient"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"logits": torch.ones(2, 3), "target": torch.ones(2, dtype=torch.int64)}
    with pytest.raises(error, match=message):
        cross_entropy(**arguments | change)


def test_odd_vocabularies_move_in_vectors_under_a_softcap():
    logits, target = meta(9, 50257), meta(9, dtype=torch.int32)
    saved = (meta(2, 9, dtype=FP32), meta(9, dtype=FP32))
    forward = ptx_of(plan_for("cross_entropy", logits, target, 0, "sum", 30.0).launches[0])
    backward = ptx_of(
        plan_for("cross_entropy_backward", logits, target, *saved, 0, 30.0).launches[0]
    )
    assert "__assertfail" in forward
    assert all(re.search(r"ld\.global\S*\.v4\.b32", ptx) for ptx in (forward, backward))
    assert "st.global.v4.b32" in backward


def test_a_rows_loss_is_the_same_wherever_it_lies_in_the_invariant_mode(one_rig):
    logits, target = 3 * one_rig.random(3, 40_001), one_rig.indices(40_001, 3)
    for terms in ({}, TERMS):
        with one_rig.use(invariant=True):
            together = cross_entropy(logits, target, reduction="none", **terms)
            alone = cross_entropy(logits[2].clone(), target[2], reduction="none", **terms)
        assert together[2] == alone


@pytest.mark.skipif(not PYTHON, reason="OPREG_ASCEND_PYTHON is not set")
def test_a_softcap_compiles_for_ascend():
    rows, saved = (meta(9, 50257, dtype=FP32), meta(9, dtype=torch.int64)), meta(2, 9, dtype=FP32)
    calls = {
        "cross_entropy": (*rows, 0, "none", 30.0),
        "cross_entropy_backward": (*rows, saved, saved[0], 0, 30.0),
        "score_logits": (*rows, None, 0, 30.0, 0.7),
    }
    launches = []
    for name, args in calls.items():
        op = profile_of("ascend").ops[name]
        launches += op.plan(target_of("ascend", op), *specs_of(args, [])).launches
    for answer in compile_all(launches):
        assert "error" not in answer, answer["error"]
        assert "ExtractedLoadOrStore" not in answer["ir"], "a scalar loop over a tile"


def test_new_sizes_need_no_new_kernel():
    def variants(rows, classes):
        plan = plan_for(
            "cross_entropy", meta(rows, classes), meta(rows, dtype=torch.int64), 0, "sum", None
        )
        return [launch.variant for launch in plan.launches]

    assert variants(1, 32000) == variants(777, 128256) == variants(2**16, 262144)
