"""Building the gate, and doing without it."""

import multiprocessing
import os
import shutil
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ranks import script
from torch.utils import cpp_extension

from opreg.runtime import gate
from opreg.runtime.gate import build


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a loader that copies the built gate. Gives the file of its calls."""
    assert gate.why_missing() is None
    built, calls = build.library_path(), tmp_path / "calls"

    def load(name, sources, build_directory, **_):
        (Path(build_directory) / "lock").touch(exist_ok=False)  # the real one would wait for ever
        with calls.open("a") as file:
            file.write("built\n")
        if os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)
        return SimpleNamespace(__file__=shutil.copy(built, build_directory))

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cpp_extension, "load", load)
    monkeypatch.setattr(build, "_import", lambda library: library.read_bytes())
    return calls


def in_processes(count):
    processes = [
        multiprocessing.get_context("fork").Process(target=build.load) for _ in range(count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_eight_ranks_build_once_even_after_a_builder_was_killed(builds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        assert in_processes(1) == [-signal.SIGKILL]
    assert in_processes(8) == [0] * 8
    assert builds.read_text().split() == ["built"] * 2
    assert {path.suffix for path in build.cache_folder().iterdir()} <= {".so", ".lock"}


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_ranks_share_one_build_where_the_cache_cannot_be_written(builds, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert in_processes(2) == [0, 0]
    assert builds.read_text().split() == ["built"]


def test_the_cache_is_keyed_on_the_source_and_on_torch_but_not_on_a_path(tmp_path, monkeypatch):
    original = build.library_path()
    monkeypatch.setattr(build, "SOURCES", Path(shutil.copytree(build.SOURCES, tmp_path / "copy")))
    assert build.library_path() == original
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "2.99.0")
        assert build.library_path() != original
    (build.SOURCES / "call.h").write_text("")
    assert build.library_path() != original


def test_a_failed_build_is_told_briefly_and_leaves_its_log(builds, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Error building\n" + "noise\n" * 99 + "a.h:1: error: it is too old\n")

    monkeypatch.setattr(cpp_extension, "load", fail)
    with pytest.raises(build.BuildError, match=r"^a.h:1: error: it is too old .*\.log"):
        build.load()
    assert "noise" in build.library_path().with_suffix(".log").read_text()


def test_without_a_compiler_only_gated_ops_stay_unpatched_and_that_is_said_once(one_rig, tmp_path):
    source = f"""
        import warnings, torch, opreg
        from opreg import plugin
        warnings.simplefilter("always")
        plugin.op("neg")(lambda target, input: None)
        before = torch._C._dispatch_dump("aten::neg")
        x = torch.ones(8, device="{one_rig.device}")
        for force in (False, True):
            opreg.enable(simulate={one_rig.simulate}, force=force)
        with opreg.record() as log:
            assert torch.cat([-x * 2, x]).sum() == -8
            torch.cat([x[:4]], out=x.new_empty(4))
            assert torch.cat([x, x.cfloat()]).is_complex()
        assert [row.path for row in log.rows] == ["triton", "triton", "native"], log
        assert torch._C._dispatch_dump("aten::neg") == before
        ops = opreg.ops().values()
        assert {{op.name for op in ops if op.patched}} == {{"cat", "gather"}}
        assert all(op.needs_gate for op in ops if op.overloads and not op.patched)
    """
    result = script(source, {"CXX": "absent++", "TORCH_EXTENSIONS_DIR": str(tmp_path)})
    assert result.stderr.count("there is no C++ compiler (absent++)") == 1


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda whole: whole[:9000], lambda whole: whole[:99] + b"!" + whole[100:]],
    ids=["empty", "cut short", "corrupt"],
)
def test_a_damaged_gate_is_built_again_and_never_loaded(builds, damage):
    build.load()
    library = build.library_path()
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    build.load()
    assert build.load() == whole
    assert builds.read_text().split() == ["built"] * 2
