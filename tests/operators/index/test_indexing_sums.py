"""The indexing ops that add, against sums in fp64 that are rounded once."""

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from hypothesis import example, given, settings
from hypothesis import strategies as st
from index_checks import check_sum, examples, precisely, shapes_for, terms
from layouts import far_apart, strided
from rig import CARD, assert_identical

import opreg
from opreg.blocks import grouping
from opreg.core.device import Device
from opreg.operators.index.samples import even, padded, uniform, zipf

pytestmark = pytest.mark.only("indexing")

BF16, FP32 = torch.bfloat16, torch.float32
dtypes = st.sampled_from([BF16] if CARD else [BF16, BF16, torch.float16, FP32, torch.int16])
backward = torch.ops.aten.embedding_dense_backward


@pytest.fixture(autouse=True)
def _leave_deterministic_mode():
    yield
    torch.use_deterministic_algorithms(False)


@examples
@given(data=st.data(), dtype=dtypes, in_order=st.booleans())
def test_index_add_of_any_layout(rig, data, dtype, in_order):
    shape = data.draw(shapes_for(rig, 3, 64))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    sliced = list(shape)
    sliced[dim] = data.draw(st.integers(1, 2 * shape[dim]))
    table = data.draw(strided(terms(rig, *shape, dtype=dtype), may_expand=False))
    source = data.draw(strided(terms(rig, *sliced, dtype=dtype)))
    index_type = data.draw(st.sampled_from([torch.int64, torch.int32]))
    index = data.draw(strided(rig.indices(shape[dim], sliced[dim], dtype=index_type)))
    method = data.draw(st.sampled_from([torch.index_add, torch.Tensor.index_add_]))
    alpha = data.draw(st.sampled_from([1, -2]))
    torch.use_deterministic_algorithms(in_order)
    check_sum(rig, lambda x, source: method(x, dim, index, source, alpha=alpha), table, source)


@examples
@given(data=st.data(), dtype=dtypes, in_order=st.booleans())
def test_scatter_add_of_any_layout(rig, data, dtype, in_order):
    shape = data.draw(shapes_for(rig, 3, 64))
    dim = data.draw(st.integers(0, len(shape) - 1))
    picked = [data.draw(st.just(size) | st.integers(1, size)) for size in shape]
    picked[dim] = data.draw(st.integers(1, 2 * shape[dim]))
    table = data.draw(strided(terms(rig, *shape, dtype=dtype), may_expand=False))
    spare = data.draw(st.integers(0, 1))
    src = data.draw(strided(terms(rig, *[size + spare for size in picked], dtype=dtype)))
    own = [size if d == dim or data.draw(st.booleans()) else 1 for d, size in enumerate(picked)]
    index = data.draw(strided(rig.indices(shape[dim], *own))).expand(picked)
    torch.use_deterministic_algorithms(in_order)
    if data.draw(st.booleans()):
        method = data.draw(st.sampled_from([torch.scatter_add, torch.Tensor.scatter_add_]))
        check_sum(rig, lambda x, src: method(x, dim, index, src), table, src)
    else:
        out = data.draw(strided(torch.zeros_like(table), may_expand=False))

        def into(out, src):
            return torch.scatter_add(table.to(out.dtype), dim, index, src, out=out)

        check_sum(rig, into, out, src)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_index_put_accumulates(rig, dtype):
    table = terms(rig, 4, 3, 8, dtype=dtype)
    rows, columns = rig.indices(8, 5, 1) - 4, rig.indices(6, 2) - 3
    for indices, shape in (
        ([rows], (5, 1, 3, 8)),
        ([rows, columns], (5, 2, 8)),
        ([None, columns], (8,)),
        ([rows, None, columns], ()),
    ):

        def call(x, values, indices=indices):
            return torch.ops.aten.index_put_(x, indices, values, True)

        check_sum(rig, call, table, terms(rig, *shape, dtype=dtype))


DRAWS = (uniform, zipf, padded, even)
ON_A_CARD = [(draw, count) for draw in DRAWS for count in (700, 5001, 70_001, 600_011)]


@pytest.mark.parametrize(
    ("draw", "count"), ON_A_CARD if CARD else [(even, 400), (padded, 400), (zipf, 2100)]
)
def test_repeated_ids(one_rig, draw, count):
    """Runs shorter and longer than a chunk, sorted in one launch and in several."""
    values = terms(one_rig, count, 64)
    for size in (97, count + 1):
        ids = draw(count, size).to(one_rig.device)
        table = terms(one_rig, size, 64)
        check_sum(one_rig, lambda x, v: x.index_add_(0, ids, v), table, values, "sum_narrow")  # noqa: B023


@pytest.mark.backends("nvidia", "ascend", "cambricon")
@pytest.mark.parametrize("width", [264, 2056, 4099])
def test_long_runs_across_tile_edges(rig, width):
    lengths = torch.tensor([64, 1, 0, 140, 2])
    ids = torch.arange(5).repeat_interleave(lengths)[torch.randperm(207)].to(rig.device)
    table, values = terms(rig, 5, width), terms(rig, 207, width)
    check_sum(rig, lambda x, v: x.index_add(0, ids, v), table, values, "sum_table")


