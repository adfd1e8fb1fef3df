"""Files in Triton's cache that are cut short are built again."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src

from opreg.core import compiler
from opreg.core.plan import OUT, Launch
from opreg.core.triton_cache import pass_over_damaged_files

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", "whole"};
PyMODINIT_FUNC PyInit_tiny(void) { return PyModule_Create(&definition); }
"""


@triton.jit
def store_one(out):
    tl.store(out, 1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pass_over_damaged_files()
    return tmp_path


def is_rebuilt(file, kept, build):
    """The file is replaced, not rewritten: this process may have it mapped."""
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(whole[: int(len(whole) * kept)])
    with file.open("rb") as before:
        build()
        assert file.stat().st_size == len(whole)
        return before.read() != file.read_bytes()


@pytest.mark.parametrize("kept", [0, 0.3])
def test_a_c_module(cache, kept):
    def build():
        assert compile_module_from_src(SOURCE, "tiny").__doc__ == "whole"

    build()
    (file,) = cache.rglob("*.so")
    stamp = file.stat().st_mtime_ns
    build()
    assert file.stat().st_mtime_ns == stamp
    assert is_rebuilt(file, kept, build)


@pytest.mark.parametrize(
    ("target", "binary"),
    [(GPUTarget("cuda", 90, 32), "cubin"), (GPUTarget("hip", "gfx942", 64), "hsaco")],
)
def test_a_kernel(cache, target, binary):
    launch = Launch(store_one, 1, (OUT,), (torch.int32,), (), {}, False)

    def build():
        compiler.compile_launch(launch, target)

    build()
    files = [*cache.rglob(f"*.{binary}"), *cache.rglob("*.json")]
    stamps = [file.stat().st_mtime_ns for file in files]
    build()
    assert [file.stat().st_mtime_ns for file in files] == stamps
    assert [is_rebuilt(file, 0.5, build) for file in files] == [True] * 3
