"""Run a test's body in real processes, which form a group over loopback."""

import gc
import inspect
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import textwrap
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from opreg import operators

DEADLINE = 240
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Forking from a server imports PyTorch once for all tests. The compiler's modules ask for the
# devices, after which a fork could not use them.
_processes = multiprocessing.get_context("forkserver")
_preloaded = ["torch", "pytest", "sympy", "opreg.distributed"]
if not torch.accelerator.is_available():
    _preloaded += ["triton", "torch._inductor.compile_fx", "torch.distributed.checkpoint"]
    _preloaded += [it.name for it in pkgutil.walk_packages(operators.__path__, "opreg.operators.")]
    _preloaded += ["opreg.core.interpreter"]
_processes.set_forkserver_preload(_preloaded)


def run(ranks, body, *args, backend="gloo", dying=()):
    """Call `body(*args)` on each rank. With no ranks, in one process that has no group."""
    with tempfile.TemporaryDirectory() as folder:
        job = (body.__module__, body.__name__, args, ranks, backend, dying, Path(folder))
        processes = [_processes.Process(target=_main, args=(r, *job)) for r in range(ranks or 1)]
        for process in processes:
            process.start()
        running, end = {process.sentinel for process in processes}, time.monotonic() + DEADLINE
        while running and time.monotonic() < end and not any(Path(folder).glob("*.error")):
            running -= set(wait(running, 1))
        for process in processes:
            if process.sentinel in running:
                process.kill()
            process.join()
        errors = [f"{p.stem}: {p.read_text()}" for p in sorted(Path(folder).glob("*.error"))]
    assert not errors, errors[0]
    assert not running, "a rank hung"
    assert [r for r, process in enumerate(processes) if process.exitcode] == list(dying)


def _main(rank, module, name, args, ranks, backend, dying, folder):
    gc.freeze()  # a scan would copy every page that is shared with the server
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        body = getattr(import_module(module), name)
        if ranks:
            store, limit = (
                dist.FileStore(str(folder / "store"), ranks),
                timedelta(seconds=DEADLINE / 2),
            )
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=ranks, timeout=limit
            )
        getattr(body, "body", body)(*args)
        if ranks:
            # No rank may close its sockets while another is still reading.
            store.set(f"done {rank}", "")
            store.wait([f"done {r}" for r in range(ranks) if r not in dying])
    except BaseException:
        (folder / f"rank {rank}.error").write_text(traceback.format_exc())


def script(source, environment=None, path=()):
    """Run source in a process of its own, and give what it printed. It starts 3 s sooner than
    `rig.python`, but with PyTorch and opreg imported, and it has no orderly exit."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        run(0, _execute, textwrap.dedent(source), environment or {}, path, *outputs)
        return SimpleNamespace(**{path.name: path.read_text() for path in outputs})


def _execute(source, environment, path, stdout, stderr):
    os.environ.update(environment)
    sys.path[:0] = map(str, path)
    sys.stdout, sys.stderr = (file.open("w", buffering=1) for file in (stdout, stderr))
    exec(source, {"__name__": "__main__"})


def on_ranks(*sizes, **options):
    """Make a test of a body, to be run in a group of each size."""

    def decorate(body):
        names = list(inspect.signature(body).parameters)

        def test(ranks, **fixtures):
            run(ranks, body, *(fixtures[name] for name in names), **options)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature(
            inspect.Parameter(n, kind) for n in ["ranks", *names]
        )
        test.body = body
        return pytest.mark.parametrize("ranks", sizes)(test)

    return decorate


def place(group=None):
    """This process's rank, and the number of ranks."""
    group = None if isinstance(group, str) else group  # the tests name only the world
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


@contextmanager
def all_raise(kind, pattern):
    """The block raises on every rank, with the same message."""
    with pytest.raises(kind, match=pattern) as caught:
        yield
    if dist.is_initialized():
        messages = [None] * dist.get_world_size()
        dist.all_gather_object(messages, str(caught.value))
        assert len(set(messages)) == 1, messages
