"""Find the config files, and lay them over each other: default, few cores, vendor, card, user."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opreg.core.op import Entry, Op, Settings
from opreg.core.plan import Config
from opreg.formats.config.files import ConfigFile

# `configs/few_cores/` is written for a buffer of this size, which these settings follow.
MODEL_BUFFER_BYTES = 192 * 1024
SIZES = ("BLOCK", "WIDTH", "COLUMNS", "TILE_BYTES", "ROW_BYTES")
MOST_GROWTH = 2  # larger tiles would leave cores idle


def shipped_folder() -> Path:
    """`configs/` lies inside an installed package, and beside `src/` in a checkout."""
    package = Path(__file__).resolve().parents[2]
    for folder in (package / "configs", package.parents[1] / "configs"):
        if (folder / "default").is_dir():
            return folder
    raise FileNotFoundError(f"opreg's configs are missing from {package}; reinstall it")


def cards_last(files: Iterable[ConfigFile | None]) -> list[ConfigFile]:
    return sorted(filter(None, files), key=lambda file: bool(file.devices))


def fitted(file: ConfigFile, ops: Mapping[str, Op], buffer_bytes: int) -> ConfigFile:
    """A file of `configs/few_cores/`, with its tiles scaled to a core's buffer."""
    scale = min(buffer_bytes / MODEL_BUFFER_BYTES, MOST_GROWTH)
    settings = {name: op.settings for op in ops.values() for name in (op.name, op.config_name)}
    entries = {
        name: {each: _scaled(fields, settings[name], scale) for each, fields in classes.items()}
        for name, classes in file.entries.items()
    }
    return replace(file, entries=entries)


def _scaled(fields: Mapping[str, Any], settings: Settings, scale: float) -> dict[str, Any]:
    def size(name: str, value: int) -> int:
        allowed = settings[name]
        return max((each for each in allowed if each <= value * scale), default=min(allowed))

    def config(given: Config) -> Config:
        return {n: size(n, value) if n in SIZES else value for n, value in given.items()}

    scaled = dict(fields)
    if "config" in fields:
        scaled["config"] = config(fields["config"])
    if "candidates" in fields:
        scaled["candidates"] = tuple(map(config, fields["candidates"]))
    return scaled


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
