"""The config file format, version 1. `docs/configs.md` describes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from opreg.core.op import Op
from opreg.core.plan import Config
from opreg.formats.config.document import ConfigError, read_document
from opreg.formats.config.value import Value

VERSION = 1
MAX_CANDIDATES = 256

_FILE_KEYS = ("backend", "device", "measured", "ops")
_ENTRY_KEYS = ("config", "native_below", "native_above", "measure_first", "candidates")


@dataclass(frozen=True, eq=False)
class ConfigFile:
    path: Path
    devices: tuple[str, ...]  # parts of the names of the cards that it is for; none for any
    measured: Mapping[str, Any]  # where, and with what; empty if nobody measured it
    # Op or family, then shape class, then those fields of an `Entry` that the file sets.
    entries: Mapping[str, Mapping[str, Mapping[str, Any]]]

    def serves(self, device_name: str) -> bool:
        name = device_name.casefold()
        return not self.devices or any(part.casefold() in name for part in self.devices)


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
    stated = {key: field for key, field in fields.items() if not field.is_null()}
    if (named := stated.get("backend")) and named.name(named.data, backends, "back end") != backend:
        return None
    cards = stated["device"].items() if "device" in stated else []
    for card in cards:
        if not isinstance(card.data, str | int):
            card.fail("expected a card's name, or a part of it")

    families = {op.family: op for op in ops if op.family}
    by_name = families | {name: op for op in ops for name in (op.name, *op.aliases)}
    entries: dict[str, dict[str, dict[str, Any]]] = {}
    for typed, classes in fields["ops"].fields(by_name, "op").items():
        op = by_name[typed]
        name = typed if typed in families else op.name
        if name in entries:
            classes.fail(f"{name} appears twice, under two of its names")
        found = classes.fields(op.classes, "shape class")
        entries[name] = {shape_class: _entry(op, value) for shape_class, value in found.items()}
    devices = tuple(" ".join(str(card.data).split()) for card in cards)
    measured = stated["measured"].mapping() if "measured" in stated else {}
    return ConfigFile(path, devices, measured, entries)


def _entry(op: Op, value: Value) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for key, field in value.fields(_ENTRY_KEYS, "key").items():
        if key == "config":
            settings = field.fields(op.settings, "setting").items()
            entry[key] = {name: setting.choice(op.settings[name]) for name, setting in settings}
        elif key == "candidates":
            entry[key] = tuple(_candidates(op, field))
        elif key == "measure_first":
            entry[key] = field.flag()
        elif key == "native_above" and field.is_null():
            entry[key] = None
        else:
            entry[key] = field.count()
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
