"""Kernels compile in the background. A real compile for an H100 goes beside each simulated one."""

import multiprocessing
import os
import time
from concurrent.futures import Future
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from rig import assert_identical

import opreg
from opreg.core import compiler
from opreg.core.launching import launch
from opreg.core.progress import progress
from opreg.runtime import background, scopes
from opreg.runtime.decide import COMPILING
from opreg.runtime.detect import known_backends
from opreg.runtime.variants import variants_of


@pytest.fixture
def device(monkeypatch, config_file):
    nvidia = known_backends()["nvidia"]

    def simulate():
        simulated = nvidia.simulate()
        simulated.compile_target = compiler.cuda_target(9, 0)
        return simulated

    monkeypatch.setitem(known_backends(), "nvidia", replace(nvidia, simulate=simulate))
    monkeypatch.setattr(background, "warm_up", lambda: None)
    some = {"native_below": 2**12}
    configs = config_file({"cat": {"aligned": some}, "softmax": {"short": some}})
    with opreg.use(backend="nvidia", simulate=True, force=False, configs=configs):
        yield scopes.active().profile.device(torch.device("cpu"))


@pytest.fixture
def jobs(monkeypatch):
    """Compiles that end when the test says so."""
    started = []
    monkeypatch.setattr(background, "start", lambda *_: started.append(Future()) or started[-1])
    monkeypatch.setattr(background, "is_serving", lambda: False)
    yield started
    for job in started:
        background._finish(job)


def route_of(call):
    with opreg.record() as log:
        call()
    return [row.reason for row in log.rows]


def test_an_op_that_gives_natives_bits_does_not_wait(device, jobs):
    x = torch.randn(64, 64)
    for rows in (64, 63, 64):
        assert route_of(lambda rows=rows: torch.cat([x[:rows], x])) == [COMPILING]
    (job,) = jobs
    job.set_result(None)
    for rows in (64, 62):
        assert route_of(lambda rows=rows: torch.cat([x[:rows], x])) == ["supported"]


def test_other_ops_wait_and_so_do_forced_calls_and_captures(device, jobs, monkeypatch):
    x = torch.randn(64, 64)
    assert route_of(lambda: x.softmax(1)) == ["supported"]
    assert route_of(lambda: torch.cat([x, x])) == [COMPILING]
    monkeypatch.setattr(device, "is_capturing", lambda: True)
    assert route_of(lambda: torch.cat([x, x])) == ["supported"]
    monkeypatch.setattr(device, "is_capturing", lambda: False)
    with opreg.use(force=True):
        assert route_of(lambda: torch.cat([x] * 3)) == ["supported"]


def test_a_call_near_its_threshold_has_the_kernel_compiled_ahead(device, jobs):
    x = torch.randn(8, 32)
    x[:1].softmax(1)
    assert not jobs
    assert route_of(lambda: x.softmax(1)) == ["native is faster at this size"]
    assert len(jobs) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x.log_softmax(1),
        lambda x, weight: torch.layer_norm(x, [32], weight, weight),
        lambda x, _: torch.layer_norm(x, [32]),
    ],
)
def test_the_forward_pass_has_the_backward_one_compiled_ahead(device, jobs, function):
    x, weight = torch.randn(8, 32, requires_grad=True), torch.randn(32, requires_grad=True)
    variants = variants_of(device)
    with opreg.use(force=True, include=["norm", "norm_backward", "softmax"]):
        result = function(x, weight)
        started, loaded = set(variants.compiling), set(variants.loaded)
        result.backward(torch.randn(8, 32))
    assert started - loaded == set(variants.loaded) - loaded != set()


def test_another_process_fills_the_cache(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = torch.randn(64, 64)
    assert not compiler.cache_has_any()
    first = torch.cat([x, x])
    opreg.wait_for_kernels()
    assert compiler.cache_has_any()
    assert not variants_of(device).loaded
    assert_identical(torch.cat([x, x]), first)
    assert variants_of(device).loaded


def test_the_death_of_that_process_leaves_nobody_waiting(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(background.Server, "current", None)
    x, server = torch.randn(64, 64), background.Server.running()
    torch.cat([x, x])
    server._process.kill()
    opreg.wait_for_kernels()
    assert route_of(lambda: torch.cat([x, x])) == ["supported"]


def test_a_worker_that_the_program_forks_does_not_keep_that_process_alive(monkeypatch):
    monkeypatch.setattr(background.Server, "current", None)
    monkeypatch.setattr(background, "IDLE_SECONDS", 1)
    server = background.Server.running()
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
    worker.start()
    try:
        server._process.wait(60)
    finally:
        worker.kill()
        worker.join()


OWN_KERNEL = """
import triton, triton.language as tl

@triton.jit
def own(VALUE: tl.constexpr):
    pass
"""


@pytest.fixture
def own_kernel(tmp_path, monkeypatch):
    (tmp_path / f"{tmp_path.name}.py").write_text(OWN_KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    return import_module(tmp_path.name).own


def test_no_other_process_imports_a_users_module(own_kernel, monkeypatch):
    """Its top level may open a log for writing, or load a model."""
    asked = []
    monkeypatch.setattr(background.Server, "running", lambda: asked.append(True))
    monkeypatch.setattr(compiler, "is_cached", lambda *_: False)
    assert background.start(compiler.cuda_target(9, 0), launch(own_kernel, 1, 2), True).done()
    assert not asked


def test_constants_that_only_compare_equal_are_variants_apart(own_kernel):
    values = (0, False, 0.0, -0.0, 1, True, 1.0, (1, 2), (1.0, 2))
    assert len({launch(own_kernel, 1, each).variant for each in values}) == len(values)


def test_the_ranks_of_a_machine_share_its_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    for ranks, workers in (("1", 16), ("8", 4), ("64", 1)):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert background.workers() == workers


def test_a_kernel_that_found_no_memory_is_loaded_at_a_later_call(device, jobs, monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError("no room for a kernel")

    x, load = torch.randn(64, 64), device.load
    monkeypatch.setattr(device, "load", fail)
    with pytest.raises(torch.OutOfMemoryError):
        x.softmax(1)
    monkeypatch.setattr(device, "free_cached_memory", lambda: setattr(device, "load", load))
    assert route_of(lambda: x.softmax(1)) == ["supported"]


def test_only_a_long_wait_shows_progress(capsys):
    with progress("blinking"):
        pass
    with progress("napping"):
        while "opreg: napping" not in (shown := capsys.readouterr().err):
            assert "blinking" not in shown
            time.sleep(0.1)
