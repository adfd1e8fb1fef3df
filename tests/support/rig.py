"""Run a call natively and patched, on one back end, and compare."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import torch
from borrowed import borrow_gpu

import opreg
from opreg.runtime.detect import detect, known_backends

STANDARD_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
WIDE_CORES = ("ascend", "cambricon")
COMPLEX_DTYPES = [torch.complex64, torch.complex128]


@dataclass(frozen=True)
class Rig:
    backend: str
    simulate: bool
    device: str
    include: tuple[str, ...] | None = None

    def __str__(self):
        return f"{self.backend}-simulated" if self.simulate else self.backend

    @property
    def has_own_kernels(self):
        """And with them its own shape classes, which its own tests go through."""
        return self.backend.removesuffix("-on-gpu") in WIDE_CORES

    def use(self, **options):
        own = {"backend": self.backend, "simulate": self.simulate, "include": self.include}
        return opreg.use(**{"force": True} | own | options)

    def random(self, *shape, dtype=torch.float32):
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(shape, dtype=dtype, device=self.device)
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max - 1)
        )
        return torch.randint(low, high + 1, shape, device=self.device).to(dtype)

    def indices(self, below, *shape, dtype=torch.int64):
        return torch.randint(below, shape, device=self.device, dtype=dtype)

    def run(self, call, shape_class=None, **options):
        """The result of `call`, patched. Every op in it must have run a kernel."""
        with self.use(**options), opreg.record() as log:
            result = call()
        assert_kernels_ran(log)
        if shape_class is not None and not self.has_own_kernels:
            assert {row.shape_class for row in log.rows} == {shape_class}
        return result

    def check(self, call, shape_class=None, **options):
        """`call` gives the same bits in the same layout, natively and on our kernels."""
        expected = call()
        result = self.run(call, shape_class, **options)
        assert_identical(result, expected)
        return result

    def check_error(self, call):
        """`call` raises what it raises natively."""
        expected = error_of(call)
        with self.use():
            found = error_of(call)
        assert type(found) is type(expected)
        assert str(found).splitlines()[0] == str(expected).splitlines()[0]


CARD = Rig(detect().name, False, detect().device_type) if detect() else None
SIMULATED = [Rig(name, True, "cpu") for name in known_backends()]
# NVIDIA and AMD would simulate the portable kernels again, in small blocks that are slow there.
RIGS = [CARD] if CARD else [rig for rig in SIMULATED if rig.backend in ("portable", *WIDE_CORES)]
if CARD and CARD.backend == "nvidia":
    RIGS += [Rig(borrow_gpu(name), False, "cuda") for name in WIDE_CORES]


def has_native(op):
    """False for the ops of attention that PyTorch has only on another kind of device."""
    absent = ("cpu",) if CARD else ("flash", "cudnn", "efficient")
    return op.partition("_attention")[0] not in (*absent, "overrideable")


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("the call did not raise")


def needs_fp64(row):
    """Such a call must go native on the chips that have none."""
    lacking = row.backend.removesuffix("-on-gpu") in WIDE_CORES
    return lacking and bool({torch.float64, torch.complex128} & set(row.dtypes))


def assert_kernels_ran(log):
    assert log.rows, "no call reached opreg"
    for row in log.rows:
        if needs_fp64(row):
            assert (row.path, row.reason[:15]) == ("native", "the chip has no"), row
            continue
        assert row.path == "triton", row
        assert row.config is not None or any(0 in shape for shape in row.shapes), row


def bits(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_identical(result, expected):
    assert (result.dtype, result.device) == (expected.dtype, expected.device)
    assert (result.shape, result.stride()) == (expected.shape, expected.stride())
    assert torch.equal(bits(result), bits(expected))


def python(source, cwd=None, environment=None):
    """Run a script in a fresh process."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    env = os.environ | (environment or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd, env=env)