@pytest.mark.parametrize("dim", [0, 1])
def test_slabs_are_reused_to_the_last_ragged_one(rig, config_file, dim):
    table, src, index = terms(rig, 21, 19), terms(rig, 21, 19), rig.indices(19, 21, 19)
    kind = "slabs_inner" if dim else "slabs"
    configs = config_file({"indexing": {"slabs": {"config": {"SLAB_BYTES": 1024}}}})
    for method in (torch.scatter_add, torch.Tensor.scatter_add_):
        check_sum(rig, lambda x, v: method(x, dim, index, v), table, src, kind, configs=configs)  # noqa: B023


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int32, torch.int64, torch.float64], ids=str
)
def test_other_dtypes_keep_their_range(one_rig, dtype):
    table, source = one_rig.random(4, 8, dtype=dtype), one_rig.random(9, 8, dtype=dtype)
    index, alpha = one_rig.indices(4, 9), {torch.int64: 2**40 + 3, torch.float64: 0.1}.get(dtype, 3)
    for call in (
        lambda: table.index_add(0, index, source, alpha=alpha),
        lambda: table.index_put((index,), source, accumulate=True),
    ):
        tolerance = 1e-14 * dtype.is_floating_point
        torch.testing.assert_close(one_rig.run(call), call(), rtol=0, atol=tolerance)


def test_infinities_stay_in_their_rows_and_other_rows_keep_their_bits(rig):
    table, source = torch.full((4, 128), -0.0, dtype=BF16, device=rig.device), terms(rig, 3, 128)
    source[0], source[1, 0], table[3, 0] = torch.inf, torch.nan, 1
    index = torch.tensor([0, 2, 2], device=rig.device)
    result = rig.run(lambda: table.index_add(0, index, source))
    torch.testing.assert_close(result, table.index_add(0, index, source), equal_nan=True)
    assert_identical(result[1::2], table[1::2])


@pytest.mark.parametrize("padding_idx", [-1, 3])
@pytest.mark.parametrize("width", [3, 128])
def test_embedding_backward(rig, padding_idx, width):
    ids = rig.indices(5, 40, 2, dtype=torch.int32).clamp(max=3)
    grad = terms(rig, 40, 2, width)
    for size, ids_, grad_ in (
        (6, ids, grad),
        (6, ids.t(), grad.transpose(0, 1)),
        (20, ids[:3], grad[:1, :1, :1].expand(3, 2, width)),  # as out of a sum
    ):
        call = lambda grad: backward(grad, ids_, size, padding_idx, False)  # noqa: B023, E731
        assert_identical(rig.run(lambda: call(grad_)) + 0, precisely(call, grad_) + 0)  # noqa: B023


@pytest.mark.parametrize("dim", [0, 1])
def test_one_value_a_line_needs_no_sort(one_rig, dim):
    table, shape = terms(one_rig, 19, 21), (19, 1) if dim else (1, 21)
    index, src = one_rig.indices(19, *shape), terms(one_rig, *shape)
    check_sum(one_rig, lambda x, v: x.scatter_add(dim, index, v), table, src, "put_elements")


def test_a_task_that_takes_several_turns(one_rig, config_file):
    configs = config_file({"indexing": {"sum_table": {"config": {"TURNS": 3}}}})
    ids, table, values = one_rig.indices(99, 20), terms(one_rig, 99, 256), terms(one_rig, 20, 256)
    check_sum(
        one_rig, lambda x, v: x.index_add(0, ids, v), table, values, "sum_table", configs=configs
    )


