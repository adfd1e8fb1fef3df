"""The workload file format, version 1. `docs/workloads.md` describes it."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml

from opreg.core.saving import replace_text
from opreg.formats.config.document import ConfigError, read_document
from opreg.formats.config.files import yaml_files
from opreg.formats.config.value import Value
from opreg.formats.workload.calls import (
    RecordedCall,
    RecordedTensor,
    Workload,
    map_leaves,
    merge,
    row_major,
)
from opreg.formats.workload.fold import fold

VERSION = 1
MAX_BYTES = 8 * 2**20
MAX_VALUES = 2_000_000
ROOM = 400_000  # what `save` folds to, by `fold.weight`: well within both limits

_CALL_KEYS = tuple(each.name for each in fields(RecordedCall))
_TENSOR_KEYS = tuple(each.name for each in fields(RecordedTensor))
_CONSTANTS = {
    name: value
    for name, value in vars(torch).items()
    if isinstance(value, torch.layout | torch.memory_format)
}


def load(*paths: Path) -> Workload:
    """Read files and merge them. A folder stands for its YAML files, and a file that is not there
    for those that ranks recorded under its name.
    """
    files = {os.path.realpath(file): file for path in paths for file in _files_at(path)}
    return merge([_load(file) for file in files.values()])


def rank_path(path: Path, rank: int | str) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def save(workload: Workload, path: Path, room: int = ROOM) -> None:
    """Replace the file in one step. The calls that move the most bytes come first."""
    calls = sorted(fold(workload.calls, room), key=lambda call: -call.count * call.bytes)
    head = {"version": VERSION, "backend": workload.backend, "device": workload.device}
    document = head | {"calls": [_written(call) for call in calls]}
    text = yaml.dump(
        document, Dumper=yaml.CSafeDumper, sort_keys=False, default_flow_style=None, width=100
    )
    replace_text(path, "# A workload, as `opreg run --record` saves it.\n" + text)


def need_replaceable(path: Path) -> None:
    """Refuse to write over anything but a workload, such as a script that was named by mistake."""
    if not path.parent.is_dir():
        raise ConfigError(f"{path}: there is no folder {path.parent}")
    try:
        if not path.is_file():
            raise ConfigError("it is not a file")
        if path.stat().st_size:
            _load(path)
    except (FileNotFoundError, ConfigError) as error:
        if path.exists():  # by now: another rank may have removed it
            raise ConfigError(f"{path} is no workload, so opreg leaves it be ({error})") from None


def _files_at(path: Path) -> Sequence[Path]:
    if not path.exists():
        pattern = rank_path(Path(glob.escape(path.name)), "[0-9]*").name
        return sorted(path.parent.glob(pattern)) or [path]
    if not (files := yaml_files(path)):
        raise ConfigError(f"{path}: the folder holds no .yaml or .yml file")
    return files


def _written(call: RecordedCall) -> dict[str, Any]:
    entry = {name: getattr(call, name) for name in _CALL_KEYS}
    entry["args"] = map_leaves(_written_value, call.args)
    entry["kwargs"] = dict(zip(call.kwargs, map_leaves(_written_value, call.kwargs.values())))
    entry["default_dtype"] = call.default_dtype != torch.float32 and _name(call.default_dtype)
    return {name: value for name, value in entry.items() if value or name in ("args", "count")}


def _written_value(value: Any) -> Any:
    if type(value) is RecordedTensor:
        unusual = {
            "strides": value.strides != row_major(value.shape) and list(value.strides),
            "misalignment": value.misalignment,
            "on_host": value.on_host,
        }
        layout = _OneLine(dtype=_name(value.dtype), shape=list(value.shape))
        layout.update((name, each) for name, each in unusual.items() if each)
        return layout
    if isinstance(value, torch.dtype):
        return {"dtype": _name(value)}
    if isinstance(value, torch.layout | torch.memory_format):
        return {"torch": _name(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return value if type(value) in (bool, int, float, type(None)) else str(value)


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


class _OneLine(dict[str, Any]):
    pass


yaml.CSafeDumper.add_representer(
    _OneLine, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, True)
)


def _load(path: Path) -> Workload:
    root = Value(read_document(path, MAX_BYTES, MAX_VALUES), path)
    keys = {str(key).strip().casefold() for key in root.mapping()}
    if "ops" in keys and "calls" not in keys:
        root.fail("this is a config file, and not a workload from `opreg run --record`")
    found = root.versioned_fields(VERSION, ("backend", "device", "calls"), ("calls",))
    calls = [] if found["calls"].is_null() else list(map(_call, found["calls"].items()))
    return Workload(calls, _text(found.get("backend")).lower(), _text(found.get("device")))


def _text(value: Value | None) -> str:
    if value is None or value.data is None:
        return ""
    if isinstance(value.data, list | dict):
        value.expected("text")
    return str(value.data).strip()


def _call(entry: Value) -> RecordedCall:
    found = entry.fields(_CALL_KEYS, "key", ("op", "args"))
    readers: dict[str, Any] = {
        "op": lambda value: _text(value).lower() or value.expected("an op's name"),
        "overload": _overload,
        "args": lambda value: list(map(_argument, value.items())),
        "kwargs": lambda value: {
            str(name).strip().lower(): _argument(value.child(name, data))
            for name, data in value.mapping().items()
        },
        "count": Value.count,
        "similar": Value.count,
        "path": lambda value: value.choice(("triton", "native")),
        "reason": _text,
        "shape_class": lambda value: _text(value).lower(),
        "deterministic": Value.flag,
        "default_dtype": Value.dtype,
    }
    read: dict[str, Any] = {"overload": ""}
    call = RecordedCall(**read | {name: readers[name](value) for name, value in found.items()})
    if call.similar > call.count:
        found["similar"].fail(f"{call.similar} is more than the count, {call.count}")
    return call


def _overload(value: Value) -> str:
    """As this PyTorch spells it. One that it lacks stays, as the file may be another's."""
    name, _, variant = _text(value).lower().removeprefix("aten::").partition(".")
    if variant in ("", "default"):
        return name
    known: list[str] = getattr(getattr(torch.ops.aten, name, None), "overloads", list)()
    return f"{name}.{next((each for each in known if each.lower() == variant), variant)}"


