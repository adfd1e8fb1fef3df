"""Convolutions through matmul, with their gradients."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional
from toy_chip import assert_as_on_cpu, moved, on_chip, with_gradients

from opreg.runtime.bare.rules import convolution

CASES = {
    "patches": ("conv2d", (2, 3, 8, 8), (5, 3, 4, 4), {"stride": 4}),
    "depthwise": ("conv1d", (2, 4, 9), (4, 1, 3), {"padding": 2, "groups": 4}),
    "everything": (
        *("conv2d", (2, 4, 9, 8), (6, 2, 3, 2)),
        {"stride": (3, 1), "padding": (1, 2), "dilation": (2, 3), "groups": 2},
    ),
    "volume": ("conv3d", (1, 2, 4, 5, 3), (3, 2, 2, 3, 1), {"stride": 2, "padding": 1}),
    "transposed": (
        *("conv_transpose2d", (2, 4, 3, 4), (4, 3, 3, 2)),
        {"stride": 2, "padding": 1, "output_padding": 1, "dilation": (1, 2), "groups": 2},
    ),
}


def check(name, dtype=torch.float32, **tolerances):
    function, image, weight, options = CASES[name]
    channels = weight[1] * options["groups"] if "transpose" in function else weight[0]
    args = [torch.randn(shape, dtype=dtype) for shape in (image, weight, channels)]
    convolve = partial(getattr(functional, function), **options)
    assert_as_on_cpu(partial(with_gradients, convolve), *args, **tolerances)


@pytest.mark.parametrize("name", CASES)
@on_chip
def test_results_and_gradients_are_the_cpus(name):
    check(name, rtol=1e-4, atol=1e-5)


@on_chip
def test_a_large_batch_goes_in_parts():
    with mock.patch.object(convolution, "UNFOLDED_BYTES", 1):
        check("depthwise", torch.bfloat16, rtol=0.02, atol=0.03)


@on_chip
def test_channels_that_do_not_match():
    with pytest.raises(RuntimeError, match="to have 2 channels, but got 3"):
        functional.conv2d(*moved([torch.ones(1, 3, 4, 4), torch.ones(1, 2, 1, 1)]))
