from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import far_apart, shapes, sizes, strided, twin, whole_storage
from rig import COMPLEX_DTYPES, STANDARD_DTYPES, assert_identical, assert_kernels_ran

import opreg

pytestmark = pytest.mark.only("cat")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check_with_and_without_out(rig, data, tensors, dim):
    result = rig.check(lambda: torch.cat(tensors, dim))
    if data.draw(st.booleans()):
        ours = data.draw(strided(torch.ones_like(result), may_expand=False))
        native = twin(ours).copy_(result)
        assert rig.run(lambda: torch.cat(tensors, dim, out=ours)) is ours
        assert_identical(whole_storage(ours), whole_storage(native))


@pytest.mark.backends("nvidia", "ascend", "cambricon")
@given(data=st.data())
def test_any_layout(rig, data):
    shape = data.draw(shapes())
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    dtypes = data.draw(
        st.sampled_from([[BF16], [FP32], [torch.int8], [torch.cdouble], [BF16, FP32]])
    )
    tensors = []
    for i in range(data.draw(st.sampled_from([1, 2, 2, 3, 5, 8, 9, 13]))):
        shape[dim] = data.draw(sizes | st.just(0) if i else sizes)
        tensors.append(data.draw(strided(rig.random(*shape, dtype=dtypes[i % len(dtypes)]))))
    check_with_and_without_out(rig, data, tensors, dim)


@pytest.mark.backends("nvidia", "ascend")
@settings(max_examples=25)
@given(data=st.data())
def test_any_mix_of_transposed_inputs(rig, data):
    side = st.sampled_from([16, 24, 33, 64, 136])
    shape = [*data.draw(st.lists(st.integers(1, 3), max_size=1)), data.draw(side), data.draw(side)]
    dim = data.draw(st.integers(0, len(shape) - 1))
    dtypes = data.draw(st.sampled_from([[BF16], [FP32], [torch.int8], [FP16, FP32]]))
    tensors = []
    for i in range(data.draw(st.sampled_from([1, 2, 3, 10]))):
        shape[dim] = data.draw(side if dim >= len(shape) - 2 else st.integers(1, 2))
        tensor = rig.random(*shape, dtype=dtypes[i % len(dtypes)])
        tensors.append(tensor if i and data.draw(st.booleans()) else tensor.mT.contiguous().mT)
    check_with_and_without_out(rig, data, tensors, dim)


CLASSES = {
    "aligned": lambda r: [r(70, 512), r(33, 512), r(1, 512)],
    "unaligned": lambda r: [r(70, 511), r(33, 511), r(1, 511)],
    "converted": lambda r: [r(70, 512, dtype=BF16), r(33, 512)],
    "many": lambda r: [r(n, 512) for n in range(1, 15)],
    "many_strided": lambda r: [r(n + 1, 1024)[:, 512:] for n in range(1, 15)],
    "many_unaligned": lambda r: [r(n, 511) for n in range(1, 15)],
    "many_converted": lambda r: [r(n, 512, dtype=(BF16, FP16)[n % 2]) for n in range(1, 15)],
    "transposed": lambda r: [r(264, 136).t(), r(264, 72).t()],
    "transposed_unaligned": lambda r: [r(263, 137).t(), r(263, 71).t()],
}


@pytest.mark.parametrize("shape_class", CLASSES)
@pytest.mark.backends("nvidia", "amd", "ascend", "cambricon")
def test_every_class_over_several_blocks(rig, shape_class):
    tensors = CLASSES[shape_class](rig.random)
    rig.check(lambda: torch.vstack(tensors), shape_class)


