"""The pointwise engine: layouts, shape classes, tile edges, and what a plan may be reused for."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import far_apart, shapes, strided, twin, whole_storage
from rig import CARD, assert_identical

import opreg
from opreg.core.describe import specs_of
from opreg.operators.pointwise import problem
from opreg.runtime import scopes

aten = torch.ops.aten
BF16, FP32, BOOL = torch.bfloat16, torch.float32, torch.bool

pytestmark = pytest.mark.only("mul", "add", "lt", "where", "masked_fill", "neg", "abs", "fill_")
# Ascend runs Cambricon's kernel in smaller tiles, which are slow to simulate.
each_kernel = pytest.mark.backends("portable", "cambricon")


def operand(data, make, shape, dtype, may_broadcast=True):
    if may_broadcast and data.draw(st.booleans()):
        kept = shape[data.draw(st.integers(0, len(shape))) :]
        shape = [size if data.draw(st.booleans()) else 1 for size in kept]
    return data.draw(strided(make(*shape, dtype=dtype)))


def assert_same_writes(rig, write, target, **options):
    """`write` leaves the same bits in the view and around it, natively and patched."""
    ours, native = twin(target), twin(target)
    write(native)
    assert rig.run(partial(write, ours), **options) is ours
    assert_identical(whole_storage(ours), whole_storage(native))


@each_kernel
@settings(max_examples=25)
@given(data=st.data())
def test_any_layout(rig, data):
    shape = data.draw(shapes())
    a = operand(data, rig.random, shape, BF16, may_broadcast=False)
    b = operand(data, rig.random, shape, data.draw(st.sampled_from([BF16, FP32])))
    b = b if b.dim() else b.to(BF16)  # which the CPU would not round
    rig.check(lambda: b * a)
    if data.draw(st.booleans()):
        out = data.draw(strided(rig.random(*shape), may_expand=False))
        assert_same_writes(rig, lambda out: torch.mul(a, b, out=out), out)


@each_kernel
@settings(max_examples=25)
@given(data=st.data())
def test_any_layout_in_place(rig, data):
    shape = data.draw(shapes())
    target = data.draw(strided(rig.random(*shape, dtype=BF16), may_expand=False))
    source = operand(data, rig.random, shape, data.draw(st.sampled_from([BF16, FP32, BOOL])))
    assert_same_writes(rig, lambda x: x.copy_(source), target, include=["copy_"])
    if source.dtype == BOOL:
        assert_same_writes(rig, lambda x: x.masked_fill_(source, -0.0), target)
        rig.check(lambda: target.masked_fill(source, 2))
    elif source.dtype == FP32:
        assert_same_writes(rig, lambda x: x.fill_(0.1), target)


LAID_OUT = {
    "mul": lambda a, b, m: (a, b),
    "lt": lambda a, b, m: (a, 2),
    "neg": lambda a, b, m: (a,),
    "pow": lambda a, b, m: (b, 2.0),
    "clamp": lambda a, b, m: (b, 0.5),
    "where": lambda a, b, m: (m, a, b),
    "masked_fill": lambda a, b, m: (a, m, 1),
    "addcmul": lambda a, b, m: (b, a, m),
    "threshold_backward": lambda a, b, m: (a, b.to(a.dtype), 0),
    "leaky_relu_backward": lambda a, b, m: (a, b.to(a.dtype), 0.1, False),
    "silu_backward": lambda a, b, m: (a, b.to(a.dtype)),
    "hardtanh_backward": lambda a, b, m: (a, b.to(a.dtype), 0, 1),
}


@settings(max_examples=150)
@given(data=st.data())
def test_results_have_the_strides_of_native(one_rig, data):
    """Only planned, so that there can be many. Dims of size 0 and 1 have strides too."""
    shape = data.draw(st.lists(st.sampled_from([1, 1, 2, 2, 3, 3, 4, 0]), max_size=5))
    dtypes = (FP32, data.draw(st.sampled_from([FP32, torch.int32])), BOOL)
    tensors = [operand(data, one_rig.random, shape, dtype) for dtype in dtypes]
    calls = {name: arguments(*tensors) for name, arguments in LAID_OUT.items()}
    with one_rig.use(include=[]):
        deciders = scopes.active().profile.deciders
    for name, args in calls.items():
        planner, expected = deciders[name], getattr(aten, name)(*args)
        result = planner.op.plan(planner.target(expected.device), *specs_of(args, [])).result
        assert result[:3] == (expected.shape, expected.stride(), expected.dtype), name


def rotary(make):
    return make(2, 40, 4, 32).transpose(1, 2), make(2, 1, 40, 32)


# Each has several blocks, and a last one that is not full.
CLASSES = {
    "same layout": ("dense", lambda make: (make(300, 200).t(), make(300, 200).t())),
    "ragged": ("dense", lambda make: (make(70_001), make(70_001))),
    "mixed dtypes": ("converted", lambda make: (make(40_008), make(40_008).float())),
    "over rows": ("strided", lambda make: (make(150, 264), make(264))),
    "over columns": ("strided", lambda make: (make(150, 264), make(150, 1).float())),
    "over heads": ("strided", rotary),
    "expanded": ("strided", lambda make: (make().expand(150, 264), make(150, 264))),
    "half heads": ("strided", lambda make: (make(600, 128)[:, 64:], make(600, 64))),
    "odd rows": ("unaligned", lambda make: (make(150, 263), make(263))),
    "off the grid": ("unaligned", lambda make: (make(40_001)[1:], make(40_000))),
    "steps": ("unaligned", lambda make: (make(150, 528)[:, ::2], make(150, 264))),
    "transposed": ("transposed", lambda make: (make(2, 136, 264), make(2, 264, 136).mT)),
    "channels": (
        "transposed",
        lambda make: (make(2, 8, 5, 16), make(2, 5, 16, 8).permute(0, 3, 1, 2).float()),
    ),
    "odd tiles": ("transposed_unaligned", lambda make: (make(131, 263), make(263, 131).t())),
    "three rows": ("transposed_unaligned", lambda make: (make(3, 9000), make(9000, 3).t())),
}


@each_kernel
@pytest.mark.parametrize(("shape_class", "build"), CLASSES.values(), ids=CLASSES)
def test_classes(rig, shape_class, build):
    a, b = build(partial(rig.random, dtype=BF16))
    rig.check(lambda: a * b, shape_class)
    if not (rig.simulate and rig.has_own_kernels):
        rig.check(lambda: a < b, shape_class)


@each_kernel
@pytest.mark.parametrize("width", [264, 263])
@pytest.mark.parametrize("mask_of", ["rows", "columns", "triangle", "random"])
def test_masked_fill_in_place(rig, width, mask_of):
    mask = rig.random(70, width, dtype=BOOL)
    masks = {"rows": mask[:, :1].clone(), "columns": mask[0], "triangle": (mask | True).triu()}
    fill = partial(torch.Tensor.masked_fill_, mask=masks.get(mask_of, mask), value=-torch.inf)
    assert_same_writes(rig, fill, rig.random(2, 70, width, dtype=BF16), shape_class="masked")


def test_masked_fill_takes_one_pass_and_leaves_a_value_on_the_device(rig):
    x, mask, value = rig.random(8, 16), rig.random(8, 1, dtype=BOOL), rig.random()
    with rig.use(include=["masked_fill", "copy_"]), opreg.record() as log:
        result = x.masked_fill(mask, value)
    assert [(row.op, row.path) for row in log.rows] == [("masked_fill", "triton")]
    assert_identical(result, x.masked_fill(mask, value))
    assert_same_writes(rig, lambda x: x.masked_fill_(mask, value), x)


def test_a_large_broadcast_tensor_is_reused_while_it_is_in_cache(one_rig, planners):
    planners.set(problem, CACHED_BYTES=2**13)
    scores, mask = one_rig.random(2, 3, 5, 1024), one_rig.random(2, 1, 5, 1024)
    dims = problem._dims(specs_of([scores, mask, scores], []))
    assert [size for size, _ in dims] == [1024, 3, 5, 2]
    one_rig.check(lambda: scores + mask)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, BF16, torch.int64], ids=str)
def test_a_copy_keeps_every_bit(rig, dtype):
    x = rig.random(48, 40 * dtype.itemsize, dtype=torch.uint8).view(dtype)  # with NaN payloads
    rig.check(lambda: x.t().contiguous(), include=["copy_"])
    rig.check(lambda: x[:, 8:].clone(), include=["copy_"])


def test_any_nonzero_byte_is_true(rig):
    mask = torch.tensor([0, 2, 128, 255] * 8, dtype=torch.uint8, device=rig.device).view(BOOL)
    x = rig.random(32)
    rig.check(lambda: torch.where(mask, x, 0.5), include=["where"])
    rig.check(lambda: x * mask)
    assert_same_writes(rig, lambda x: x.masked_fill_(mask, 1), x)


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_32_bits(rig, transposed):
    values = rig.random(16, 32, dtype=torch.int8)
    far, mask = far_apart(values, 0), values > 0
    if transposed:
        far, values, mask = far.t(), values.t().contiguous(), mask.t().contiguous()
    expected = (values * values).masked_fill(mask, 3)
    assert torch.equal(rig.run(lambda: values * far), values * values)
    assert torch.equal(rig.run(lambda: far.mul_(values).masked_fill_(mask, 3)), expected)


@pytest.mark.gpu
def test_more_elements_than_32_bits_count(card):
    x = torch.ones(2**16 + 1, 2**15, dtype=torch.int8, device=card.device)
    rows = torch.arange(len(x), device=card.device).to(torch.int8)[:, None]
    assert torch.equal(card.run(lambda: x.mul_(rows))[:, -1:], rows)


def test_empty_and_0_dim_tensors(rig):
    empty, scalar = rig.random(3, 0), rig.random()
    rig.check(lambda: empty * scalar)
    rig.check(lambda: scalar * scalar)
    rig.check(lambda: scalar * 2)


def test_a_plan_is_not_reused_for_another_layout_or_number(rig):
    x, memory = rig.random(16, 16), rig.random(257)
    others = [x, x.t(), memory[:256].view(16, 16), memory[1:].view(16, 16), x[0], x[:, :1]]
    others += [2, 2.5, 0.0, -0.0, True]
    results = rig.run(lambda: [x * other for other in others])
    for other, result in zip(others, results, strict=True):
        assert_identical(result, x * other)


def test_an_input_may_be_the_result_but_not_overlap_it(rig):
    x = rig.random(16, 16)
    assert_same_writes(rig, lambda x: x.mul_(x), x)
    assert_same_writes(rig, lambda x: torch.mul(x, 3, out=x), x)
    with rig.use(), opreg.record() as log:
        x[:, :8].mul_(x[:, 7:15])
    assert [(row.path, row.reason) for row in log.rows] == [("native", "out may overlap an input")]


def test_an_empty_out_gets_the_layout_of_a_result(rig):
    x = rig.random(2, 3, 4, 8).contiguous(memory_format=torch.channels_last)
    rig.check(lambda: torch.mul(x, x, out=x.new_empty(0)))
    rig.check(x.abs)


def test_in_place_calls_count_versions_and_have_gradients(rig):
    def gradient():
        leaf = x.detach().requires_grad_()
        y = (leaf * weight).masked_fill_(mask, 0)
        assert y._version == 1
        y.sum().backward()  # whose gradient has strides of 0
        return leaf.grad

    x, weight, mask = rig.random(8, 16), rig.random(16), rig.random(8, 1, dtype=BOOL)
    rig.check(gradient)


def test_new_sizes_and_numbers_compile_nothing(one_rig):
    with one_rig.use(include=[]):
        planner = scopes.active().profile.deciders["add"]
    target = planner.target(one_rig.random().device)

    def variant(rows, columns, alpha):
        tensors = specs_of([one_rig.random(rows, columns), one_rig.random(columns)], [])
        return planner.op.plan(target, *tensors, alpha=alpha).launches[0].variant

    assert variant(2, 64, 1) == variant(77, 4096, -0.5)


@pytest.mark.skipif(CARD is not None, reason="about the simulated chips")
@pytest.mark.backends("ascend", "cambricon")
def test_few_cores_get_one_program_each_and_tiles_that_fit(rig):
    with rig.use(include=[]):
        planner = scopes.active().profile.deciders["addcmul"]
    target = planner.target(torch.device("cpu"))
    x = torch.empty(2**16, 2**16, device="meta")
    for other in (x, x.t(), x[:, :1], x.repeat(1, 2)[:, ::2]):
        (launch,) = planner.op.plan(target, *specs_of([x, other, other], [])).launches
        assert (launch.wide, launch.programs) == (True, target.device.limits.cores)
        assert 0 < launch.buffer_bytes <= target.device.limits.buffer_bytes
