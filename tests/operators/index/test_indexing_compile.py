"""Variants that no workload reaches. Compilers are stricter than the interpreter."""

import pytest
import torch
from ascend_offline import PYTHON, compile_all
from offline import plan_for
from sampled import distinct, index, meta, profile_of, target_of
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.core.describe import specs_of
from opreg.core.device import Device

HUGE = 2**20
CALLS = [
    # 64-bit offsets, by key and by position.
    ("embedding_dense_backward", meta(999, 4096), index(999, dtype=torch.int32), HUGE, 0, False),
    ("index_put", meta(HUGE, 8, 512), [index(9), index(9)], meta(512), True),
    # An index and a gradient that are not dense, and rows that are not evenly spaced.
    ("embedding_dense_backward", meta(9, 9, 128).transpose(0, 1), index(9, 9).t(), 7, -1, False),
    ("index_put", meta(9, 64, dtype=torch.int8), [index(99)], meta(1, dtype=torch.int8), True),
    ("index", meta(9, 9, 9, 64), [None, index(5, 1), index(7)]),
    ("scatter", meta(99, 99, dtype=torch.int64), 0, index(9, 99), 2**40),
    ("scatter", meta(9, 999, dtype=torch.bool), 0, index(5, 1).expand(5, 999), True),
]


def launches_for(backend):
    ops = profile_of(backend).ops
    plans = [
        ops[name].plan(target_of(backend, ops[name]), *specs_of(args, [])) for name, *args in CALLS
    ]
    launches = [each for _, each in distinct(plans) if ".index." in each.kernel.fn.__module__]
    assert launches
    return launches


@pytest.mark.parametrize("is_expanded", [False, True])
def test_an_embeddings_backward_takes_no_new_kernel_at_a_new_length(monkeypatch, is_expanded):
    monkeypatch.setattr(Device, "onchip_bytes", 192 * 1024)
    variants = set()
    for length in (33, 64, 129, 500, 2048, 4099, 30_000):
        ids = index(1 if is_expanded else 8, length).expand(8, length)
        call = meta(8, length, 768), ids, 30522, -1, False
        variants.add(plan_for("embedding_dense_backward", *call).variants)
    assert len(variants) == 1


def test_for_a_gpu():
    for launch in launches_for("nvidia"):
        assert compile_launch(launch, GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.skipif(not PYTHON, reason="OPREG_ASCEND_PYTHON is not set")
def test_for_ascend():
    launches = launches_for("ascend")
    answers = zip(launches, compile_all(launches))
    assert not [(launch.constants, each["error"]) for launch, each in answers if "error" in each]
