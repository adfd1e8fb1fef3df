import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import far_apart, shapes, sizes, strided, twin, whole_storage
from rig import CARD, COMPLEX_DTYPES, STANDARD_DTYPES, assert_identical, error_of, python

import opreg
from opreg.blocks import picking
from opreg.operators.move.gather import planner

pytestmark = pytest.mark.only("gather")


@pytest.mark.backends("nvidia", "ascend", "cambricon")
@given(data=st.data())
def test_any_layout(rig, data):
    shape = data.draw(shapes(max_rank=5))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    picked = [data.draw(st.just(size) | st.integers(1, size)) for size in shape]
    picked[dim] = data.draw(sizes)
    dtype = data.draw(st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.cdouble]))
    index_dtype = data.draw(st.sampled_from([torch.int64, torch.int32]))
    x = data.draw(strided(rig.random(*shape, dtype=dtype)))
    index = data.draw(strided(rig.indices(shape[dim], *picked, dtype=index_dtype)))
    if data.draw(st.booleans()):
        rig.check(lambda: torch.gather(x, dim, index))
    else:
        ours = data.draw(strided(rig.random(*picked, dtype=dtype), may_expand=False))
        native = torch.gather(x, dim, index, out=twin(ours))
        assert rig.run(lambda: torch.gather(x, dim, index, out=ours)) is ours
        assert_identical(whole_storage(ours), whole_storage(native))


@pytest.mark.parametrize("dtype", STANDARD_DTYPES + COMPLEX_DTYPES, ids=str)
def test_every_dtype(rig, dtype):
    x, index = rig.random(3, 9, 32, dtype=dtype), rig.indices(9, 3, 5, 32)
    rig.check(lambda: torch.gather(x, 1, index))
    rig.check(lambda: torch.gather(x, 1, index[..., :1].expand(3, 5, 32)), "expanded")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.uint64], ids=str)
def test_rare_dtypes_work_exactly_where_native_has_them(rig, dtype):
    x, index = rig.random(4, 32, dtype=torch.int8).view(dtype), rig.indices(4, 2, 3)
    try:
        torch.gather(x, 0, index)
    except NotImplementedError:
        rig.check_error(lambda: torch.gather(x, 0, index))
    else:
        rig.check(lambda: torch.gather(x, 0, index))


# Input shape, dim, index shape and whether the input's last two dims are transposed. Each has a
# twin with odd sizes, where no access is aligned and every last tile is ragged.
DENSE = {
    "inner_2k": [((160, 256), 1, (160, 416), False), ((3, 61, 251), 2, (3, 59, 401), False)],
    "outer_2k": [((256, 160), 0, (416, 160), False), ((3, 251, 61), 1, (3, 401, 59), True)],
    "transposed_2k": [((160, 256), 1, (160, 416), True), ((3, 61, 251), 2, (3, 59, 401), True)],
}


every_layout = pytest.mark.parametrize(
    ("shape_class", "odd"), [(name, odd) for name in DENSE for odd in (0, 1)]
)


def check_dense(rig, config_file, shape_class, odd, dtype, **settings):
    shape, dim, picked, transposed = DENSE[shape_class][odd]
    x = rig.random(*shape, dtype=dtype)
    x = x.mT.contiguous().mT if transposed else x
    index = rig.indices(shape[dim], *picked, dtype=torch.int32 if odd else torch.int64)
    config = {"BLOCK": 8192, "num_warps": 32, **settings}
    configs = config_file({"gather": {shape_class: {"config": config}}})
    rig.check(lambda: torch.gather(x, dim, index), shape_class, configs=configs)


@every_layout
def test_dense_picks_in_strips(one_rig, config_file, shape_class, odd):
    check_dense(one_rig, config_file, shape_class, odd, torch.bfloat16, method="strips", STRIP=16)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.int64], ids=str)
@every_layout
def test_dense_picks_from_staged_lines(on_chip, config_file, shape_class, odd, dtype):
    staged = {"method": "staged", "STAGED_BYTES": 8192 * min(2, dtype.itemsize)}
    check_dense(on_chip, config_file, shape_class, odd, dtype, **staged)


