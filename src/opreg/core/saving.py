"""Save a file so that no reader, and no crash, finds half of it."""

from __future__ import annotations

import os
from itertools import count
from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # which would name the draft
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def name_for_original(path: Path) -> Path:
    """A free name under which to keep a file that is about to be replaced."""
    names = (path.with_name(f"{path.name}.{number}.orig") for number in count(1))
    return next(name for name in names if not name.exists())
