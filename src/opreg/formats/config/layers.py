"""Lay the config files over each other: default, vendor, architecture, card, user."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opreg.core.op import Entry, Op, Settings
from opreg.core.plan import Config
from opreg.formats.config.files import ConfigFile, Match
from opreg.formats.config.version1 import upgraded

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


def closest_last(files: Iterable[ConfigFile], card: str, architecture: str) -> list[ConfigFile]:
    return sorted(files, key=lambda file: file.match(card, architecture))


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


def entries_for(
    op: Op, files: Iterable[ConfigFile], card: str, architecture: str = ""
) -> dict[str, Entry]:
    """The op's entry for each shape class. Setting by setting, a later file wins."""
    entries = {shape_class: op.default or Entry({}) for shape_class in op.classes}
    for file in files:
        match = file.match(card, architecture)
        for shape_class in op.classes if match else ():
            if (fields := file.fields_of(op, shape_class)) is not None:
                below = entries[shape_class]
                if file.version == 1:
                    of = op.name, shape_class
                    fields = upgraded(fields, of, bool(file.measured), bool(below.measured))
                entry = _laid_over(below, fields, file)
                entries[shape_class] = _borrowed(below, entry) if match is Match.SIBLING else entry
    return entries


def _laid_over(below: Entry, fields: dict[str, Any], file: ConfigFile) -> Entry:
    measured = bool(file.measured) or below.measured
    return below._replace(
        **{"measured": measured, **fields, "config": {**below.config, **fields["config"]}}
    )


def _borrowed(below: Entry, sibling: Entry) -> Entry:
    """Another card's settings. Its narrow wins may not hold here, so it opens no further calls."""
    aboves = [each.native_above for each in (below, sibling) if each.native_above is not None]
    return sibling._replace(
        use="native" if below.use == "native" else sibling.use,
        native_below=max(below.native_below, sibling.native_below),
        native_above=min(aboves, default=None),
        measured=below.measured,
    )
