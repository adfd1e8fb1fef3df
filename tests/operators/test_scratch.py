"""No patched op takes more than a fixed amount of scratch memory, however large the call."""

from contextlib import suppress

import pytest
import torch
from index_checks import check_sum, terms
from rig import assert_identical
from sampled import meta, profile_of, target_of

import opreg
from opreg.core.describe import specs_of
from opreg.core.plan import Decline
from opreg.operators.index import passes
from opreg.operators.reduce import topk
from opreg.runtime.samples import all_workloads

BOUND = 32 * 2**20
SORTED_ID = 44  # bytes, where PyTorch sorts the ids too
ORDERED = {"sort": 16, "multinomial": 12}  # bytes an element; PyTorch's scratch grows here too
H100 = "NVIDIA H100 80GB HBM3"
CARDS = [("nvidia", H100), ("amd", None), ("ascend", None), ("cambricon", None)]
BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
K, M = 2**10, 2**20


def ids(*shape):
    return meta(*shape, dtype=torch.int64)


def scratch_of(plan):
    return sum(each.numel * each.dtype.itemsize for each in plan.extras[plan.returned :] if each)


def plan_for(card, name, *args, **options):
    op = profile_of(card[0]).ops[name]
    return op.plan(target_of(card[0], op, card[1]), *specs_of(args, []), **options)


def norm_backward(rows, length, dtype):
    x, row, each = (meta(*shape, dtype=dtype) for shape in ((rows, length), (length,), (rows, 1)))
    return "layer_norm_backward", x, x, [length], each, each, row, row, [True] * 3


HUGE_CALLS = {
    "many ids": ("index_add", meta(M, 128), 0, ids(40 * M), meta(40 * M, 128)),
    "the most in one pass": ("index_add", meta(M, 512), 0, ids(M), meta(M, 512)),
    "in fp64": ("index_add", meta(K, 64, dtype=FP64), 0, ids(3 * M), meta(3 * M, 64, dtype=FP64)),
    "wide rows": ("index_add", meta(9, 4 * M), 0, ids(4 * K), meta(4 * K, 4 * M)),
    "a tall table": ("index_add", meta(200 * M, 128), 0, ids(K), meta(K, 128)),
    "batches": ("index_add", meta(999, 4 * K, 64), 1, ids(9 * K), meta(999, 9 * K, 64)),
    "a sparse sum": ("index_add", meta(900 * M), 0, ids(9 * M + 1), meta(9 * M + 1)),
    "scattered rows into a widened table": (
        *("scatter_add", meta(1, 256, 4 * K), 1),
        *(ids(1, 8 * M, 1)[:, ::2].expand(-1, -1, 4 * K), meta(1, 4 * M, 4 * K)),
    ),
    "elements": ("scatter_add", meta(32 * K, 32 * K), 0, ids(32 * K, 32 * K), meta(32 * K, 32 * K)),
    "a marked copy": ("index_copy", meta(99 * M, 128), 0, ids(M), meta(M, 128)),
    "topk": ("topk", meta(64 * K, 128256), 50),
    "topk of short rows": ("topk", meta(4 * M, 4 * K), 64),
    "softmax": ("softmax", meta(999, 64 * M), 1, False),
    "cumsum": ("cumsum", meta(K, 64 * M), 0),
    "sum": ("sum", meta(4 * K, K, 4 * K), [0, 2]),
    "argmax": ("argmax", meta(4 * M, 4 * K), 0),
    "norm backward": norm_backward(4 * M, 8 * K, FP64),
}


@pytest.mark.parametrize("name", HUGE_CALLS)
def test_a_huge_call_keeps_its_kernels_within_the_bound(name):
    plan = plan_for(CARDS[0], *HUGE_CALLS[name])
    assert plan.launches
    assert scratch_of(plan) <= BOUND


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card[0])
def test_every_sample_of_a_patched_op_is_within_the_bound_at_8_gib(card):
    ops, planned = profile_of(card[0]).ops, set()
    for workloads in all_workloads().values():
        for case in (sample(2**33) for sample in workloads.samples):
            if (op := ops[case.op]).overloads:
                args = case.arguments("meta")
                with suppress(Decline):
                    plan = case.plan(op, target_of(card[0], op, card[1]), args)
                    sorts = case.op in ("index_put", "embedding_dense_backward")
                    count = torch.utils._pytree.tree_leaves(args)[1].numel() if sorts else 0
                    # Attention notes a few words for each query.
                    noted = 48 * args[0][..., 0].numel() if "attention" in op.name else 0
                    noted += args[0].numel() * ORDERED[case.op] if case.op in ORDERED else 0
                    assert scratch_of(plan) <= BOUND + SORTED_ID * count + noted, case.name
                    planned.add(case.op)
    assert planned >= {"index_add", "embedding_dense_backward", "softmax", "sum", "topk"}