@pytest.mark.backends("portable", "ascend")
@pytest.mark.parametrize("unroll", [1, 4])
@settings(max_examples=40 if CARD else 6)
@example(lengths=[8])
@example(lengths=[8, 16, 24, 1, 15, 1, 17, 6, 2])  # runs that start and end on a chunk's edge
@given(lengths=st.lists(st.sampled_from([0, 1, 7, 8, 9, 16, 17, 25]), min_size=1).filter(sum))
def test_runs_around_the_length_of_a_chunk(rig, config_file, unroll, lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(rig.device)
    table, values = terms(rig, len(lengths), 64), terms(rig, len(ids), 64)
    configs = config_file({"indexing": {"*": {"config": {"UNROLL": unroll}}}})
    check_sum(rig, lambda x, v: x.index_add(0, ids, v), table, values, configs=configs)


def alike(count, bound):
    return torch.full((count,), bound - 1)


def strided_ids(count, bound):
    return uniform(count, bound // 128) * 128


@pytest.mark.parametrize(
    ("draw", "count", "size"),
    [(draw, n, 151_936) for draw in (zipf, alike, strided_ids) for n in (33, 20_001, 2**17)]
    if CARD
    else [(zipf, 150, 300), (alike, 130, 9)],
)
def test_ids_that_are_grouped_on_the_chip(on_chip, planners, draw, count, size):
    """Few enough of a program's to be listed, and too many."""
    if not CARD:
        small = {"OWNER_BITS": tl.constexpr(2), "OWNERS": tl.constexpr(4), "WARPS": 2, "UNROLL": 2}
        planners.set(grouping, MIN_LIST=32, **small)
        planners.set(Device, onchip_bytes=8 * (size // 4 + 2 + 32 * (1 + (draw is zipf))))
    ids, values = draw(count, size).to(on_chip.device), terms(on_chip, count, 128)
    table, wrapped = terms(on_chip, size, 128), (ids - size * (ids % 2)).int()
    check_sum(on_chip, lambda x, v: x.index_put_((wrapped,), v, True), table, values)
    wild, padding = ids.clone(), int(ids[0])
    wild[1:3], ids[1:3] = torch.tensor([-1, 2**32 + 1]), padding
    expected = precisely(lambda grad: backward(grad, ids, size, padding, False), values)
    assert torch.equal(on_chip.run(lambda: backward(values, wild, size, padding, False)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [5001, 100_000, 200_000])
def test_sums_repeat_bit_for_bit(card, count):
    ids, grad = zipf(count, 32000).to(card.device), card.random(count, 256)
    first, *others = card.run(lambda: [backward(grad, ids, 32000, -1, False) for _ in range(20)])
    assert all(torch.equal(first, other) for other in others)


def test_scale_grad_by_freq_goes_native(one_rig):
    grad, ids = terms(one_rig, 9, 8, dtype=FP32), one_rig.indices(3, 9)
    with one_rig.use(), opreg.record() as log:
        result = backward(grad, ids, 3, -1, True)
    assert log.rows[0].reason == "scale_grad_by_freq is set"
    torch.testing.assert_close(result, backward(grad, ids, 3, -1, True))


def test_gradients_and_version_counters(one_rig):
    weight = terms(one_rig, 7, 16, dtype=FP32).requires_grad_()
    ids, slots = one_rig.indices(7, 2, 5), torch.randperm(10, device=one_rig.device)

    def gradient():
        tokens = F.embedding(ids, weight, padding_idx=2).flatten(0, 1)
        routed = tokens[slots // 2].index_copy(0, slots[:3], weight[:3])
        mixed = tokens.index_add(0, slots // 3, routed, alpha=2).index_select(0, slots // 2)
        wide = slots[:, None].expand(10, 16)
        mixed = mixed.scatter_add(0, wide // 2, routed).scatter(0, wide[:2], tokens[:2])
        return torch.autograd.grad(mixed, weight, tokens.detach())[0]

    assert torch.equal(one_rig.run(gradient), gradient())
    table = weight.detach().clone()
    one_rig.run(lambda: table.index_add_(0, ids[0], weight.detach()[:5]))
    assert table._version == 1


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_deterministic_mode_changes_the_plan(one_rig, dtype):
    rig, count = one_rig, 20_000 if CARD else 100
    table, src = rig.random(5, 8, dtype=dtype), rig.random(count, 8, dtype=dtype)
    index = rig.indices(5, count, 8)
    with rig.use(), opreg.record() as log:
        table.scatter_add(0, index, src)
        torch.use_deterministic_algorithms(True)
        results = [table.scatter_add(0, index, src) for _ in range(20 if CARD else 1)]
        rows = [table.index_add(0, index[:, 0], src) for _ in results]
    racing = "slabs" if dtype == BF16 else "atomic_elements"
    assert [row.shape_class for row in log.rows] == [racing, "sum_elements", "sum_narrow"]
    for result, row in zip(results, rows):
        assert_identical(result, results[0])
        assert_identical(row, rows[0])


def test_offsets_past_32_bits(rig):
    index = torch.tensor([2, 0, 2], device=rig.device)
    table, values = terms(rig, 3, 16), terms(rig, 3, 16)
    expected = precisely(lambda x, v: x.index_add(0, index, v), table, values)
    far_table, far_values = far_apart(table, 0), far_apart(values, 0)
    assert torch.equal(rig.run(lambda: table.index_add(0, index, far_values)), expected)
    assert torch.equal(rig.run(lambda: far_table.index_add_(0, index, values)), expected)
    each = index[:, None].repeat(1, 16)
    far_table.copy_(table)
    assert torch.equal(rig.run(lambda: far_table.scatter_add_(0, each, values)), expected)


def test_deterministic_writes_are_left_to_native(one_rig):
    table, index, source = one_rig.random(3, 8), one_rig.indices(3, 9), one_rig.random(9, 8)
    torch.use_deterministic_algorithms(True)
    for call in (
        lambda: table.index_copy(0, index, source),
        lambda: table.index_put((index,), source),
        lambda: table.scatter(0, index[:, None].expand(9, 8), source),
    ):
        with one_rig.use(), opreg.record() as log:
            result = call()
        assert all("deterministic" in row.reason for row in log.rows)
        assert log.rows
        assert_identical(result, call())
