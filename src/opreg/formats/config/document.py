"""Read a YAML file as plain data, within limits.

The data is built straight from the parser's events. Nothing recurses, an alias is weighed before
anything walks it, and a large file loads several times faster than through `yaml.load`.
"""

from __future__ import annotations

from functools import lru_cache
from json import detect_encoding
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from opreg.core.names import spelling_of

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # with aliases expanded, as is the depth
MAX_DEPTH = 16
_LONG_TEXT = 256  # so many characters weigh as one more value, and are never a number

_STANDARD = "tag:yaml.org,2002:"
_COLLECTION_TAGS = {None, "!", *(_STANDARD + tag for tag in ("map", "seq", "set", "omap", "pairs"))}
_MERGE = object()  # the key `<<`
_HINTS = {
    "\t": "there is a tab: indent with spaces",
    "\xa0": "there is a no-break space: type a plain one",
    "```": "remove the Markdown fence",
    " *:": 'write "*" in quotes',
}


class ConfigError(ValueError):
    """A file cannot be used. The message names the file, and the key or the line."""


class _Problem(Exception):
    """What is wrong at the event that was read last."""


class _Anchored(NamedTuple):
    data: Any
    values: int
    depth: int


class _Collection:
    """A list or mapping that is being read. A mapping's keys and values alternate in `items`."""

    def __init__(self, start: Any, values_before: int) -> None:
        self.anchor, self.values_before = start.anchor, values_before
        self.spellings: set[str] | None = set() if type(start) is yaml.MappingStartEvent else None
        self.items: list[Any] = []
        self.depth = 1

    def check_key(self, key: Any) -> None:
        assert self.spellings is not None
        if isinstance(key, list | dict):
            raise _Problem("a list or a mapping stands where a key belongs")
        spelling = spelling_of(key)
        if spelling in self.spellings:
            raise _Problem(f"key {'<<' if key is _MERGE else key!r} appears twice")
        self.spellings.add(spelling)

    def finish(self) -> Any:
        if self.spellings is None:
            return self.items
        own = dict(zip(self.items[::2], self.items[1::2]))
        merged = own.pop(_MERGE, [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise _Problem("only keys and values can be merged with <<")
            own = base | own
        return own


def read_document(path: Path, max_bytes: int = MAX_BYTES, max_values: int = MAX_VALUES) -> Any:
    """Lists, dicts and scalars; `None` for an empty file. Aliases share their anchor's object."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(raw) > max_bytes:
        raise ConfigError(f"{path}: the file is over the limit of {max_bytes:,} bytes")
    try:
        return _build(raw, max_values)
    except yaml.reader.ReaderError as error:
        where = f"{error.reason}, at byte {error.position}"
        raise ConfigError(f"{path}: this is not UTF-8 text ({where}); save it as UTF-8") from None
    except yaml.YAMLError as error:
        message = f"{path}: {error}".replace('  in "<byte string>", ', "  at ")
        raise ConfigError(message + _hint(error, raw)) from None


def _hint(error: yaml.YAMLError, raw: bytes) -> str:
    """What cannot be seen in an editor, on the line where the parser gave up or the one before."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return ""
    lines = raw.decode(detect_encoding(raw), "replace").splitlines()
    near = "".join(lines[max(mark.line - 1, 0) : mark.line + 1])
    return "".join(f" ({hint})" for culprit, hint in _HINTS.items() if culprit in near)


def _build(raw: bytes, max_values: int) -> Any:
    anchors: dict[str, _Anchored] = {}
    top = parent = _Collection(yaml.SequenceStartEvent(None, None, True), 0)
    outer: list[_Collection] = []
    values = 0
    event: Any
    try:
        for event in iter(yaml.CSafeLoader(raw).get_event, None):
            kind = type(event)
            if kind is yaml.ScalarEvent:
                data = _scalar(event.value, event.tag, event.implicit[0])
                values += (weight := 1 + len(event.value) // _LONG_TEXT)
                if event.anchor:
                    anchors[event.anchor] = _Anchored(data, weight, 0)
            elif kind is yaml.SequenceStartEvent or kind is yaml.MappingStartEvent:
                if event.tag not in _COLLECTION_TAGS:
                    raise _Problem(_not_plain(event.tag))
                _check_depth(len(outer) + 1)
                outer.append(parent)
                parent = _Collection(event, values)
                continue
            elif kind is yaml.SequenceEndEvent or kind is yaml.MappingEndEvent:
                child, parent = parent, outer.pop()
                data = child.finish()
                values += 1
                parent.depth = max(parent.depth, child.depth + 1)
                if child.anchor:
                    anchors[child.anchor] = _Anchored(
                        data, values - child.values_before, child.depth
                    )
            elif kind is yaml.AliasEvent:
                if event.anchor not in anchors:
                    raise _Problem(f"*{event.anchor} comes before the end of any &{event.anchor}")
                data, weight, depth = anchors[event.anchor]
                _check_depth(len(outer) + depth)
                values += weight
                parent.depth = max(parent.depth, depth + 1)
            elif kind is yaml.DocumentStartEvent and top.items:
                raise _Problem("a second document begins; give each a file of its own")
            else:
                continue
            if values > max_values:
                raise _Problem(f"more than {max_values:,} values, with aliases expanded")
            if parent.spellings is not None and not len(parent.items) & 1:
                parent.check_key(data)
            parent.items.append(data)
    except _Problem as problem:
        raise yaml.YAMLError(f"line {event.start_mark.line + 1}: {problem}") from None
    return top.items[0] if top.items else None


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _Problem(f"nested more than {MAX_DEPTH} levels deep")


@lru_cache(maxsize=4096)
def _scalar(text: str, tag: str | None, is_bare: bool) -> Any:
    if len(text) >= _LONG_TEXT and tag in (None, _STANDARD + "str"):
        return text
    loader = yaml.CSafeLoader("")
    if tag in (None, "!"):
        tag = loader.resolve(yaml.ScalarNode, text, (is_bare, False))
    if tag == _STANDARD + "merge":
        return _MERGE
    if tag == _STANDARD + "int" and text.isdecimal() and len(text) < _LONG_TEXT:
        return int(text)  # with a leading zero too, which YAML takes for octal
    if tag not in loader.yaml_constructors or len(text) >= _LONG_TEXT:
        raise _Problem(_not_plain(str(tag)))
    try:
        return loader.construct_document(yaml.ScalarNode(str(tag), text))
    except (ValueError, LookupError, AttributeError, yaml.YAMLError):  # PyYAML raises all of them
        raise _Problem(f"{text!r} is no valid {str(tag).removeprefix(_STANDARD)}") from None


def _not_plain(tag: str) -> str:
    return (
        f"the tag {tag.replace(_STANDARD, '!!')} is not read: write plain lists, text and numbers"
    )
