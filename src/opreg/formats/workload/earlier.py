"""What an earlier job recorded. It stays until this job has calls to save, then moves aside."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from opreg.core.saving import name_for_original


def stamp_of(path: Path) -> str | None:
    """Saving makes a new file, so the stamp stays only until some process of this job has saved."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"


def set_aside(path: Path, stamp: str) -> None:
    """Hold the path's lock. The new name is no YAML file's, so reading the folder skips it."""
    if stamp_of(path) == stamp:
        file = path.resolve()
        with suppress(FileNotFoundError):  # a rank on another machine was faster
            kept = file.rename(name_for_original(file))
            print(f"opreg: the earlier {path.name} is now {kept}", file=sys.stderr)
