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

from opreg.core.op import Entry
from opreg.core.saving import replace_text
from opreg.formats.config.document import read_document
from opreg.formats.config.files import VERSION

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
        ops = _under(earlier, "ops")
        classes = _under(ops, op)
        for shape_class, entry in entries.items():
            _under(classes, shape_class).update(
                config=dict(entry.config),
                native_below=entry.native_below,
                native_above=entry.native_above,
            )
        measured: dict[str, object] = {**versions(), "date": date.today().isoformat()}
        if all_notes := {**_notes(earlier), **(notes or {})}:
            measured[NOTES] = all_notes
        document = {"version": VERSION, "backend": backend, "device": card, "measured": measured}
        text = yaml.safe_dump(
            document | {"ops": ops}, sort_keys=False, default_flow_style=None, width=100
        )
        replace_text(path, f"{HEADER}\n{text}")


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


def _under(parent: dict[str, object], name: str) -> dict[str, object]:
    """The mapping at `name`, in any letter case. It is a copy, since an alias may share it."""
    key = next((key for key in parent if str(key).strip().casefold() == name.casefold()), name)
    found = parent.get(key)
    child = (
        {str(k).lower() if k else k: v for k, v in found.items()} if isinstance(found, dict) else {}
    )
    parent[key] = child
    return child
