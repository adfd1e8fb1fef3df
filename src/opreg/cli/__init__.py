"""The `opreg` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import opreg
from opreg.bench.peers import PEERS
from opreg.cli.check import check
from opreg.cli.demo import demo
from opreg.cli.info import info
from opreg.cli.measure import bench, tune
from opreg.cli.ops import ops
from opreg.cli.run import add_run_arguments, merge, run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opreg", description=opreg.__doc__)
    parser.add_argument("--version", action="version", version=f"opreg {opreg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    parsers = {}
    for command in (demo, info, ops, check, run, merge, tune, bench):
        name, text = command.__name__, command.__doc__
        parsers[name] = commands.add_parser(name, help=text, description=text)
        parsers[name].set_defaults(command=command)

    for name in ("demo", "info", "check", "tune"):
        parsers[name].add_argument(
            "--configs", type=Path, help="a YAML file or folder to lay over the shipped configs"
        )
    for name in ("demo", "info", "check"):
        parsers[name].add_argument("--backend", help="a back end's name (default: detect it)")
    for name in ("tune", "bench"):
        parsers[name].add_argument(
            "--ops", nargs="+", metavar="OP", help="ops or families (default: all)"
        )
    for name, default in (("check", "opreg-check.md"), ("tune", "opreg-tuned.yaml")):
        parsers[name].add_argument(
            "-o", "--output", type=Path, default=Path(default), help="default: %(default)s"
        )
    for name in ("check", "bench"):
        parsers[name].add_argument("--match", default="", help="only cases with this in their name")
    parsers["bench"].add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parsers["bench"].add_argument(
        "--patience", type=int, default=300, help="seconds a peer gets for a case (default: 300)"
    )
    parsers["bench"].add_argument(
        "--processes",
        type=int,
        default=min(16, os.cpu_count() or 1),
        help="how many compile side by side, before each is timed alone (default: %(default)s)",
    )
    parsers["bench"].add_argument(
        "--models", action="store_true", help="time the whole models, and no op that is not named"
    )
    add_run_arguments(parsers["run"])
    parsers["merge"].add_argument("files", nargs="+", type=Path, metavar="FILE")
    parsers["merge"].add_argument("-o", "--output", type=Path, required=True)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        return options.pop("command")(**options)
    except (ValueError, RuntimeError, OSError, ModuleNotFoundError) as error:
        print(f"opreg: {error}", file=sys.stderr)
        return 1
