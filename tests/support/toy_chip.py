"""Run tests on the bare chip of `examples/new_chip`.

A process keeps such a device for good, so the tests' bodies run in another, which they share.
"""

import faulthandler
import gc
import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, wraps
from importlib import import_module
from pathlib import Path

import pytest
import torch

import opreg
from opreg.core.tensors import map_tensors, twin

EXAMPLE = Path(__file__).parents[2] / "examples" / "new_chip"
TOY = "toy"


def on_chip(test, limits=None):
    """`limits` replace the example's, at the price of one more process."""

    @wraps(test)
    def remotely(**arguments):
        if torch.accelerator.is_available():
            pytest.skip("PyTorch has one accelerator to a process")
        _process(limits).submit(_run, test.__module__, test.__name__, arguments).result()

    return remotely


def moved(value):
    """With the same strides and offsets."""
    return map_tensors(lambda tensor: twin(tensor, TOY), value)


def assert_as_on_cpu(function, *args, **tolerances):
    """Of the results, and of the arguments afterwards."""
    on_device, on_host = moved(args), map_tensors(twin, args)
    found = function(*on_device)
    map_tensors(_need_on_chip, found)
    found, expected = (found, on_device), (function(*on_host), on_host)
    torch.testing.assert_close(
        map_tensors(torch.Tensor.cpu, found), expected, equal_nan=True, **tolerances
    )


def with_gradients(function, *args):
    args = [each.detach().requires_grad_() for each in args]
    result = function(*args)
    weights = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result)
    return result.detach(), *torch.autograd.grad(result, args, weights)


def _need_on_chip(tensor):
    assert tensor.device.type == TOY


@cache
def _site():
    """What `pip install` would leave, less the package itself."""
    site = tempfile.TemporaryDirectory()
    (info := Path(site.name, "opreg_toy-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: opreg-toy\nVersion: 1\n")
    declared = (EXAMPLE / "pyproject.toml").read_text().split('"opreg.backends"]')[1].split("\n")[1]
    (info / "entry_points.txt").write_text(f"[opreg.backends]\n{declared.replace(chr(34), '')}\n")
    return site


@cache
def _process(limits):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _install, ([_site().name, str(EXAMPLE)], limits))


def _install(paths, limits):
    sys.path[:0] = paths
    if limits:
        import_module("opreg_toy").LIMITS = limits
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, os.environ.get("PYTHONPATH", "")])
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.set_threshold(20_000)


def _run(module, name, arguments):
    opreg.enable()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opreg")  # such as that a kernel failed its check
        try:
            getattr(import_module(module), name).__wrapped__(**arguments)
        except pytest.fail.Exception as failure:  # which cannot be pickled
            raise AssertionError(str(failure)) from None
