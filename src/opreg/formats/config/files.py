"""The config file format. `docs/configs.md` describes it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from opreg.core.names import spelling_of
from opreg.core.op import Op
from opreg.core.plan import Config
from opreg.formats.config.document import ConfigError, read_document
from opreg.formats.config.value import Value

VERSION = 2
MAX_CANDIDATES = 256
EVERY_CLASS = "*"

_FILE_KEYS = ("backend", "device", "architecture", "measured", "ops")
_SHARED_KEYS = ("config", "native_below", "native_above", "candidates")
_ENTRY_KEYS = {1: (*_SHARED_KEYS, "measure_first"), 2: (*_SHARED_KEYS, "use", "measured")}


class Match(IntEnum):
    """How a file fits a card. Within a folder, a closer fit wins."""

    NONE = 0
    ANY_CARD = 1
    ARCHITECTURE = 2
    SIBLING = 3  # it is for another card of the same architecture
    CARD = 4


@dataclass(frozen=True, eq=False)
class ConfigFile:
    path: Path
    version: int
    devices: tuple[str, ...]  # parts of the names of the cards that it is for
    architectures: tuple[str, ...]
    measured: Mapping[str, Any]  # where, and with what; empty if nobody measured it
    # Op or family, then shape class or `EVERY_CLASS`, then the fields that the file sets.
    entries: Mapping[str, Mapping[str, Mapping[str, Any]]]

    @property
    def audience(self) -> str:
        return " or ".join((*self.devices, *self.architectures)) or "any card"

    def match(self, card: str, architecture: str = "") -> Match:
        if any(part.casefold() in card.casefold() for part in self.devices):
            return Match.CARD
        if architecture in self.architectures:
            return Match.SIBLING if self.devices else Match.ARCHITECTURE
        return Match.NONE if self.devices or self.architectures else Match.ANY_CARD

    def fields_of(self, op: Op, shape_class: str) -> dict[str, Any] | None:
        """Setting by setting, an op wins over its family, and then a class over `EVERY_CLASS`."""
        merged: dict[str, Any] | None = None
        for name, each in product((op.family, op.name), (EVERY_CLASS, shape_class)):
            if (fields := self.entries.get(name, {}).get(each)) is not None:
                below = merged or {"config": {}}
                merged = {**below, **fields, "config": below["config"] | fields.get("config", {})}
        return merged


def yaml_files(location: Path) -> list[Path]:
    """The file itself, or the YAML files directly in a folder, by name."""
    try:
        if not location.is_dir():
            return [location]
        visible = [path for path in location.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise ConfigError(f"{location}: {error.strerror}") from None
    return sorted(path for path in visible if path.suffix.lower() in (".yaml", ".yml"))


def load_file(
    path: Path, backend: str, backends: tuple[str, ...], ops: tuple[Op, ...]
) -> ConfigFile | None:
    """Read and check a file; `None` if it is for another back end. Rereads only a changed file."""
    try:
        status = path.stat()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    return _load(path, (status.st_ino, status.st_ctime_ns, status.st_size), backend, backends, ops)


@lru_cache(maxsize=512)
def _load(
    path: Path, _stamp: object, backend: str, backends: tuple[str, ...], ops: tuple[Op, ...]
) -> ConfigFile | None:
    root = Value(read_document(path), path)
    if "calls" in root.mapping() and "ops" not in root.mapping():
        root.fail("this is a workload, and not a config file")
    fields = root.versioned_fields(VERSION, _FILE_KEYS, ["ops"])
    version = root.version(VERSION)
    stated = {key: field for key, field in fields.items() if not field.is_null()}
    if (named := stated.get("backend")) and named.name(named.data, backends, "back end") != backend:
        return None
    cards = stated["device"].items() if "device" in stated else []
    for card in cards:
        if not isinstance(card.data, str | int):
            card.fail("expected a card's name, or a part of it")

    families = {op.family: op for op in ops if op.family}
    uses = Counter(alias for op in ops for alias in op.aliases)  # a shared one names no single op
    aliases = {alias: op for op in ops for alias in op.aliases if uses[alias] == 1}
    by_name = families | {op.name: op for op in ops} | aliases
    entries: dict[str, dict[str, dict[str, Any]]] = {}
    for typed, classes in fields["ops"].fields(by_name, "op").items():
        op = by_name[typed]
        name = typed if typed in families else op.name
        if name in entries:
            classes.fail(f"{name} appears twice, under two of its names")
        found = classes.fields((*op.classes, EVERY_CLASS), "shape class")
        entries[name] = {each: _entry(op, value, version) for each, value in found.items()}
    devices = tuple(" ".join(str(card.data).split()) for card in cards)
    kinds = stated["architecture"].items() if "architecture" in stated else []
    measured = stated["measured"].mapping() if "measured" in stated else {}
    return ConfigFile(path, version, devices, tuple(map(_architecture, kinds)), measured, entries)


def _architecture(value: Value) -> str:
    name = re.sub(r"^sm_?", "sm_", spelling_of(value.data))
    if not re.fullmatch(r"sm_\d+|gfx[0-9a-f]+", name):
        value.expected("an architecture such as sm_90 or gfx942, as `opreg info` shows it")
    return name


def _entry(op: Op, value: Value, version: int) -> dict[str, Any]:
    keys = _ENTRY_KEYS[version]
    for key in map(spelling_of, value.mapping()):
        if key not in keys and key in _ENTRY_KEYS[VERSION]:
            value.fail(f"{key!r} needs `version: {VERSION}` at the top of the file")
        if key not in keys and key == "measure_first":
            value.fail(f"version {version} has `use: native` in place of {key!r}")
    entry: dict[str, Any] = {}
    for key, field in value.fields(keys, "key").items():
        if key == "config":
            settings = field.fields(op.settings, "setting").items()
            entry[key] = {name: setting.choice(op.settings[name]) for name, setting in settings}
        elif key == "candidates":
            entry[key] = tuple(_candidates(op, field))
        elif key == "use":
            entry[key] = field.choice(("kernel", "native"))
        elif key == "measured":
            entry[key] = field.choice((True, False, "config"))
        elif key == "measure_first":
            entry[key] = field.flag()
        elif key == "native_above" and field.is_null():
            entry[key] = None
        else:
            entry[key] = field.size()
    return entry


def _candidates(op: Op, value: Value) -> Iterator[Config]:
    """Each grid stands for every combination of its settings' values."""
    count = 0
    for grid in value.items():
        axes = {
            name: [item.choice(op.settings[name]) for item in values.items()]
            for name, values in grid.fields(op.settings, "setting").items()
        }
        count += prod(map(len, axes.values()))
        if count > MAX_CANDIDATES:
            value.fail(f"more than {MAX_CANDIDATES} combinations")
        yield from (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
