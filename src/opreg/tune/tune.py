"""`opreg tune`: search each op's configs on this card, and write them to a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import torch
import triton
import yaml

from opreg.bench.case import Workloads
from opreg.bench.clock import Clock
from opreg.core.op import Entry
from opreg.runtime.profile import Profile, user_files
from opreg.settings.document import ConfigError
from opreg.settings.files import VERSION
from opreg.tune.search import LADDER, TUNING_SIZE, Search


def tune(
    profile: Profile,
    workloads: Mapping[str, Workloads],
    clock: Clock,
    output: Path,
    say: Callable[[str], None],
    size: int = TUNING_SIZE,
    ladder: tuple[int, ...] = LADDER,
) -> None:
    """The file is rewritten after each op, and keeps what it held for other ops."""
    targets = {name: profile.target(profile.ops[name], clock.device) for name in workloads}
    card = next(iter(targets.values())).device.name
    document = {
        "version": VERSION,
        "backend": profile.backend.name,
        "device": card,
        "measured": {
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "date": date.today().isoformat(),
        },
        "ops": (ops := _earlier_results(profile, output, card)),
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        search, samples = Search(profile.ops[name], target, clock, say), workloads[name].samples
        say(f"{name}: compiling candidates")
        target.device.prepare(search.launches(samples, size))
        measured = search.choose_configs(samples, size)
        say(f"{name}: racing native")
        search.find_crossovers(samples, ladder)
        ops[name] = {c: _fields(entry) for c, entry in search.entries.items() if c in measured}
        _write(output, document)


def _earlier_results(profile: Profile, output: Path, card: str) -> dict[str, Any]:
    if not output.exists():
        return {}
    files = () if output.is_dir() else user_files(profile.backend, output)
    if not files or not files[0].serves(card):
        raise ConfigError(f"{output} exists, and is not a config file for {card}")
    return dict(files[0].entries)


def _fields(entry: Entry) -> dict[str, Any]:
    return {
        "config": dict(entry.config),
        "native_below": entry.native_below,
        "native_above": entry.native_above,
    }


def _write(output: Path, document: dict[str, Any]) -> None:
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    draft.write_text("# Written by `opreg tune`.\n" + text, encoding="utf-8")
    draft.replace(output)
