"""FlagGems' `record=True`: a text file with a line for each call, written as it happens."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from opreg.core.folders import writable
from opreg.runtime import report

Location = str | os.PathLike[str] | None


class _Lines(report.Log):
    def __init__(self, file: TextIO, once: bool) -> None:
        super().__init__()
        self._file = file
        self._written: set[tuple[str, str]] | None = set() if once else None

    def add(self, key: Hashable, make: Callable[[], report.Seen]) -> None:
        call = make().call
        if self._written is not None:
            if (call.op, call.path) in self._written:
                return
            self._written.add((call.op, call.path))
        why = f" ({call.reason})" if call.path == "native" else ""
        self._file.write(f"[DEBUG] opreg.{call.op}: {call.path}{why}\n")


@contextmanager
def call_log(path: Location, once: bool) -> Iterator[None]:
    path = path or writable(Path(os.path.expanduser("~/.flaggems"))) / "oplist.log"
    with (
        open(path, "w", buffering=1, encoding="utf-8") as file,
        report.attached(_Lines(file, once)),
    ):
        yield
