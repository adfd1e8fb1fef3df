"""Write measured entries to a config file."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import date
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import yaml

from opreg.core.names import spelling_of
from opreg.core.op import Entry
from opreg.core.saving import replace_text
from opreg.formats.config.document import read_document
from opreg.formats.config.files import VERSION
from opreg.formats.config.value import UNITS, Value
from opreg.formats.config.version1 import NEVER, upgraded

HEADER = "# Written by `opreg tune`."
NOTES = "workload"  # under `measured`: by op and class, a fingerprint of the calls it was tuned on


def save(
    path: Path,
    backend: str,
    card: str,
    op: str,
    entries: Mapping[str, Entry],
    notes: Mapping[str, str] | None = None,
) -> None:
    """Replace the file in one step, keeping what any process has put in it for other classes."""
    path = path.resolve()
    with lock_of(path):
        earlier = _read(path)
        ops = _earlier_ops(earlier, path)
        classes = _under(ops, op)
        for shape_class, entry in entries.items():
            fields = _under(classes, shape_class)
            fields.update(config=dict(entry.config), use=entry.use, measured=True)
            if entry.use == "kernel":
                below, above = map(_size_text, (entry.native_below, entry.native_above))
                fields.update(native_below=below, native_above=above)
        measured: dict[str, object] = {**versions(), "date": date.today().isoformat()}
        if all_notes := {**_notes(earlier), **(notes or {})}:
            measured[NOTES] = all_notes
        document = {"version": VERSION, "backend": backend, "device": card, "measured": measured}
        text = yaml.safe_dump(
            document | {"ops": ops}, sort_keys=False, default_flow_style=None, width=100
        )
        replace_text(path, f"{HEADER}\n{text}")


def _earlier_ops(document: dict[str, object], path: Path) -> dict[str, object]:
    """Reworded to mean the same in the file that replaces theirs, which is a measured one."""
    is_measured, ops = bool(_under(document, "measured")), _under(document, "ops")
    tables = {op: _under(ops, op) for op in list(ops)}
    entries = [((op, name), _under(it, name)) for op, it in tables.items() for name in list(it)]
    if Value(document, path).version(VERSION) == 1:
        for _, fields in entries:
            for key, read in ("native_below", Value.size), ("measure_first", Value.flag):
                if key in fields:
                    fields[key] = read(Value(fields[key], path))
        # An op that only adds settings must not open a class that its family closed.
        closed = {of[1] for of, fields in entries if fields.get("native_below", 0) >= NEVER}
        for of, fields in entries:
            reworded = upgraded(fields, of, is_measured, is_measured and of[1] in closed)
            fields.clear()
            fields.update(reworded)
    for _, fields in () if is_measured else entries:
        fields.setdefault("measured", False)
    return ops


def _size_text(size: int | None) -> str | int | None:
    for unit, factor in reversed(UNITS.items()):
        if size and factor > 1 and size % factor == 0:
            return f"{size // factor} {unit}"
    return size


def lock_of(path: Path) -> AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(path.with_name(f".{path.name}.lock"))


def versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "triton": import_module("triton").__version__}


def notes_in(path: Path) -> dict[str, object]:
    return _notes(_read(path))


def op_names_in(path: Path) -> set[str]:
    return {name.strip() for name in _under(_read(path), "ops")}


def _read(path: Path) -> Any:
    return (read_document(path) if path.exists() else None) or {}


def _notes(document: dict[str, object]) -> dict[str, object]:
    return _under(_under(document, "measured"), NOTES)


def _under(parent: dict[str, Any], name: str) -> dict[str, Any]:
    """The mapping at `name`, in any letter case. It is a copy, since an alias may share it."""
    key = next((key for key in parent if spelling_of(key) == spelling_of(name)), name)
    found = parent.get(key)
    child = (
        {spelling_of(k) if k else k: v for k, v in found.items()} if isinstance(found, dict) else {}
    )
    parent[key] = child
    return child
