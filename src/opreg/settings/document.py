"""Read a YAML file as plain data, within limits."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_NODES = 100_000  # with aliases expanded


class ConfigError(ValueError):
    """A config file cannot be used. The message names the file and the key."""


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            spelling = str(key.value).strip().casefold()
            if spelling in seen:
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f"line {line}: key {key.value!r} appears twice")
            seen.add(spelling)
        return super().construct_mapping(node, deep)


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise yaml.YAMLError(f"the file is over the limit of {MAX_BYTES:,} bytes")
        _check_limits(raw)
        return yaml.load(raw, _Loader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        message = f"{path}: {error}".replace('  in "<byte string>", ', "  at ")
        hint = "cannot start any token" in message and "a tab, most often: indent with spaces"
        raise ConfigError(f"{message} ({hint})" if hint else message) from None


def _check_limits(raw: bytes) -> None:
    """Count on the event stream, where nothing recurses and nothing has been expanded yet."""
    nodes = 0
    anchored: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(raw, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchored[anchor] = nodes - before
        elif isinstance(event, yaml.AliasEvent):
            nodes += anchored.get(event.anchor, 0)
        nodes += 1
        if len(open_collections) > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} levels deep")
        if nodes > MAX_NODES:
            raise yaml.YAMLError(f"more than {MAX_NODES:,} values, with aliases expanded")
