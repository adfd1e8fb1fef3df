"""Somewhere to compile into where the home folder is read-only, as in many containers."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import gettempdir, mkdtemp


def writable(folder: Path) -> Path:
    """`folder`, created; or else a stand-in for it that this user's other processes share."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    stand_in = _private_folder(gettempdir()).joinpath(*Path(os.path.abspath(folder)).parts[1:])
    stand_in.mkdir(parents=True, exist_ok=True)
    return stand_in


def make_triton_cache_writable() -> None:
    """Triton compiles nothing without its cache. What a read-only one holds stays in use."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    wanted = Path(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache").absolute()
    with suppress(OSError):  # with nowhere to write, compiles fail, and the calls go native
        if (folder := writable(wanted)) != wanted:
            os.environ["TRITON_CACHE_DIR"] = str(folder)
            _link_entries(wanted, folder)


def _link_entries(source: Path, folder: Path) -> None:
    for link in folder.iterdir():
        if not os.path.exists(link):  # to an entry that the source has since lost
            link.unlink(missing_ok=True)
    for entry in source.iterdir():
        with suppress(OSError):
            if any(entry.iterdir()):  # a compile that failed leaves an empty one
                (folder / entry.name).symlink_to(entry)


@cache
def _private_folder(temporary: str) -> Path:
    """Code is loaded from it, so one that anybody else could have written to is passed over."""
    folder = Path(temporary, f"opreg-{os.geteuid()}")
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077:
        return folder
    return Path(mkdtemp(prefix="opreg-", dir=temporary))
