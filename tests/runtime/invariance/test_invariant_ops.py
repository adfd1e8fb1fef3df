"""Each op that sums. The interpreter hides most faults of order, so a card has the last word."""

import pytest
import torch
from rig import CARD
from sampled import distinct, meta, target_of
from torch.nn import functional

import opreg
from opreg.core.describe import specs_of
from opreg.runtime.planned import plan_specs
from opreg.runtime.registry import portable_ops
from opreg.tools.invariance import ops

SCALE = ops.ON_CARD if CARD else ops.SIMULATED
pytestmark = pytest.mark.only()  # no choice of ops can leave out those that sum


def named(op):
    return next(each for each in ops.PROPERTIES if each.op == op)


# Rounding to 16 bits hides most changes of order, and only matmuls have other kernels there.
@pytest.mark.parametrize(
    ("of", "dtype"),
    [
        (each, dtype)
        for each in ops.PROPERTIES
        for dtype in ops.DTYPES
        if CARD or dtype == (torch.bfloat16 if each.op.endswith("mm") else torch.float32)
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_in_any_batch(one_rig, of, dtype):
    with one_rig.use(invariant=True, force=False):
        assert ops.difference(of, dtype, one_rig.device, SCALE) is None


def test_each_op_that_promises_it_has_a_property():
    covered = {each.op for each in ops.PROPERTIES}
    # These share their planners with one that has, or are proven within the experts or a model.
    covered |= {"dot", "addmv", "baddbmm", "grouped_mm", "grouped_glu", "grouped_matmul"}
    covered |= {"rescale", "cross_entropy_backward", "score_logits_backward"}  # give gradients
    # The tests of these compare them with the separate ops.
    covered |= {"attention_step", "sample", "thin_linear", "routed_experts", "lora_add"}
    promising = {
        name for name, op in portable_ops().items() if op.invariant and op.family != "sdpa"
    }
    assert promising - covered == set()


@pytest.mark.gpu
def test_the_batches_reach_every_class_of_matmul(card):
    with card.use(invariant=True), opreg.record() as log:
        for each in ops.PROPERTIES[:2]:
            ops.difference(each, torch.bfloat16, card.device, SCALE)
    reached = {row.shape_class for row in log.rows if row.op == "mm"}
    assert reached >= {"tiny", "small", "medium", "large", "unaligned"}
    assert any(name.startswith("thin") for name in reached)


@pytest.mark.parametrize("op", ["addmm", *["mm", "index_add", "sum", "softmax"] * bool(CARD)])
def test_without_the_mode_a_property_fails(one_rig, op):
    with one_rig.use(include=[op]):
        dtype = torch.bfloat16 if op.endswith("mm") else torch.float32
        assert "bits differ" in ops.difference(named(op), dtype, one_rig.device, SCALE)


@pytest.mark.parametrize(
    "of", [each for each in ops.PROPERTIES if "long" not in each.name], ids=str
)
def test_the_fixed_order_gives_the_right_result(one_rig, of):
    scale = SCALE._replace(tokens=3)
    function, tensors = of.make(ops.Maker(scale, torch.float32, one_rig.device))
    with opreg.use(backend=one_rig.backend, simulate=one_rig.simulate, include=[]):
        expected = function(*tensors)
    with one_rig.use(invariant=True):
        found = function(*tensors)
    if of.op == "topk":  # whose ties may fall another way
        found, expected = found.values, expected.values
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [8193, 16 * 8192 + 3])
def test_long_rows_come_out_right(one_rig, length):
    x = one_rig.random(1, length)
    with one_rig.use(invariant=True):
        found = x.sum(1), x.mean(), x.log_softmax(1), functional.layer_norm(x, [length])
    expected = x.sum(1), x.mean(), x.log_softmax(1), functional.layer_norm(x, [length])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_loss_over_a_new_number_of_tokens_compiles_nothing():
    op = portable_ops()["sum"]
    target = target_of("nvidia", op)._replace(invariant=True)
    calls = [
        specs_of((meta(length, dtype=torch.float32), [0]), []) for length in range(2, 40_000, 61)
    ]
    assert len(distinct([plan_specs(op, target, each, {}, False).plan for each in calls])) == 1


def test_addmm_rounds_as_its_steps_do(one_rig):
    x, weight, total = (one_rig.random(32, 32, dtype=torch.bfloat16) for _ in range(3))
    with one_rig.use(invariant=True):
        assert torch.equal(torch.addmm(total, x, weight, alpha=1.5), x @ weight * 1.5 + total)


@pytest.mark.backends("ascend", "cambricon")
@pytest.mark.parametrize("op", ["mean", "softmax", "fused_rms_norm"])
def test_chips_with_few_cores_keep_the_order_too(rig, op):
    scale = SCALE._replace(tokens=5, batches=(1, 3), hidden=264)
    with rig.use(invariant=True):
        assert ops.difference(named(op), torch.float32, rig.device, scale) is None


@pytest.mark.parametrize(
    "options", [{"exclude": ["reduce", "softmax"]}, {"autotune": True}, {"force": True}, "configs"]
)
def test_no_option_changes_a_bit(one_rig, config_file, options):
    if options == "configs":
        tiles = {"config": {"BLOCK": 64, "WIDTH": 16, "num_warps": 1}, "native_below": 2**40}
        options = {"configs": config_file({op: {"*": tiles} for op in ("reduce", "softmax")})}
    x = one_rig.random(3, 700)

    def run(**given):
        with one_rig.use(**{"invariant": True, "force": False} | given), opreg.record() as log:
            results = x.sum(1), x.softmax(1)
        return results, [(row.path, row.config) for row in log.rows]

    (found, routes), (expected, usual) = run(**options), run()
    assert all(map(torch.equal, found, expected))
    assert routes == usual
    assert [path for path, _ in routes] == ["triton"] * 2