@pytest.mark.parametrize("widths", [(64, 64), (67, 61), (1, 1), (5, 8, 3), (8,) * 7, (3,) * 40])
def test_narrow_inputs_side_by_side(rig, widths):
    tensors = [rig.random(40_000 // sum(widths), width, dtype=BF16) for width in widths]
    rig.check(lambda: torch.cat(tensors, -1))


@pytest.mark.backends("portable", "cambricon")
def test_thousands_of_inputs(rig):
    tensors = [rig.random(n % 4, 8) for n in range(2500)]
    rig.check(lambda: torch.vstack(tensors))


@pytest.mark.parametrize(
    "function", [torch.vstack, torch.hstack, torch.dstack, torch.stack, torch.column_stack]
)
@pytest.mark.parametrize("shape", [(), (5,), (3, 4)])
def test_the_stacks_reach_the_kernel(rig, function, shape):
    tensors = [rig.random(*shape, dtype=dtype) for dtype in (FP32, FP32, FP16)]
    rig.check(lambda: function(tensors))


@pytest.mark.parametrize("dtype", STANDARD_DTYPES + COMPLEX_DTYPES + [torch.float8_e5m2], ids=str)
def test_every_bit_pattern_survives(rig, dtype):
    noise = rig.random(
        5, 16 * dtype.itemsize, dtype=torch.bool if dtype == torch.bool else torch.uint8
    )
    tensors = [noise.view(dtype), noise.view(dtype)[1:]]
    rig.check(lambda: torch.cat(tensors))
    rig.check(lambda: torch.cat([tensor[:, 3:] for tensor in tensors]))


@pytest.mark.parametrize(("first", "second"), list(combinations(STANDARD_DTYPES, 2)), ids=str)
def test_promotion(one_rig, first, second):
    tensors = [one_rig.random(256, dtype=dtype) for dtype in (first, second)]
    one_rig.check(lambda: torch.cat(tensors))


def test_narrowing_rounds_as_pytorch_does(rig):
    # Each rounds one way directly, and the other way through fp32.
    integers = torch.tensor([2**24 + 2**16 + 1, 2**40 + 2**32 + 1], device=rig.device)
    rig.check(lambda: torch.cat([integers, rig.random(0, dtype=BF16)]))
    doubles = [1 + 2**-8 + 2**-40, float("inf"), -0.0, 1e-40, 3.4e38]
    doubles = torch.tensor(doubles, dtype=torch.float64, device=rig.device)
    rig.check(lambda: torch.cat([doubles, doubles], out=doubles.new_empty(10, dtype=BF16)))


def test_an_empty_kv_cache_of_another_rank_still_promotes(rig):
    empty, keys = rig.random(0), rig.random(1, 2, 3, 8, dtype=BF16)
    assert rig.check(lambda: torch.cat([empty, keys], -2)).dtype == FP32


@pytest.mark.parametrize("shapes", [[(0,), (0,)], [(0, 3), (0, 3)], [(2, 0), (3, 0)]])
def test_an_empty_result(rig, shapes):
    tensors = [rig.random(*shape) for shape in shapes]
    rig.check(lambda: torch.cat(tensors))


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((2, 8, 4, 5), torch.channels_last),
        ((2, 1, 4, 5), torch.channels_last),
        ((2, 3, 1, 1), torch.channels_last),
        ((2, 1, 1, 1), torch.channels_last),
        ((2, 3, 4, 5, 2), torch.channels_last_3d),
    ],
)
def test_memory_format(rig, shape, memory_format):
    plain = rig.random(*shape)
    last = plain.clone(memory_format=memory_format)
    for tensors in (
        [last, last],
        [last, plain],
        [last[:, :, :1], last[:, :, :1]],
        [last, plain[:0]],
    ):
        rig.check(lambda tensors=tensors: torch.cat(tensors))
    rig.check(lambda: torch.cat([last, last], 1, out=plain.new_empty(0)))


@pytest.mark.parametrize("function", [torch.cat, torch.vstack, opreg.cat, opreg.vstack])
def test_a_lone_input_is_copied_and_the_list_left_alone(rig, function):
    tensors = [lone := rig.random(3, 4)]
    result = rig.check(lambda: function(tensors))
    assert result.untyped_storage().data_ptr() != lone.untyped_storage().data_ptr()
    assert len(tensors) == 1
    assert tensors[0] is lone


@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize("shape", [(3, 16), (3, 5), (24, 32)])
@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_int32_on_a_small_view(rig, shape, transposed, count):
    near = rig.random(*shape, dtype=torch.int8)
    far = far_apart(near, 0)
    near, far = (near.t(), far.t()) if transposed else (near, far)
    expected = torch.cat([near] * count)
    assert torch.equal(rig.run(lambda: torch.cat([near] * (count - 1) + [far])), expected)
    out = far_apart(torch.zeros_like(expected), 0)
    assert torch.equal(rig.run(lambda: torch.cat([near] * count, out=out)), expected)


def test_a_tile_that_begins_far_outside_an_input(rig):
    # Within int32 itself, but 100 of its strides are not.
    far = torch.empty_strided((2, 32), (2**30, 1), dtype=torch.int8, device=rig.device).fill_(7)
    tensors = [rig.random(32, 100, dtype=torch.int8).t(), far]
    rig.check(lambda: torch.cat(tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["aligned", "odd", "transposed", "many"])
def test_more_than_int32_elements(card, layout):
    shape = (2**18 + 8, 4097 if layout == "odd" else 4096)
    x = torch.randint(-128, 128, shape, dtype=torch.int8, device=card.device)
    tensors = {"transposed": [x.t(), x.t()], "many": [*x.chunk(9), x]}.get(layout, [x, x[1:]])
    assert torch.equal(card.run(lambda: torch.cat(tensors)), torch.cat(tensors))


def test_invalid_calls_raise_as_native(rig):
    x = rig.random(3, 4)
    for call in [
        lambda: torch.cat([]),
        lambda: torch.cat([x, x], 2),
        lambda: torch.cat([x, x.t()]),
        lambda: torch.cat([x, x[0]]),
        lambda: torch.cat([x[0], x[0, 0]]),
        lambda: torch.cat([x, x[:0, :2]]),
        lambda: torch.cat([x, x.to(torch.float8_e5m2)]),
        lambda: torch.cat([x], out=x),
        lambda: torch.cat([x], out=x.long()),
        lambda: torch.cat([x], out=rig.random(1, 4).expand(3, 4)),
    ]:
        rig.check_error(call)


def test_complex_promotion_goes_native(rig):
    tensors = [rig.random(3), rig.random(3, dtype=torch.complex64)]
    with rig.use(), opreg.record() as log:
        result = torch.cat(tensors)
    assert_identical(result, torch.cat(tensors))
    assert [row.path for row in log.rows] == ["native"]


@pytest.mark.parametrize("function", [torch.vstack, opreg.vstack], ids=["patched", "direct"])
def test_gradients(rig, function):
    tensors = [rig.random(*s, dtype=torch.float64).requires_grad_() for s in [(2, 3), (3,), (0, 3)]]
    with rig.use(), opreg.record() as log:
        assert torch.autograd.gradcheck(lambda *ts: function(ts), tensors, fast_mode=True)
    assert_kernels_ran(log)
