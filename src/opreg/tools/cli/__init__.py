"""The `opreg` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import opreg
from opreg.tools.cli.bench import add_bench_arguments, bench
from opreg.tools.cli.check import check
from opreg.tools.cli.demo import demo
from opreg.tools.cli.info import info
from opreg.tools.cli.ops import ops
from opreg.tools.cli.report import add_report_arguments, report
from opreg.tools.cli.run import add_run_arguments, merge, run
from opreg.tools.cli.tune import add_tune_arguments, add_warmup_arguments, tune, warmup


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opreg", description=opreg.__doc__)
    parser.add_argument("--version", action="version", version=f"opreg {opreg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    parsers = {}
    for command in (demo, info, ops, check, run, merge, tune, warmup, report, bench):
        name, text = command.__name__, command.__doc__
        parsers[name] = commands.add_parser(name, help=text, description=text)
        parsers[name].set_defaults(command=command)

    for name in ("demo", "info", "check", "tune", "warmup", "report"):
        parsers[name].add_argument(
            "--configs", type=Path, help="a YAML file or folder to lay over the shipped configs"
        )
        parsers[name].add_argument("--backend", help="a back end's name (default: detect it)")
    for name in ("tune", "bench"):
        parsers[name].add_argument(
            "--ops", nargs="+", metavar="OP", help="ops or families (default: all)"
        )
    parsers["check"].add_argument(
        "-o", "--output", type=Path, default=Path("opreg-check.md"), help="default: %(default)s"
    )
    parsers["check"].add_argument(
        "--invariant", action="store_true", help="check that a token has the same bits in any batch"
    )
    for name in ("check", "bench"):
        parsers[name].add_argument("--match", default="", help="only cases with this in their name")
    add_bench_arguments(parsers["bench"])
    add_tune_arguments(parsers["tune"])
    add_warmup_arguments(parsers["warmup"])
    add_report_arguments(parsers["report"])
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
    except KeyboardInterrupt:
        print("opreg: interrupted", file=sys.stderr)
        return 130
