"""Patched equals native wherever PyTorch programs run."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from rig import assert_identical, assert_kernels_ran, python
from torch.autograd import forward_ad

import opreg

pytestmark = pytest.mark.only("cat", "gather", "moe_sum")


def program(x, index):
    rows = torch.vstack([torch.gather(x, 1, index), x * 2])
    return opreg.moe_sum(rows.view(-1, 2, x.shape[1]))


def direct_program(x, index):
    rows = opreg.vstack([opreg.gather(x, 1, index - x.shape[1], negative_indices=True), x * 2])
    return opreg.moe_sum(rows.view(-1, 2, x.shape[1]), torch.empty_like(x))


def plain_program(x, index):
    return torch.vstack([torch.gather(x, 1, index), x * 2]).view(-1, 2, x.shape[1]).sum(1)


@pytest.fixture
def inputs(one_rig):
    return one_rig.random(4, 8), one_rig.indices(8, 4, 8)


@pytest.fixture(params=[program, direct_program])
def function(request):
    return request.param


def test_inference_mode(one_rig, inputs, function):
    with torch.inference_mode():
        result = one_rig.run(lambda: function(*inputs))
    assert result.is_inference()
    assert_identical(result, plain_program(*inputs))


@pytest.mark.parametrize("cat", [torch.cat, opreg.cat])
def test_an_inference_tensor_is_no_out_elsewhere(one_rig, cat):
    x = one_rig.random(3, 4)
    with torch.inference_mode():
        out = torch.empty_like(x)
    one_rig.check_error(lambda: cat([x], out=out))
    one_rig.check_error(lambda: opreg.moe_sum(x[:, None], out))


def test_autocast(one_rig, inputs):
    x, index = inputs
    with torch.autocast(one_rig.device, torch.bfloat16):
        one_rig.check(lambda: torch.vstack([x, torch.gather(x.t() @ x, 1, index)]))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compile(one_rig, inputs, function, backend):
    x, index = inputs[0].requires_grad_(), inputs[1]
    torch.compiler.reset()
    with one_rig.use(), opreg.record() as log:
        result = torch.compile(function, backend=backend, fullgraph=True)(x, index)
    assert_kernels_ran(log)
    ran = {row.op for row in log.rows}
    assert ran >= ({"moe_sum"} if backend == "inductor" else {"gather", "cat", "moe_sum"})
    expected = plain_program(x, index)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (result, expected))
    )


def test_compile_with_dynamic_sizes_and_an_output(one_rig):
    torch.compiler.reset()
    compiled = torch.compile(opreg.moe_sum, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (3, 5):
        x, output = one_rig.random(tokens, 2, 8), one_rig.random(tokens, 8)
        one_rig.run(lambda x=x, output=output: compiled(x, output))
        assert_identical(output, x.sum(1))


def test_dynamo_does_not_trace_the_router(one_rig, inputs):
    graphs = []
    skipped = torch.compiler.disable(lambda x: torch.cat([x, x]), recursive=False)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: skipped(x), backend=lambda g, _: graphs.append(g) or g)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        one_rig.check(lambda: compiled(inputs[0]))
    assert graphs == []


def test_func_transforms(one_rig, inputs, function):
    x, index = inputs
    tangent = torch.randn_like(x)

    def transformed(f):
        return (
            torch.func.jvp(lambda x: f(x, index), (x,), (tangent,)),
            torch.func.grad(lambda x: f(x, index).square().sum())(x),
            torch.vmap(f, (0, None))(torch.stack([x, tangent]), index),
        )

    torch.testing.assert_close(
        one_rig.run(lambda: transformed(function)), transformed(plain_program)
    )


def test_func_transforms_under_compile(one_rig):
    def transformed(x):
        tangent = torch.func.jvp(opreg.moe_sum, (x,), (x,))[1]
        return tangent, torch.func.grad(lambda x: opreg.moe_sum(x).sum())(x)

    x = one_rig.random(3, 2, 4)
    torch.compiler.reset()
    with one_rig.use():
        found = torch.compile(transformed, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(found, (x.sum(1), torch.ones_like(x)))


def test_forward_mode(one_rig, inputs, function):
    x, index = inputs
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        results = one_rig.run(lambda: function(dual, index)), plain_program(dual, index)
        torch.testing.assert_close(*(forward_ad.unpack_dual(y).tangent for y in results))


def test_lazy_conjugates_and_negations(one_rig, inputs, function):
    z, index = one_rig.random(4, 8, dtype=torch.complex64).conj(), inputs[1]
    one_rig.check(lambda: torch.cat([z, torch.gather(z, 1, index)]))
    assert z.imag.is_neg()
    one_rig.check(lambda: function(z.imag, index).contiguous())
    one_rig.check(lambda: opreg.moe_sum(z.imag.view(2, 2, 8)))


def test_subclasses_keep_their_type(one_rig, inputs, function):
    class Tagged(torch.Tensor):
        pass

    x, index = inputs
    result = one_rig.run(lambda: function(x.as_subclass(Tagged), index))
    assert type(result) is Tagged
    assert torch.equal(result, plain_program(x, index))


def test_sparse_tensors_are_left_to_pytorch(one_rig, inputs):
    sparse = inputs[0].to_sparse()
    with one_rig.use():
        for cat in (torch.cat, opreg.cat):
            assert torch.equal(cat([sparse, sparse]).to_dense(), inputs[0].repeat(2, 1))


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this torch has no named dims")
def test_named_dims_are_left_to_pytorch(one_rig, inputs):
    named = inputs[0].refine_names("row", "column")
    with one_rig.use():
        assert torch.cat([named, named]).names == ("row", "column")


def test_a_copy_on_write_out_does_not_reach_its_source(one_rig, inputs):
    source = torch.zeros_like(inputs[0])
    out = source._lazy_clone()
    one_rig.run(lambda: torch.cat([inputs[0]], out=out))
    assert torch.equal(out, inputs[0])
    assert not source.any()


def test_out_is_resized_and_versioned_as_natively(one_rig, inputs):
    x, index = inputs
    out = x.new_empty(0)
    one_rig.run(lambda: torch.gather(x, 1, index, out=out))
    assert_identical(out, torch.gather(x, 1, index))
    assert out._version == 1
    with one_rig.use(), pytest.warns(UserWarning, match="resized"):
        assert torch.cat([x, x], out=out).shape == (8, 8)


def test_default_device_and_determinism_modes(one_rig, inputs, function):
    torch.use_deterministic_algorithms(True)
    try:
        with torch.device("meta"):
            one_rig.check(lambda: function(*inputs))
    finally:
        torch.use_deterministic_algorithms(False)


def test_threads(one_rig):
    jobs = [(one_rig.random(n, 8), one_rig.indices(8, n, 8)) for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        results = one_rig.run(lambda: list(pool.map(lambda job: program(*job), jobs)))
    for job, result in zip(jobs, results, strict=True):
        assert_identical(result, plain_program(*job))


def test_patching_from_python_while_other_threads_call(one_rig, tmp_path):
    source = f"""
        import sys, threading, torch, opreg
        sys.setswitchinterval(1e-5)
        x, done, wrong = torch.ones(0, 4, device="{one_rig.device}"), threading.Event(), []

        def call():
            try:
                while not done.is_set():
                    assert torch.cat([x, x]).shape == (0, 4)
            except Exception as error:
                wrong.append(error)

        threads = [threading.Thread(target=call) for _ in range(3)]
        for thread in threads:
            thread.start()
        with opreg.record() as log:
            for _ in range(1000):
                with opreg.use(simulate={one_rig.simulate}, include=["cat"]):
                    pass
        done.set()
        for thread in threads:
            thread.join()
        assert log.rows and not wrong, wrong
    """
    result = python(source, environment={"CXX": "absent", "TORCH_EXTENSIONS_DIR": str(tmp_path)})
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_side_stream(card):
    x, index = card.random(512, 512), card.indices(512, 512, 512)
    expected = plain_program(x, index)
    card.run(lambda: program(x, index))
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with card.use(), opreg.record() as log, torch.cuda.stream(side):
        for _ in range(2):  # the first pass compiles
            late.zero_()
            # On any other stream the kernels would run before their input is written.
            torch.cuda._sleep(10**8)
            late.copy_(x)
            results = program(late, index), torch.cat([late] * 20)
    side.synchronize()
    assert_kernels_ran(log)
    assert_identical(results[0], expected)
    assert_identical(results[1], x.repeat(20, 1))


@pytest.mark.gpu
def test_graph_capture(card, function):
    x, index = card.random(24, 72), card.indices(72, 24, 72)
    graph = torch.cuda.CUDAGraph()
    with card.use(), opreg.record() as log, torch.cuda.graph(graph):
        result, many = function(x, index), torch.cat([x] * 20)
    assert [row.path for row in log.rows] == ["triton"] * 3 + ["native"]
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_identical(result, plain_program(x, index))
        assert_identical(many, x.repeat(20, 1))


@pytest.mark.gpu
def test_no_memory_beyond_the_output_and_a_table(card):
    tensors = [card.random(256, 256, dtype=(torch.half, torch.float)[n % 2]).t() for n in range(50)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = card.run(lambda: torch.cat(tensors))
    assert torch.cuda.max_memory_allocated() - before <= result.nbytes + 2**21


@pytest.mark.gpu
def test_mixed_devices_raise_as_native(card):
    x = card.random(3, 4)
    card.check_error(lambda: torch.cat([x, x.cpu()]))
    card.check_error(lambda: torch.cat([x.cpu()] + [x] * 20))
    card.check_error(lambda: torch.gather(x, 0, torch.zeros(1, 4, dtype=torch.int64)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(card):
    x, index = card.random(4, 8).to("cuda:1"), card.indices(8, 4, 8).to("cuda:1")
    assert_identical(card.run(lambda: program(x, index)), plain_program(x, index))
    assert torch.cuda.current_device() == 0