def test_a_sum_in_order_adds_only_the_sort_of_its_ids():
    count = 9 * M
    batched = meta(5, K, 64), [None, ids(count)], meta(5, count, 64), True
    gradient = meta(3 * K, 3 * K, 512).transpose(0, 1), ids(3 * K, 3 * K).t(), 99 * M, -1, False
    for call in (("index_put", *batched), ("embedding_dense_backward", *gradient)):
        assert scratch_of(plan_for(CARDS[0], *call)) <= BOUND + SORTED_ID * count


@pytest.mark.parametrize(
    "call",
    [("sum", meta(32, 4 * M, 16), [0, 2]), ("index", meta(K, K, 8), [ids(9 * M), ids(9 * M)])],
    ids=lambda call: call[0],
)
def test_what_cannot_be_cut_goes_native_by_its_metadata(call):
    with pytest.raises(Decline, match="scratch"):
        plan_for(CARDS[0], *call)


@pytest.fixture
def short_passes(planners):
    """The arguments of each pass of the test's sums."""
    planners.set(passes, PASS_ROWS=40)
    return planners.watch(passes, "add_in_order")


@pytest.mark.only("indexing")
@pytest.mark.parametrize("dtype", [BF16, torch.int16])
def test_passes_over_the_ids_add_exactly(rig, short_passes, dtype):
    index = rig.indices(7, 202)[::2]
    table, values = terms(rig, 7, 72, dtype=dtype), terms(rig, 101, 72, dtype=dtype)
    check_sum(rig, lambda t, v: t.index_add_(0, index, v, alpha=2), table, values)
    check_sum(rig, lambda t, v: t.index_add(0, index, v), table, values.t().contiguous().t())
    assert [args[1].number for args in short_passes] == [34, 34, 33] * 2


@pytest.mark.only("indexing")
def test_a_table_too_large_to_widen_is_rounded_after_each_pass(rig, short_passes, planners):
    planners.set(passes, WIDENED=0)
    index, table, values = rig.indices(50, 119), terms(rig, 50, 65), terms(rig, 119, 65)
    expected = table
    for part in (slice(40), slice(40, 80), slice(80, None)):
        expected = expected.float().index_add(0, index[part], values[part].float()).to(BF16)
    assert_identical(rig.run(lambda: table.index_add_(0, index, values)), expected)


@pytest.mark.only("indexing")
def test_passes_of_a_sum_in_order_round_once(rig, short_passes, planners):
    planners.set(passes, WIDENED=0)
    index, table = rig.indices(10, 45) - 5, terms(rig, 3, 5, 9)

    def put(table, values):
        return torch.ops.aten.index_put_(table, [None, index], values, True)

    check_sum(rig, put, table, terms(rig, 3, 45, 9))
    rows, columns = rig.indices(3, 21), rig.indices(4, 21)

    def put_pairs(table, values):
        return torch.ops.aten.index_put_(table, [None, rows, columns], values, True)

    check_sum(rig, put_pairs, terms(rig, 2, 3, 4), terms(rig, 2, 21))
    assert [args[1].number for args in short_passes[:3]] == [45] * 3


@pytest.mark.only("indexing")
@pytest.mark.parametrize("room", [1, 1024])
def test_a_hot_id_with_little_room_for_sums(rig, planners, room):
    planners.set(passes, SUMS_BYTES=room)
    index = (rig.indices(40, 700) == 0).long()
    check_sum(rig, lambda t, v: t.index_add_(0, index, v), terms(rig, 2, 64), terms(rig, 700, 64))


@pytest.mark.only("topk")
def test_topk_in_passes(one_rig, planners):
    planners.set(topk, MAX_SCRATCH=1024)
    x = one_rig.random(2, 4, 2200)[:, :3]
    assert len(plan_for(CARDS[0], "topk", x, 3).launches) > 2
    torch.testing.assert_close(one_rig.run(lambda: x.topk(3)), x.topk(3), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.only("indexing")
@pytest.mark.parametrize(("rows", "count", "width"), [(4 * K, 64 * K, 16 * K), (K, 5 * M, 128)])
def test_index_add_on_a_card(card, rows, count, width):
    table, index = card.random(rows, width, dtype=BF16).zero_(), card.indices(rows, count)
    values = torch.ones(count, width, dtype=BF16, device=card.device)
    expected = index.bincount(minlength=rows).to(BF16)[:, None].expand_as(table)
    memory = torch.get_device_module(card.device)
    with card.use(), opreg.record() as log:
        table.clone().index_add_(0, index, values)  # a first use may be checked against a copy
        memory.reset_peak_memory_stats()
        table.index_add_(0, index, values)
    assert memory.max_memory_allocated() - memory.memory_allocated() <= BOUND
    assert {row.path for row in log.rows} == {"triton"}
    assert torch.equal(table, expected)
