"""Lookups and writes, against native. `test_indexing_sums.py` has the ops that add."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from index_checks import check_update, distinct, examples, shapes_for
from layouts import far_apart, strided
from rig import CARD, STANDARD_DTYPES, assert_identical, python

import opreg
from opreg.operators.index import moves

pytestmark = pytest.mark.only("indexing")


BF16 = torch.bfloat16
index_types = st.sampled_from([torch.int64, torch.int32])
# On a card each is a compile.
dtypes = st.sampled_from([BF16] if CARD else [torch.int8, BF16, torch.float32, torch.int64])


def reason_for(rig, call):
    """Why `call` goes native, as it must."""
    expected = call()
    with rig.use(), opreg.record() as log:
        assert_identical(call(), expected)
    assert log.rows[0].path == "native"
    return log.rows[0].reason


@examples
@given(data=st.data(), dtype=dtypes, index_type=index_types)
def test_index_select_of_any_layout(rig, data, dtype, index_type):
    shape = data.draw(shapes_for(rig, 4))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    table = data.draw(strided(rig.random(*shape, dtype=dtype)))
    count = data.draw(st.integers(1, 9))
    index = data.draw(strided(rig.indices(shape[dim], count, dtype=index_type)))
    result = rig.check(lambda: table.index_select(dim, index))
    out = data.draw(strided(torch.zeros_like(result), may_expand=False))
    check_update(rig, out, lambda out: torch.index_select(table, dim, index, out=out))


@st.composite
def subscripts(draw, rig, shape):
    """Index tensors that broadcast together, for some of the dims."""
    dims = draw(st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True))
    picked = draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=2))
    key = [slice(None)] * len(shape)
    for dim in dims:
        sizes = [draw(st.sampled_from([size, size, 1])) for size in picked]
        sizes = sizes[draw(st.integers(0, len(sizes) - 1)) :]
        index = rig.indices(2 * shape[dim], *sizes, dtype=draw(index_types)) - shape[dim]
        may_stride = len(dims) == 1 and (index.dim() == 1 or index.dtype == torch.int64)
        key[dim] = draw(strided(index)) if may_stride else index
    return tuple(key)


@examples
@given(data=st.data(), dtype=dtypes)
def test_subscripts_give_the_native_values_and_layout(rig, data, dtype):
    shape = data.draw(shapes_for(rig, 3))
    table = data.draw(strided(rig.random(*shape, dtype=dtype)))
    key = data.draw(subscripts(rig, shape))
    rig.check(lambda: table[key])


@examples
@given(data=st.data(), dtype=dtypes)
def test_assigning_to_subscripts(rig, data, dtype):
    shape = data.draw(shapes_for(rig, 3))
    table = data.draw(strided(rig.random(*shape, dtype=dtype), may_expand=False))
    key = data.draw(subscripts(rig, shape))
    # Repeated indices then write the same value, so that it does not matter which write is kept.
    values = data.draw(strided(rig.random(*shape, dtype=dtype)[key], may_expand=False))
    if data.draw(st.booleans()):
        values = rig.random(1, dtype=dtype)
    check_update(rig, table, lambda table: table.__setitem__(key, values))


@examples
@given(data=st.data(), dtype=dtypes)
def test_index_copy_of_any_layout(rig, data, dtype):
    shape = data.draw(shapes_for(rig, 4))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    table = data.draw(strided(rig.random(*shape, dtype=dtype), may_expand=False))
    sliced = list(shape)
    sliced[dim] = data.draw(st.integers(1, shape[dim]))
    index = data.draw(strided(distinct(rig, shape[dim], sliced[dim]), may_expand=False))
    source = data.draw(strided(rig.random(*sliced, dtype=dtype)))
    rig.check(lambda: table.index_copy(dim, index, source))
    check_update(rig, table, lambda table: table.index_copy_(dim, index, source))


@examples
@given(data=st.data(), dtype=dtypes, index_type=index_types)
def test_scatter_of_any_layout(rig, data, dtype, index_type):
    shape = data.draw(shapes_for(rig, 4))
    dim = data.draw(st.integers(0, len(shape) - 1))
    table = data.draw(strided(rig.random(*shape, dtype=dtype), may_expand=False))
    picked = [data.draw(st.just(size) | st.integers(1, size)) for size in shape]
    own = [size if d == dim or data.draw(st.booleans()) else 1 for d, size in enumerate(picked)]
    index = distinct(rig, shape[dim], *own, dim=dim).to(index_type)
    index = data.draw(strided(index, may_expand=False)).expand(picked)
    src = data.draw(strided(rig.random(*shape, dtype=dtype)) | st.just(-3))
    check_update(rig, table, lambda table: table.scatter_(dim, index, src))
    out = data.draw(strided(torch.zeros_like(table), may_expand=False))
    check_update(rig, out, lambda out: torch.scatter(table, dim, index, src, out=out))


@pytest.mark.backends("nvidia", "ascend")
@pytest.mark.parametrize("width", [8, 1032, 2055, 4104])
def test_rows_across_tile_edges(rig, width):
    table, source = rig.random(7, width, dtype=BF16), rig.random(3, width, dtype=BF16)
    index = distinct(rig, 7, 3)
    rig.check(lambda: table[index], "take_slices" if width % 8 or width == 8 else "take_rows")
    rig.check(lambda: table.index_copy(0, index, source), "put_rows")
    rig.check(lambda: table.t().index_select(1, index), "take_elements")
    each = distinct(rig, 7, 3, width, dim=0)
    rig.check(lambda: table.scatter(0, each, source), "put_elements")


@pytest.mark.parametrize("dtype", [*STANDARD_DTYPES, torch.complex64], ids=str)
def test_every_dtype_moves_bit_for_bit(one_rig, dtype):
    table, index = one_rig.random(5, 16, dtype=dtype), distinct(one_rig, 5, 3)
    one_rig.check(lambda: table[index])
    one_rig.check(lambda: table.scatter(1, index[None], True if dtype == torch.bool else 7))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((torch.int64, -(2**40) - 2**31), (torch.int64, 2**63 - 1), (torch.int64, 2**31)),
        *((torch.float64, 0.1), (torch.float32, -0.0), (BF16, 1.00390626), (BF16, -torch.inf)),
        *((torch.uint8, 255), (torch.bool, 2), (torch.float16, True), (torch.int32, 1.0)),
    ],
    ids=str,
)
def test_a_scattered_value_keeps_all_its_bits(one_rig, dtype, value):
    table, index = one_rig.random(3, 5, dtype=dtype), one_rig.indices(5, 3, 2)
    one_rig.check(lambda: table.scatter(1, index, value))


def test_zero_dims_and_an_empty_out(rig):
    one, other, zero = rig.random(), rig.random(), rig.indices(1)
    rig.check(lambda: one.index_select(0, zero))
    rig.check(lambda: one.index_copy(0, zero, other))
    rig.check(lambda: one.scatter(0, zero, other))
    half, twice = one.to(BF16), one.to(BF16) * 2
    assert rig.run(lambda: half.index_add(0, zero, half)) == twice
    table, index = rig.random(5, 8), rig.indices(5, 3)
    rig.check(lambda: table.index_select(1, zero))
    rig.check(lambda: torch.index_select(table, 0, index, out=table.new_empty(0)))
    rig.check(lambda: torch.ops.aten.index(table, [index], out=table.new_empty(0)))


def test_channels_last_stays(rig):
    images = rig.random(4, 8, 3, 5).contiguous(memory_format=torch.channels_last)
    index = rig.indices(4, 2)
    assert rig.check(lambda: images[index]).is_contiguous(memory_format=torch.channels_last)


def test_embedding_reaches_index_select(rig):
    weight, ids = rig.random(9, 16), rig.indices(9, 2, 3)
    rig.check(lambda: F.embedding(ids, weight), include=["embedding"])


def test_one_plan_is_not_reused_for_another_call(one_rig):
    memory, index = one_rig.random(2, 129, dtype=BF16), one_rig.indices(8, 8)
    square = memory[0, :64].view(8, 8)
    tables = [square, square.t(), memory[1, :64].view(8, 8), memory[0, :128:2].view(8, 8)]

    def calls():
        selected = [table.index_select(dim, index) for table in tables for dim in (0, 1)]
        return torch.stack(selected + [square.scatter(1, index[None], v) for v in (0.0, -0.0, 2)])

    one_rig.check(calls)


def test_offsets_past_32_bits(rig):
    table = far_apart(rig.random(3, 16, dtype=torch.int8), 0)
    index, source = torch.tensor([2, 0], device=rig.device), rig.random(2, 16, dtype=torch.int8)
    rig.check(lambda: table.index_select(0, index))
    rig.check(lambda: table[index, index])
    expected = table.index_copy(0, index, source)
    assert torch.equal(rig.run(lambda: table.index_copy_(0, index, source)), expected)


def test_what_goes_native_says_why(one_rig):
    rig = one_rig
    table, index = rig.random(6, 8), distinct(rig, 6, 3)
    assert "neither int64" in reason_for(rig, lambda: table[table[:, 0] > 0])
    assert "nothing is indexed" in reason_for(rig, lambda: table[index[:0]])
    assert "nothing is indexed" in reason_for(rig, lambda: table.index_add(0, index[:0], table[:0]))
    assert "scalar" in reason_for(rig, lambda: table.int().scatter(0, index[None], 2.5))
    assert "layout" in reason_for(rig, lambda: table[index.int().expand(2, 3)])
    deep = rig.random(*[3] * 6)[:2, :2, :2, :2, :2, :2]
    assert "dims are left" in reason_for(rig, lambda: deep.index_select(0, index[:2] % 2))


def test_overlap_is_refused_as_natively(one_rig):
    table, index = one_rig.random(6, 8), distinct(one_rig, 6, 3)
    one_rig.check_error(lambda: table.index_copy_(0, index, table[:3]))
    one_rig.check_error(lambda: table.index_add_(0, index, table[3:]))
    one_rig.check_error(lambda: table.index_put_((index,), table[:3], accumulate=True))
    one_rig.check_error(lambda: torch.index_select(table, 0, index, out=table[:3]))
    one_rig.check_error(lambda: table[:1].expand(6, 8).scatter_(0, index[None], 1.0))


def test_bad_arguments_raise_natively(one_rig):
    table, index, source = one_rig.random(6, 8), one_rig.indices(6, 3), one_rig.random(3, 8)
    for call in (
        lambda: table.index_select(2, index),
        lambda: table.index_select(0, index[None]),
        lambda: table[index, index[:2]],
        lambda: table.index_copy(0, index.int(), source),
        lambda: table.index_copy(0, index, source.half()),
        lambda: table.index_add(0, index, source[:, :4]),
        lambda: table.long().index_add(0, index, source.long(), alpha=2.0**70),
        lambda: table.index_put((index,), source[:2]),
        lambda: table.scatter_add(0, index, source),
        lambda: table.scatter(1, index[:, None].expand(3, 9), source),
        lambda: table.to(torch.int8).scatter(0, index[None], 300),
    ):
        one_rig.check_error(call)


BAD_INDEX_CALLS = {
    "index_select": "table.index_select(0, index)",
    "index": "table[index]",
    "two indices": "table[index * 0, index]",
    "index_put": "table.index_put_((index,), source)",
    "accumulate": "table.index_put_((index,), source, accumulate=True)",
    "index_copy": "table.index_copy_(0, index, source)",
    "index_add": "table.index_add_(0, index, source)",
    "scatter": "table.scatter_(1, index[None], source)",
    "scatter_add": "table.scatter_add_(1, index[None], source)",
}


@pytest.mark.skipif(CARD is not None, reason="a failed assertion ends a card's context")
@pytest.mark.parametrize("name", BAD_INDEX_CALLS)
def test_a_bad_index_raises_and_touches_no_neighbour(rig, name):
    wraps = name in ("index", "two indices", "index_put", "accumulate")
    for bad in (8, -9 if wraps else -1, 2**32):
        memory = torch.zeros(24, 8, dtype=BF16)
        names = {"table": memory[8:16], "index": torch.tensor([1, bad])}
        names["source"] = torch.ones(2, 8, dtype=BF16)
        rig.check_error(lambda: eval(BAD_INDEX_CALLS[name], names))  # noqa: B023
        assert not memory[:8].any()
        assert not memory[16:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["index", "index_copy", "index_add"])
def test_a_bad_index_fails_an_assertion_on_the_card(card, name):
    done = python(f"""
        import torch, opreg
        opreg.enable(force=True, include=["indexing"])
        table = torch.zeros(8, 8, dtype=torch.bfloat16, device="{card.device}")
        index, source = torch.tensor([1, 8], device=table.device), table[:2].clone()
        ({BAD_INDEX_CALLS[name]}).cpu()
    """)
    assert done.returncode != 0
    assert "Assertion `index out of bounds`" in done.stdout + done.stderr


def test_slices_that_are_replaced_are_not_copied_first(one_rig, planners):
    rig, moved = one_rig, planners.watch(moves, "move")
    planners.set(moves, MARKED_BYTES=0)
    table, values = rig.random(3, 13, 67), rig.random(3, 5, 67)
    ids = torch.randperm(13, device=rig.device)[:5]
    rig.check(lambda: table.index_copy(1, ids, values))
    rig.check(lambda: table.scatter(1, ids[:, None].expand(3, 5, 67), 2.5))
    rig.check(lambda: table.scatter(1, ids[:, None].expand(3, 5, 66), values))  # not whole slices
    assert sum(args[1] is moves.KEEP for args in moved) == 2


def test_rows_that_are_taken_often_are_read_in_strips(one_rig, planners):
    planners.set(moves, CACHED_BYTES=2**13)
    table, ids = one_rig.random(9, 604), one_rig.indices(9, 77)
    one_rig.check(lambda: table[ids])
