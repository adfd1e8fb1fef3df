"""A home and an installation that cannot be written to."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rig import CARD

import opreg
from opreg.core import folders
from opreg.formats.config.layers import shipped_folder
from opreg.runtime import gate

# Modes mean nothing to root, until it gives up the right to override them.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)

SCRIPT = """
import os, warnings, torch, opreg
from opreg.runtime import profile
from opreg.runtime.detect import detect, known_backends
from contextlib import suppress
from dataclasses import replace

assert not os.access(os.environ["HOME"], os.W_OK) and not os.access(opreg.__path__[0], os.W_OK)
card = detect()
x = torch.ones(64, device=card.device_type if card else "cpu")
with opreg.use(simulate=not card, force=True), opreg.record() as log:
    torch.cat([x + x, x])
assert [row.path for row in log.rows] == ["triton", "triton"], log
with opreg.use(backend="ascend", simulate=True, autotune=True):
    assert torch.cat([torch.ones(8)] * 2).sum() == 16
if not card:  # open one as a call would, and build into Triton's cache
    profile._open(replace(known_backends()["nvidia"], open=str), x.device)
    from triton.runtime.build import compile_module_from_src as build
    with suppress(ImportError):  # it is no Python module
        build("", "opreg_empty")
"""


def read_only(folder):
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def test_kernels_run_with_a_read_only_home_and_installation(tmp_path, temporary):
    site, home = tmp_path / "site", tmp_path / "home"
    shutil.copytree(opreg.__path__[0], site / "opreg")
    shutil.copytree(shipped_folder(), site / "opreg/configs", dirs_exist_ok=True)
    assert gate.why_missing() is None
    (home / ".cache/opreg/gate").mkdir(parents=True)
    shutil.copy(gate.build.library_path(), home / ".cache/opreg/gate")
    read_only(site)
    read_only(home)
    moved = ("XDG_", "TRITON_CACHE_DIR", "TRITON_HOME", "TORCH_EXTENSIONS_DIR")
    env = {name: value for name, value in os.environ.items() if not name.startswith(moved)}
    env |= {"HOME": str(home), "TMPDIR": str(temporary)}
    env["PYTHONPATH"] = os.pathsep.join([str(site), *sys.path])
    command = [*AS_A_USER, sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "could not save what it tuned" in result.stderr
    assert list(temporary.rglob("*.cubin" if CARD else "opreg_empty*.so"))


def test_what_a_read_only_triton_cache_holds_stays_in_use(tmp_path, temporary, monkeypatch):
    baked = tmp_path / "baked"
    for name in ("kept", "lost", "failed"):
        (baked / name).mkdir(parents=True)
    for name in ("kept", "lost"):
        (baked / name / "kernel").write_text(name)
    monkeypatch.setattr(os, "access", lambda path, mode: path != baked)

    def entries_at_start():
        monkeypatch.setenv("TRITON_CACHE_DIR", str(baked))
        folders.make_triton_cache_writable()
        cache = Path(os.environ["TRITON_CACHE_DIR"])
        assert cache.is_relative_to(temporary)
        return sorted((entry / "kernel").read_text() for entry in cache.iterdir())

    assert entries_at_start() == ["kept", "lost"]
    shutil.rmtree(baked / "lost")
    assert entries_at_start() == ["kept"]


def test_a_stand_in_that_others_can_write_to_is_not_used(tmp_path, temporary):
    planted = temporary / f"opreg-{os.geteuid()}"
    planted.mkdir()
    planted.chmod(0o777)
    (tmp_path / "file").touch()
    stand_in = folders.writable(tmp_path / "file/cache")
    assert stand_in.is_relative_to(temporary)
    assert not stand_in.is_relative_to(planted)
    assert folders.writable(tmp_path / "cache") == tmp_path / "cache"