def _argument(value: Value) -> Any:
    data = value.data
    if isinstance(data, list):
        return list(map(_argument, value.items()))
    if isinstance(data, str):
        return _unquoted(data)
    if not isinstance(data, dict):
        if not isinstance(data, int | float | None):
            value.expected("a tensor, a number, a list or text")
        return data
    found = value.fields((*_TENSOR_KEYS, "torch", "complex"))
    if found.keys() == {"dtype"}:
        return found["dtype"].dtype()
    if found.keys() == {"torch"}:
        typed = _text(found["torch"]).lower().removeprefix("torch.")
        return _CONSTANTS[value.name(typed, _CONSTANTS, "layout or memory format")]
    if found.keys() == {"complex"}:
        parts = list(map(_argument, found["complex"].items()))
        if len(parts) != 2 or not all(isinstance(part, int | float) for part in parts):
            found["complex"].expected("a real and an imaginary part")
        return complex(*parts)
    return _tensor(value.fields(_TENSOR_KEYS, "key", ("dtype", "shape")))


def _unquoted(text: str) -> Any:
    """No op takes a number or a flag as text. YAML itself reads `1e-5` as text."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    word = text.strip().lower()
    if text == "None":  # as Python spells it; `none` is text to GELU
        return None
    return {"true": True, "false": False, "null": None}.get(word, word)


def _tensor(found: dict[str, Value]) -> RecordedTensor:
    shape = found["shape"].counts()
    if len(shape) > 64:
        found["shape"].fail("a tensor has 64 dims at most")
    strides = found["strides"].counts() if "strides" in found else row_major(shape)
    if len(strides) != len(shape):
        found["strides"].fail(f"{len(strides)} strides do not fit {len(shape)} dims")
    misalignment = found["misalignment"].count() if "misalignment" in found else 0
    if misalignment > 15:
        found["misalignment"].expected("the bytes past a 16-byte boundary")
    on_host = "on_host" in found and found["on_host"].flag()
    return RecordedTensor(shape, strides, found["dtype"].dtype(), misalignment, on_host)
