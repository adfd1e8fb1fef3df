"""An ordinary Triton kernel fits an op: floats, a grid of three dims, and arguments by name."""

import pytest
import torch
import triton
import triton.language as tl
from sampled import meta

import opreg
from opreg import plugin
from opreg.core import compiler
from opreg.core.describe import specs_of


@triton.jit
def leaky_kernel(
    slope,
    x,
    BLOCK: tl.constexpr,
    row_stride,
    step,
    out,
    width,
    unused=None,
    SHIFT: tl.constexpr = 0,
):
    row = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + row * row_stride + column * step, column < width)
    tl.store(out + row * width + column, tl.where(value > 0, value, value * slope), column < width)


def leaky(target, x, slope=0.01, kernel=leaky_kernel):
    out, (batches, rows, width) = plugin.dense_like(x, x.shape), x.shape
    launch = plugin.launch(
        kernel,
        lambda meta: (triton.cdiv(width, meta["BLOCK"]), rows, batches),
        *(float(slope), x),
        out=out,
        width=width,
        step=x.strides[2],
        row_stride=x.strides[1],
        BLOCK=512,
        num_warps=2,
    )
    return plugin.Plan(out, (launch,))


@pytest.mark.only("leaky_relu")
def test_an_ordinary_kernel_runs(one_rig):
    plugin.op("leaky_relu")(leaky)
    pool = one_rig.random(2, 3, 1400)
    for x in (pool, pool[..., ::2], pool[..., 1:65]):
        for slope in (0.25, 0.1, 2):
            call = lambda x=x, slope=slope: torch.nn.functional.leaky_relu(x, slope)  # noqa: E731
            torch.testing.assert_close(one_rig.run(call), call())


def test_it_is_vectorised_as_triton_would():
    (x,) = specs_of([meta(2, 3, 1024, dtype=torch.float32)], [])
    (launch,) = leaky(None, x).located([x], None).launches
    assert "ld.global.v4" in compiler.compile_launch(launch, compiler.cuda_target(9, 0)).asm["ptx"]


@pytest.mark.only("leaky_relu")
def test_a_float_among_positional_scalars_stays_a_float(one_rig):
    @triton.jit
    def scale_kernel(x, out, count, factor):
        at = tl.arange(0, 16)
        tl.store(out + at, tl.load(x + at, at < count) * factor, at < count)

    @plugin.op("leaky_relu")
    def scale(target, x, slope=0.01):
        arguments = (0, plugin.OUT), (x.dtype,) * 2, (x.numel, slope)
        launch = plugin.task_launch(target, scale_kernel, 1, *arguments, {}, wide=False)
        return plugin.Plan(plugin.dense_like(x, x.shape), (launch,))

    x = -one_rig.random(9).abs()
    for slope in (0.25, 3, 0.5):
        one_rig.check(lambda slope=slope: torch.nn.functional.leaky_relu(x, slope))
    with one_rig.use(), opreg.record() as log:
        assert torch.equal(torch.nn.functional.leaky_relu(x, 2**40), x * 2**40)
    assert "64 bits" in log.rows[0].reason


@pytest.mark.only("leaky_relu")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (triton.autotune([triton.Config({})], []), "@triton.autotune"),
        (triton.heuristics({}), "@triton.heuristics"),
        (lambda kernel: kernel.fn, "needs a @triton.jit function"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(one_rig, change, message):
    kernel = change(leaky_kernel)
    plugin.op("leaky_relu")(lambda target, x, slope: leaky(target, x, slope, kernel))
    x = one_rig.random(1, 1, 8)
    with one_rig.use(), pytest.raises(TypeError, match=message):
        torch.nn.functional.leaky_relu(x)


def test_a_tensor_that_the_plan_lacks_is_named():
    (x,) = specs_of([meta(2, 3, 8)], [])
    plan = leaky(None, x)
    with pytest.raises(TypeError, match="out is no argument of the call"):
        plan._replace(result=plugin.dense_like(x, x.shape)).located([x], None)
    with pytest.raises(TypeError, match="result is an input"):
        plan._replace(result=x).located([x], None)
