"""The config file format, version 1. `docs/configs.md` describes it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NoReturn

from opreg.core.names import match_name
from opreg.core.op import FLAG, Op
from opreg.core.plan import Config
from opreg.settings.document import ConfigError, read_document

VERSION = 1
MAX_CANDIDATES = 256

_FILE_KEYS = ("version", "backend", "device", "measured", "ops")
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


@dataclass(frozen=True)
class _Value:
    """A part of a file that knows where it stands, for error messages."""

    data: Any
    path: Path
    keys: tuple[str, ...] = ()

    def fail(self, problem: str) -> NoReturn:
        where = f" at {'.'.join(self.keys)}:" if self.keys else ""
        raise ConfigError(f"{self.path}:{where} {problem}") from None

    def child(self, key: object, data: Any) -> _Value:
        return _Value(data, self.path, (*self.keys, str(key)))

    def name(self, typed: object, names: Iterable[str], kind: str) -> str:
        try:
            return match_name(typed, names, kind)
        except ValueError as error:
            self.fail(str(error))

    def mapping(self) -> dict[Any, Any]:
        if not isinstance(self.data, dict | None):
            self.fail(f"expected keys and values, found {self.data!r:.60}")
        return self.data or {}

    def fields(self, names: Iterable[str], kind: str) -> dict[str, _Value]:
        items = self.mapping().items()
        return {self.name(key, names, kind): self.child(key, data) for key, data in items}

    def items(self) -> list[_Value]:
        if not isinstance(self.data, list):
            return [self]
        return [self.child(index, data) for index, data in enumerate(self.data)]

    def count(self) -> int:
        text = str(self.data).strip().removesuffix(".0")
        if not text.isdecimal() or len(text) > 20:
            self.fail(f"expected a whole number of 0 or more, found {self.data!r:.60}")
        return int(text)

    def choice(self, allowed: Sequence[Any]) -> Any:
        if type(allowed[0]) is not int:
            by_name = {str(value).lower(): value for value in allowed}
            return by_name[self.name(self.data, by_name, "value")]
        number = self.count()
        if number not in allowed:
            nearest = min(allowed, key=lambda value: abs(value - number))
            self.fail(f"{number} is not allowed; the nearest valid value is {nearest}")
        return number


def yaml_files(location: Path) -> list[Path]:
    """The file itself, or the YAML files directly in a folder, by name."""
    if not location.is_dir():
        return [location]
    visible = (path for path in location.iterdir() if not path.name.startswith("."))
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
    root = _Value(read_document(path), path)
    stated = {str(key).strip().casefold(): data for key, data in root.mapping().items()}
    # First, since a later format's keys would only give a misleading error.
    if (version := root.child("version", stated.get("version", VERSION))).count() != VERSION:
        version.fail(f"this opreg reads version {VERSION}, not {version.data}")
    fields = root.fields(_FILE_KEYS, "key")
    for required in ("version", "ops"):
        if required not in fields:
            root.fail(f"the key {required!r} is missing")
    if stated.get("backend") is not None:
        if fields["backend"].name(stated["backend"], backends, "back end") != backend:
            return None
    cards = fields["device"].items() if stated.get("device") is not None else []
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
    measured = fields["measured"].mapping() if "measured" in fields else {}
    return ConfigFile(path, devices, measured, entries)


def _entry(op: Op, value: _Value) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for key, field in value.fields(_ENTRY_KEYS, "key").items():
        if key == "config":
            settings = field.fields(op.settings, "setting").items()
            entry[key] = {name: setting.choice(op.settings[name]) for name, setting in settings}
        elif key == "candidates":
            entry[key] = tuple(_candidates(op, field))
        elif key == "measure_first":
            entry[key] = field.choice(FLAG)
        elif key == "native_above" and field.data is None:
            entry[key] = None
        else:
            entry[key] = field.count()
    return entry


def _candidates(op: Op, value: _Value) -> Iterator[Config]:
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
