"""Find the config files, and lay them over each other: default, vendor, card, user."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from opreg.core.op import Entry, Op
from opreg.settings.files import ConfigFile


def shipped_folder() -> Path:
    """`configs/` lies inside an installed package, and beside `src/` in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "configs", package.parents[1] / "configs"):
        if (folder / "default").is_dir():
            return folder
    raise FileNotFoundError(f"opreg's configs are missing from {package}; reinstall it")


def cards_last(files: Iterable[ConfigFile | None]) -> list[ConfigFile]:
    return sorted(filter(None, files), key=lambda file: bool(file.devices))


def entries_for(op: Op, files: Iterable[ConfigFile], device_name: str) -> dict[str, Entry]:
    """The op's entry for each shape class. Setting by setting, a later file wins, and within a
    file the op wins over its family.
    """
    entries = {shape_class: op.default or Entry({}) for shape_class in op.classes}
    for file in files:
        for name in (op.family, op.name) if file.serves(device_name) else ():
            for shape_class, fields in file.entries.get(name, {}).items():
                if (below := entries.get(shape_class)) is None:
                    continue  # an override that shares the settings may have fewer classes
                config = {**below.config, **fields.get("config", {})}
                measured = below.measured or bool(file.measured)
                changes = {**fields, "config": config, "measured": measured}
                entries[shape_class] = below._replace(**changes)
    return entries
