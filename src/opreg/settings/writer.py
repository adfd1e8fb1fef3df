"""Write measured entries to a config file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import date
from importlib import import_module
from pathlib import Path

import torch
import yaml

from opreg.core.op import Entry
from opreg.settings.document import read_document
from opreg.settings.files import VERSION


def save(path: Path, backend: str, card: str, op: str, entries: Mapping[str, Entry]) -> None:
    """Replace the file in one step, keeping what it holds for other ops and shape classes."""
    earlier = (read_document(path) if path.exists() else None) or {}
    ops = _under(earlier, "ops")
    classes = _under(ops, op)
    for shape_class, entry in entries.items():
        _under(classes, shape_class).update(
            config=dict(entry.config),
            native_below=entry.native_below,
            native_above=entry.native_above,
        )
    measured = {
        "torch": str(torch.__version__),
        "triton": import_module("triton").__version__,
        "date": date.today().isoformat(),
    }
    document = {"version": VERSION, "backend": backend, "device": card, "measured": measured}
    text = yaml.safe_dump(
        document | {"ops": ops}, sort_keys=False, default_flow_style=None, width=100
    )
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text("# Written by `opreg tune`.\n" + text, encoding="utf-8")
    draft.replace(path)


def _under(parent: dict[str, object], name: str) -> dict[str, object]:
    """The mapping at `name`, in any letter case. It is a copy, since an alias may share it."""
    key = next((key for key in parent if str(key).strip().casefold() == name.casefold()), name)
    found = parent.get(key)
    child = (
        {str(k).lower() if k else k: v for k, v in found.items()} if isinstance(found, dict) else {}
    )
    parent[key] = child
    return child
