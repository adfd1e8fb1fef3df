"""Arguments that several commands take."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise ArgumentTypeError(f"expected more than 0 seconds, not {text}")
    return float(text)


def path(text: str) -> Path:
    """A shell leaves the ~ of `--output=~/file` as it is."""
    return Path(text).expanduser()


def add_workloads(parser: ArgumentParser, name: str = "files") -> None:
    text = "what `opreg run --record` saved: files, or folders of them"
    parser.add_argument(name, nargs="+", action="extend", type=path, metavar="FILE", help=text)