@pytest.mark.parametrize(
    ("layout", "line"), [("inner", 2**17 + 1), ("outer", 2**14), ("transposed", 2**16 - 1)]
)
def test_lines_that_are_staged_in_part(on_chip, config_file, planners, layout, line):
    staged = {"method": "staged", "STAGED_BYTES": 2**18, "BLOCK": 8192, "num_warps": 32}
    plans = planners.watch(planner, "pick_launch")
    configs = config_file({"gather": {"*": {"config": staged}}})
    check_lines(on_chip, layout, line if CARD else line // 8, configs=configs)
    assert picking.pick_launch(*plans[0]).constants["SPILLS"]
    assert plans[0][-1], "nothing was staged"


@pytest.mark.parametrize("line", [1000, 1800, 4096, 5001, 16384, 20000, 40000, 70000])
@pytest.mark.parametrize("layout", ["inner", "outer", "transposed"])
@pytest.mark.backends("nvidia")
def test_every_line_length_with_its_shipped_config(rig, layout, line):
    check_lines(rig, layout, line)


@pytest.mark.parametrize("line", [1000, 16384, 20000])
@pytest.mark.backends("ascend", "cambricon")
def test_lines_up_to_and_past_a_cores_buffer(rig, line):
    check_lines(rig, "inner", line)


def check_lines(rig, layout, line, **options):
    lines = max(8, 2**17 // line)
    x, index = (
        rig.random(lines, line, dtype=torch.bfloat16),
        rig.indices(line, lines, line * 5 // 8),
    )
    if layout != "inner":
        x = x.t().contiguous().t()
    if layout == "outer":
        x, index = x.t(), index.t().contiguous()
    rig.check(lambda: torch.gather(x, 0 if layout == "outer" else 1, index), **options)


def test_dense_picks_into_a_slice(rig):
    x, index = rig.random(40, 2048), rig.indices(2048, 40, 1700)
    ours = rig.random(42, 1800)[1:41, 4:1704]
    native = torch.gather(x, 1, index, out=twin(ours))
    rig.run(lambda: torch.gather(x, 1, index, out=ours))
    assert_identical(whole_storage(ours), whole_storage(native))


def test_one_table_and_many_picks(rig):
    table, index = rig.random(3000), rig.indices(3000, 70_001)
    rig.check(lambda: torch.gather(table, 0, index))


@pytest.mark.parametrize(("x", "index"), [((), ()), ((), (3,)), ((4,), ()), ((4, 3), (0, 3))])
def test_scalars_and_empties(rig, x, index):
    x, index = rig.random(*x), rig.indices(1, *index)
    rig.check(lambda: torch.gather(x, 0, index))


@pytest.mark.parametrize("far", ["input", "index", "out"])
@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_past_int32_on_a_small_view(rig, far, dim):
    x, index = rig.random(4, 4, dtype=torch.int8), rig.indices(4, 4, 4, dtype=torch.int32)
    index[-1, -1] = 3
    expected = torch.gather(x, dim, index)
    tensors = {"input": x, "index": index, "out": torch.empty_like(x)}
    tensors[far] = far_apart(tensors[far], 0)
    assert torch.equal(rig.run(lambda: torch.gather(dim=dim, **tensors)), expected)


@pytest.mark.parametrize("dim", [0, 1])
def test_dense_picks_from_a_view_past_int32(rig, dim):
    x, index = rig.random(272, 272, dtype=torch.int8), rig.indices(272, 272, 272)
    far = far_apart(x, 0)
    assert torch.equal(rig.run(lambda: torch.gather(far, dim, index)), torch.gather(x, dim, index))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["expanded", "inner", "outer"])
def test_more_than_int32_elements(card, layout):
    rows, width = 2**19 + 3, 4096
    x = torch.randint(-128, 128, (rows, width), dtype=torch.int8, device=card.device)
    if layout == "expanded":
        dim, index = 0, card.indices(rows, rows, 1).expand(rows, width)
    else:
        dim = int(layout == "inner")
        index = card.indices(x.shape[dim], 1, width).expand(rows, width)
    assert torch.equal(card.run(lambda: torch.gather(x, dim, index)), torch.gather(x, dim, index))


@pytest.mark.parametrize("shape", [(6, 9), (130, 140)])
@pytest.mark.parametrize("dim", [0, 1])
def test_negative_indices_wrap_on_request(rig, dim, shape):
    x = rig.random(*shape).requires_grad_()
    index = rig.indices(2 * shape[dim], *shape) - shape[dim]
    result = rig.run(lambda: opreg.gather(x, dim, index, negative_indices=True))
    expected = torch.gather(x, dim, index % shape[dim])
    assert_identical(result, expected)
    grad = torch.randn_like(result)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (result, expected)))


