"""Compile Ascend's kernels with Huawei's compiler. Run by the Python that has `triton-ascend`.

That package takes the name `triton`, so it lives in an environment of its own, without torch.
Each line of stdin is a list of jobs in JSON, and gets a line of their answers on stdout.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
PASSES = ("auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
CHIP = "Ascend910B2"


def lower(source, options):
    """Triton's stages up to Linalg. `triton.compile` would go on, and ask for CANN."""
    backend, context, stages = make_backend(GPUTarget("npu", CHIP, 0)), ir.context(), {}
    options = backend.parse_options(options)
    ir.load_dialects(context)
    backend.add_stages(stages, options)
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    metadata = dict(vars(options))
    for stage in ("ttir", "ttadapter"):
        module = stages[stage](module, metadata)
    return re.sub(r', mix_mode = "\w+"', "", module)


def to_hivm(module, kernel, signature, constexprs, options):
    """The last IR before the binary, with buffer addresses assigned."""
    source = ASTSource(getattr(import_module(module), kernel), signature, constexprs)
    flags = [f"--enable-{name}=true" for name in PASSES]
    flags.append(f"--enable-auto-multi-buffer={str(options.get('multibuffer', True)).lower()}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.mlir").write_text(lower(source, options))
        command = [COMPILER, "in.mlir", f"--target={CHIP}", "--save-temps=ir", "-o", "out", *flags]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
        log = done.stdout + done.stderr
        # The binary needs `hivmc`, which only CANN has. A near overflow is just a note, as the
        # compiler retries without double buffering; that fails here too.
        if "ub overflow" in log.lower() or (done.returncode and "External hivmc run" not in log):
            raise RuntimeError(log)
        return Path(folder, "ir", "module.hivm.opt.mlir").read_text()


def resolved(entry):
    if "import" not in entry:
        return entry
    module, name = entry["import"]
    return getattr(import_module(module), name)


def answer(job):
    from opreg.core.crashes import despite_crashes  # once torch is mocked

    try:
        return {"ir": despite_crashes(lambda: to_hivm(*job))}
    except Exception as error:
        return {"error": f"{error!r}\n{error.__cause__}"[-3000:]}


class MockTorch:
    """Finds and loads a mock for any module of torch, or of opreg's runtime."""

    def find_spec(self, name, *_):
        is_mocked = f"{name}.".startswith(("torch.", "opreg.runtime."))
        return ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __version__="2.7.1")

    def exec_module(self, module):
        pass


if __name__ == "__main__":
    # The kernels' modules import torch for their planners, which do not run here.
    package = Path(__file__).parents[2] / "src" / "opreg"
    sys.meta_path.insert(0, MockTorch())
    sys.modules["opreg"] = MagicMock(__path__=[str(package)], __spec__=None)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # the compiler prints too
        for line in sys.stdin:
            jobs = json.loads(line, object_hook=resolved)
            print(json.dumps([answer(job) for job in jobs]), file=answers, flush=True)
