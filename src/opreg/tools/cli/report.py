"""`opreg report`."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path

from opreg.core.text import printable
from opreg.formats.workload.file import load
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import user_files
from opreg.tools.bench.clock import Clock
from opreg.tools.cli.arguments import add_workloads, path, seconds
from opreg.tools.cli.card import NoAccelerator, open_card
from opreg.tools.cli.info import versions
from opreg.tools.report.page import page
from opreg.tools.report.replay import replay
from opreg.tools.report.summary import counted, measured


def add_report_arguments(parser: ArgumentParser) -> None:
    add_workloads(parser)
    parser.add_argument(
        "-o", "--output", type=path, default=Path("opreg-report.html"), help="default: %(default)s"
    )
    text = "for replaying the calls (default: %(default)s)"
    parser.add_argument("--budget", type=seconds, default=120, metavar="SECONDS", help=text)


def report(
    files: list[Path], output: Path, budget: float, backend: str | None, configs: Path | None
) -> int:
    """Show a recorded workload's time by op, what fell back and why, and the gain."""
    workload = load(*files)
    if not workload.calls:
        raise ValueError(
            f"{files[0]} holds no calls: the program had no card, or ran none of opreg's ops"
        )
    if output.suffix.lower() not in (".html", ".htm"):  # such as the workload itself
        raise ValueError(f"the page's name must end in .html, not be {output}")
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        profile, device = open_card(backend, configs)
    except NoAccelerator:
        user_files(known_backends()["portable"], configs)  # a mistake shows here too
        summary = counted(workload)
    else:
        summary = measured(
            workload, replay(workload.calls, profile, configs, Clock(device), budget)
        )
    print(summary, end="\n\n", flush=True)
    title = printable(files[0].name) + f" and {len(files) - 1} more" * (len(files) > 1)
    output.write_text(page(summary, title, versions()), encoding="utf-8")
    print(f"The page, with charts, is {output}.")
    return 0