# The last would be 1 if it were cut to 32 bits, and is far outside any allocation.
BAD_INDICES = [(-1, False), (300, False), (-301, True), (300, True), (2**40 + 1, False)]


@pytest.mark.parametrize("rows", [2, 300])
@pytest.mark.parametrize(("bad", "wraps"), BAD_INDICES)
def test_an_index_out_of_range_raises_in_simulation(bad, wraps, rows):
    x, index = torch.randn(300, 300), torch.randint(300, (rows, 300))
    index[-1, -1] = bad
    for dim in (0, 1):
        with opreg.use(simulate=True), opreg.record() as log:
            error = error_of(lambda dim=dim: opreg.gather(x, dim, index, negative_indices=wraps))
        assert type(error) is RuntimeError
        assert "out of bounds" in str(error)
        assert log.rows[0].reason == "gather: index out of bounds"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bad", "rows", "dim"), [(-1, 2, 1), (4096, 64, 1), (2**40 + 1, 64, 1), (2**40 + 1, 4096, 0)]
)
def test_an_index_out_of_range_asserts_on_the_card(card, bad, rows, dim):
    result = python(f"""
        import torch, opreg
        opreg.enable(force=True)
        x = torch.randn(4096, 4096, device="{card.device}")
        index = torch.randint(4096, ({rows}, 4096), device=x.device)
        index[-1, -1] = {bad}
        torch.gather(x, {dim}, index).cpu()
    """)
    assert "gather: index out of bounds" in result.stderr + result.stdout
    assert "device-side assert triggered" in result.stderr


def test_invalid_calls_raise_as_native(rig):
    x, index = rig.random(3, 4), rig.indices(3, 3, 4)
    for call in [
        lambda: torch.gather(x, 2, index),
        lambda: torch.gather(x, 0, index[0]),
        lambda: torch.gather(x, 0, index.short()),
        lambda: torch.gather(x[:, :2], 0, index),
        lambda: torch.gather(x, 0, index, out=torch.empty_like(index)),
        lambda: torch.gather(x, 0, index, out=x),
        lambda: torch.gather(x, 0, index, out=rig.random(1, 4).expand(3, 4)),
    ]:
        rig.check_error(call)


@pytest.mark.parametrize("function", [torch.gather, opreg.gather], ids=["patched", "direct"])
def test_gradients(rig, function):
    x, index = rig.random(3, 4, dtype=torch.float64).requires_grad_(), rig.indices(4, 2, 5)
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert rig.run(lambda: torch.autograd.gradcheck(function, (x, 1, index), **options))
    assert rig.run(lambda: torch.autograd.gradgradcheck(function, (x, 1, index), **options))


def test_sparse_grad(rig):
    x, index = rig.random(3, 4).requires_grad_(), rig.indices(4, 3, 2)
    rig.run(lambda: torch.gather(x, 1, index, sparse_grad=True)).sum().backward()
    assert x.grad.is_sparse
    assert x.grad.to_dense().sum() == 6


def test_serves_the_backward_of_scatter_add_with_a_stride_0_gradient(rig):
    source, index = rig.random(3, 4).requires_grad_(), rig.indices(5, 3, 4)
    total = rig.random(5, 4).scatter_add(0, index, source).sum()
    rig.run(total.backward)
    assert torch.equal(source.grad, torch.ones_like(source))
