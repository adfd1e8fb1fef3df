"""The ops that work on rows, against PyTorch in fp64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import far_apart, shapes, strided, twin, whole_storage
from rig import CARD, assert_identical
from row_checks import assert_close, check, widened

from opreg.blocks.rows import rowwise

FAMILIES = ("reduce", "softmax", "norm", "norm_backward", "cumsum", "topk")
pytestmark = pytest.mark.only(*FAMILIES)

aten = torch.ops.aten
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
NAN, INF = float("nan"), float("inf")
some = settings(max_examples=25 if CARD else 12)


def check_topk(rig, x, k, dim=-1, largest=True, **options):
    values, indices = rig.run(lambda: x.topk(k, dim, largest), **options)
    native = x.topk(k, dim, largest)
    # From the CPU, as CUDA's order depends on k where a NaN has its sign bit set.
    expected = x.cpu().topk(k, dim, largest).values
    torch.testing.assert_close(values.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert (values.stride(), indices.stride()) == (native.values.stride(), native.indices.stride())
    torch.testing.assert_close(x.gather(dim, indices), values, rtol=0, atol=0, equal_nan=True)
    assert (indices.sort(dim).values.diff(dim=dim) > 0).all(), "an index appears twice"


def backward_of(name):
    return lambda grad, x, dim: getattr(aten, f"_{name}_backward_data")(grad, x, dim, x.dtype)


ALONG_A_DIM = [torch.sum, torch.mean, torch.amax, torch.amin, torch.argmax, torch.argmin]
ALONG_A_DIM += [torch.softmax, torch.log_softmax, torch.cumsum]


@pytest.fixture
def small_tiles(config_file):
    """Tiles of 256 elements, so that a few thousand make many tiles and parts."""

    def write(patience):
        config = {"BLOCK": 256, "WIDTH": 32, "TASKS_PER_CORE": 64, "num_warps": 2}
        classes = ("short", "medium", "long", "outer_short", "outer", "narrow")

        def table(**more):
            inner = {"WIDTH": 256, **more}
            return {c: {"config": config | (more if "outer" in c else inner)} for c in classes}

        ops = {name: table(patience=patience) for name in ("softmax", "norm", "cumsum")}
        return config_file(ops | {"reduce": table()}, f"patience-{patience}.yaml")

    return write


@some
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from([FP32, BF16]))
def test_any_dim_and_layout(rig, data, shape, dtype):
    x = data.draw(strided(rig.random(*shape, dtype=dtype)))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    check(rig, data.draw(st.sampled_from(ALONG_A_DIM)), x, dim)


@some
@given(data=st.data(), shape=shapes(), keepdim=st.booleans())
def test_several_dims_and_all(rig, data, shape, keepdim):
    x = data.draw(strided(rig.random(*shape)))
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True))
    function = data.draw(st.sampled_from(ALONG_A_DIM[:6]))
    check(rig, function, x, None if function in ALONG_A_DIM[4:] else dims, keepdim)


@some
@given(data=st.data(), shape=shapes(), name=st.sampled_from(["softmax", "log_softmax"]))
def test_backward_in_any_layout(rig, data, shape, name):
    dim = data.draw(st.integers(0, len(shape) - 1))
    grad = data.draw(strided(rig.random(*shape)))
    output = data.draw(strided(rig.random(*shape) - 1))
    check(rig, backward_of(name), grad, output, dim)


@some
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from([FP32, BF16, FP16, torch.int8]))
def test_topk_in_any_layout(rig, data, shape, dtype):
    x = data.draw(strided(rig.random(*shape, dtype=dtype)))
    dim = data.draw(st.integers(0, len(shape) - 1))
    check_topk(rig, x, data.draw(st.integers(1, shape[dim])), dim, data.draw(st.booleans()))


# Shape, dim and offset: aligned, a tile and one element, off the 16-byte grid, and across memory.
LONG_ROWS = [
    ((2, 2048), 1, 0),
    ((2, 257), 1, 0),
    ((2, 511), 1, 0),
    ((2, 643), 1, 3),
    ((20, 40), 0, 0),
]


@pytest.mark.parametrize(("shape", "dim", "offset"), LONG_ROWS)
def test_reductions_of_rows_in_parts(rig, small_tiles, shape, dim, offset):
    x = rig.random(offset + shape[0] * shape[1], dtype=BF16)[offset:].view(shape)
    for function in (torch.mean, torch.amin, torch.argmax):
        check(rig, function, x, dim, configs=small_tiles(0))


@pytest.mark.parametrize("patience", [0, 2])
@pytest.mark.parametrize(("shape", "dim", "offset"), LONG_ROWS[1:])
def test_rewriting_rows_in_parts(one_rig, small_tiles, shape, dim, offset, patience):
    """The interpreter runs one program at a time, so there each runs out of patience."""
    x = one_rig.random(offset + shape[0] * shape[1])[offset:].view(shape)
    verify = partial(check, one_rig, configs=small_tiles(patience))
    verify(torch.softmax, x * 9, dim)
    verify(torch.cumsum, x, dim)
    verify(backward_of("log_softmax"), x, x.log_softmax(dim), dim)
    rows = (x + 50).movedim(dim, -1)
    verify(torch.native_layer_norm, rows, rows.shape[-1:], *one_rig.random(2, shape[dim]), 1e-5)


@pytest.mark.parametrize("length", [201, 519])
def test_the_ends_of_rows_at_every_distance_from_a_vector(one_rig, small_tiles, planners, length):
    launched = planners.watch(rowwise, "task_launch")
    x = one_rig.random(8, length, dtype=BF16)
    check(one_rig, torch.softmax, x, 1, configs=small_tiles(1))
    assert launched[0][6]["ENDS_APART"]


@pytest.mark.parametrize("function", [torch.log_softmax, torch.cumsum])
def test_a_large_result_lends_its_first_rows_as_scratch(one_rig, small_tiles, planners, function):
    planners.set(rowwise, BORROW_ROWS=3, BORROW_BYTES=0)
    launched = planners.watch(rowwise, "task_launch")
    check(one_rig, function, one_rig.random(3, 515), 1, configs=small_tiles(1))
    assert [args[6]["PHASE"] for args in launched] == ["shared", "alone"]


@pytest.mark.gpu
def test_a_training_step_over_a_vocabulary_needs_no_scratch(card):
    x = card.random(1100, 128256)
    runtime = torch.get_device_module(card.device)

    def peak(call):
        runtime.reset_peak_memory_stats()
        call()
        return runtime.max_memory_allocated()

    for call in (lambda: x.log_softmax(1), lambda: backward_of("log_softmax")(x, x, 1)):
        assert card.run(partial(peak, call)) <= peak(call)
    torch.testing.assert_close(card.run(lambda: x.log_softmax(1)), x.log_softmax(1))


def test_rows_longer_than_65536_with_the_shipped_configs(rig):
    x = rig.random(1 + bool(CARD), 66001)
    for function in (torch.log_softmax, torch.argmin):
        check(rig, function, x, -1, shape_class="long")


def special_rows(rig, length):
    x = rig.random(9, length)
    x[0] = -INF
    x[1, :-1] = -INF
    x[2, [length // 2, -1]] = NAN
    x[3, 1] = INF
    x[4] = -x[4].abs() - 100  # a padding lane must not win
    x[5] = 7
    x[6] = -0.0
    x[6, 2] = 0.0
    x[7, [0, -1]] = torch.tensor([-INF, -NAN], device=x.device)
    x[8] = NAN
    return x


@pytest.mark.parametrize(("length", "patience"), [(5, 0), (130, 0), (40, 1)])
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_infinities_and_ties(one_rig, small_tiles, length, patience):
    x = special_rows(one_rig, length)
    if length > 5:  # across memory, so that each tile takes a part of every row
        x = x.t().contiguous().t()
    for function in ALONG_A_DIM[6:] if patience else ALONG_A_DIM[1:]:
        check(one_rig, function, x, 1, configs=small_tiles(patience))


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, FP64])
@pytest.mark.parametrize(("length", "k"), [(9, 9), (100, 40), (1501, 5)])
def test_topk_of_special_values(one_rig, length, k, dtype):
    for largest in (True, False):
        check_topk(one_rig, special_rows(one_rig, length).to(dtype), k, largest=largest)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_the_ends_of_an_integer_range(one_rig, dtype):
    x = one_rig.random(3, 1501, dtype=dtype)
    x[0], x[1] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    for function in ALONG_A_DIM[2:6]:
        check(one_rig, function, x, 1)
    for rows in (x, x[:, :11]):
        check_topk(one_rig, rows, 7)
        check_topk(one_rig, rows, 7, largest=False)


@pytest.mark.parametrize(
    ("shape", "k", "dim"),
    [
        ((2, 50257), 50, 1),
        ((2, 32000), 256, 1),
        ((2, 2, 2049), 1, 2),
        ((1100, 3), 9, 0),
        ((2, 200), 200, 1),
    ],
)
def test_topk_of_long_rows(one_rig, shape, k, dim):
    x = one_rig.random(*shape, dtype=BF16)
    check_topk(one_rig, x, k, dim)
    check_topk(one_rig, x.float().sort(dim).values[..., 1:], k - (k == 200), dim, largest=False)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        *((torch.bool, None), (torch.int8, None), (torch.int64, None), (torch.int64, torch.int16)),
        *((torch.int16, FP32), (BF16, FP32), (FP32, FP16), (FP32, FP64), (FP64, FP32)),
    ],
)
def test_dtype_rules(one_rig, source, dtype):
    x = one_rig.random(5, 33, dtype=source)
    terms = x.to(dtype or torch.int64)
    for function in (torch.sum, torch.cumsum):
        call = partial(function, x, 1, dtype=dtype)
        assert_close(one_rig.run(call), call(), function(widened(terms), 1))


def test_any_byte_but_zero_is_one_true(one_rig):
    x = torch.tensor([[2, 0, 3]], dtype=torch.uint8, device=one_rig.device).view(torch.bool)
    assert one_rig.run(lambda: x.sum(1)).tolist() == [2]
    assert one_rig.run(lambda: x.cumsum(1)).tolist() == [[1, 1, 2]]


def test_halves_accumulate_in_fp32(rig):
    ones = torch.ones(2, 1024, dtype=BF16, device=rig.device)
    assert rig.run(lambda: ones.sum(1)).tolist() == [1024] * 2
    assert rig.run(lambda: ones.cumsum(1))[:, -1].tolist() == [1024] * 2
    large = torch.full((99, 8), 60000, dtype=FP16, device=rig.device)
    assert rig.run(lambda: large.mean(0)).tolist() == [60000] * 8


def test_zero_dims_and_empty_inputs(one_rig):
    for function in ALONG_A_DIM:
        check(one_rig, function, one_rig.random(), 0)
        call = partial(function, one_rig.random(0, 3), 1)
        with one_rig.use():
            result = call()
        assert_identical(result, call())
    one_rig.check_error(lambda: one_rig.random(0, 3).amax(0))
    one_rig.check_error(lambda: one_rig.random(2, 3).sum([1, -1]))
    one_rig.check_error(lambda: one_rig.random(2, 3).topk(4))


@pytest.mark.parametrize("function", ALONG_A_DIM[::2])
def test_out_is_resized_or_written_between_its_neighbours(rig, function):
    x = rig.random(3, 2, 131)
    native = function(x, 2)
    resized = native.new_empty(0)
    rig.run(lambda: function(x, 2, out=resized))
    assert_close(resized, native, function(x.double(), 2))
    for step in (1, 2):
        padded = native.new_full((*native.shape[:-1], native.shape[-1] * step + 8), 77)
        out = padded[..., :-8:step]
        expected = twin(out).copy_(resized)
        rig.run(partial(function, x, 2, out=out))
        torch.testing.assert_close(
            whole_storage(out), whole_storage(expected), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_past_32_bits(rig, dim):
    x = far_apart(rig.random(5, 40, dtype=BF16), dim)
    for function in (torch.sum, torch.argmax, torch.softmax, torch.cumsum):
        check(rig, function, x, 1)
    check_topk(rig, x, 3)
    if not rig.has_own_kernels:
        check_topk(rig, x, 35)


def test_a_huge_stride_that_is_never_taken(one_rig):
    x = one_rig.random(8).as_strided((1, 8), (2**31 + 8, 1))
    for dim in (0, 1):
        check(one_rig, torch.cumsum, x, dim)
        check_topk(one_rig, x, 1, dim)


def test_a_cached_plan_is_not_reused_for_another_call(one_rig):
    memory = one_rig.random(200 * 200 + 1)
    x = memory[:-1].view(200, 200)
    for each in (x, x.t(), memory[1:].view(200, 200)):
        for dim in (0, 1):
            check(one_rig, torch.sum, each, dim)
    for eps in (1e-5, 0.5):
        check(one_rig, torch.native_layer_norm, x[:3], [200], None, None, eps)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(0) * x.detach(),
        lambda x: x.log_softmax(1),  # its gradient is expanded from one number
        lambda x: x.cumsum(1).square() + x.amax(0) + x.mean(1, True),
        lambda x: x.topk(3).values.square(),
    ],
)
def test_gradients(one_rig, function):
    x = one_rig.random(6, 20).requires_grad_()
    check(one_rig, lambda x: torch.autograd.grad(function(x).sum(), x), x)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [torch.softmax, torch.cumsum, torch.sum])
def test_results_repeat_whoever_works_out_a_summary(card, config_file, function):
    x, results = card.random(600, 100003), []
    for patience in (1, 1, 3, 1024):
        table = {"long": {"config": {"patience": patience}}}
        configs = config_file({"softmax": table, "cumsum": table}, f"{patience}.yaml")
        results.append(check(card, function, x, 1, configs=configs))
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("length", [1000, 50257])
def test_half_to_float(card, name, length):
    x, grad = card.random(5, length, dtype=FP16).requires_grad_(), card.random(5, length)

    def both(x):
        output = getattr(torch, name)(x, 1, torch.promote_types(x.dtype, FP32))
        return output.detach(), *torch.autograd.grad(output, x, grad.to(output.dtype))

    check(card, both, x)
