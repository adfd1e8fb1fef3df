"""Have Triton build again what is cut short in its cache, as after a crash or a full disk.

It would load such a C module and die of SIGBUS, and fail on such a kernel for good.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any


@cache
def pass_over_damaged_files() -> None:
    from triton.runtime.cache import FileCacheManager as Manager

    Manager.get_file = _checked(Manager.get_file, lambda path: [path])
    Manager.get_group = _checked(Manager.get_group, dict.values)


def _checked(look_up: Callable[..., Any], paths_in: Callable[[Any], Any]) -> Callable[..., Any]:
    @wraps(look_up)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            found = look_up(*args, **kwargs)
            for path in paths_in(found) if found else ():
                _need_whole(Path(path))
        except (ValueError, struct.error, FileNotFoundError):
            return None
        return found

    return checked


def _need_whole(path: Path) -> None:
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix in (".so", ".cubin", ".hsaco"):
        with path.open("rb") as file:
            # A 64-bit ELF file ends with its tables of segments and sections.
            magic, *starts, size, count, section, sections = struct.unpack(
                "<5s27xQQ6xHHHH2x", file.read(64)
            )
        end = max(starts[0] + size * count, starts[1] + section * sections)
        if magic != b"\x7fELF\x02" or path.stat().st_size < end:
            raise ValueError(f"{path} is cut short")
