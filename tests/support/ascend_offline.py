"""Send launches to Huawei's compiler, which `ascend_compiler.py` runs in another Python.

Set OPREG_ASCEND_PYTHON to one with `triton-ascend` and `ascendnpu-ir`, as `.ci/run` does.
"""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import triton.language as tl

from opreg.core.compiler import signature_of
from opreg.core.faults import can_fault

PYTHON = os.environ.get("OPREG_ASCEND_PYTHON")


def by_name(value):
    """For a constexpr that JSON cannot carry: a dtype or a kernel's helper."""
    if isinstance(value, tl.dtype):
        return {"import": ("triton.language", repr(value).rpartition(".")[2])}
    return {"import": (value.fn.__module__, value.__name__)}


@cache
def _compiler():
    """One process serves every test, as it takes longer to start than to compile a kernel."""
    command = [PYTHON, Path(__file__).with_name("ascend_compiler.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compile_all(launches):
    jobs = [
        (each.kernel.fn.__module__, each.kernel.__name__, *signature_of(each, can_fault(each)))
        for each in launches
    ]
    compiler = _compiler()
    try:
        print(json.dumps(jobs, default=by_name), file=compiler.stdin, flush=True)
        answers = compiler.stdout.readline()
        assert answers, f"the compiler ended with status {compiler.wait()}"
    except BaseException:  # a late answer must not reach the next test
        compiler.kill()
        _compiler.cache_clear()
        raise
    return json.loads(answers)
