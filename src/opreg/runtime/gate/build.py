"""Build the gate with PyTorch's extension loader, once for each version of it and of PyTorch."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import sys
import sysconfig
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from tempfile import mkdtemp
from types import ModuleType

import torch

from opreg.core.folders import writable
from opreg.core.progress import progress
from opreg.runtime.gate import shortcuts
from opreg.runtime.registry import portable_ops

NAME = "opreg_gate"
SOURCES = Path(__file__).parent
DIGEST_BYTES = 32


class BuildError(RuntimeError):
    """The gate cannot be built here."""


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or user_cache_path("opreg") / "gate")


def library_path() -> Path:
    from opreg import __version__  # which stands for the list of overloads

    built_for = f"{__version__} {torch.version.git_version} {sysconfig.get_platform()}"
    digest = hashlib.sha256(built_for.encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    version = f"torch-{torch.__version__}-{sys.implementation.cache_tag}{sys.abiflags}"
    return cache_folder() / f"{NAME}-{version}-{digest.hexdigest()[:16]}.so"


def load() -> ModuleType:
    library = library_path()
    if is_whole(library):
        return _import(library)
    library = writable(library.parent) / library.name
    if not is_whole(library):
        from filelock import FileLock

        compiler = os.environ.get("CXX") or "c++"
        if shutil.which(compiler.split()[0]) is None:
            raise BuildError(f"there is no C++ compiler ({compiler}); install one, or set CXX")
        # The system frees this lock when its holder is killed. The loader's own lock would stay
        # for good, so each build gets a folder of its own.
        with progress("building its C++ gate, once"), FileLock(library.with_suffix(".lock")):
            if not is_whole(library):
                return _build(library)
    return _import(library)


def is_whole(library: Path) -> bool:
    """Loading one that is cut short or corrupt kills the process, so each ends with its digest."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-DIGEST_BYTES]).digest() == content[-DIGEST_BYTES:]


def _seal(built: Path) -> Path:
    digest = hashlib.sha256(built.read_bytes()).digest()
    with built.open("ab") as file:  # loaders read no further than a library's tables
        file.write(digest)
    return built


def _import(library: Path) -> ModuleType:
    spec = spec_from_file_location(NAME, library)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build(library: Path) -> ModuleType:
    from torch.utils import cpp_extension

    for abandoned in library.parent.glob(f"{library.stem}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = Path(mkdtemp(prefix=f"{library.stem}-", dir=library.parent))
    if shutil.which("ninja") is None:  # pip's, in an environment that was not activated
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    # Conda's PyTorch keeps pybind11 with the environment's headers, and not with its own.
    last_resort = shlex.quote(f"-idirafter{sys.prefix}/include")
    listed = shortcuts.write_units(shortcuts.called_often(portable_ops().values()), folder)
    try:
        module = cpp_extension.load(
            NAME,
            [*map(str, [*sorted(SOURCES.glob("*.cpp")), *listed])],
            extra_include_paths=[str(SOURCES)],
            extra_cflags=["-O2", "-DNDEBUG", "-fvisibility=hidden", last_resort],
            build_directory=str(folder),
        )
        _seal(Path(module.__file__)).replace(library)
    except RuntimeError as error:
        log = library.with_suffix(".log")
        log.write_text(str(error), encoding="utf-8")
        lines = str(error).splitlines()
        cause = next((line for line in lines if "error:" in line), lines[0])
        raise BuildError(f"{cause} (all of it is in {log})") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return module
