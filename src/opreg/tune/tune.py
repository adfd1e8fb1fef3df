"""`opreg tune`: search each op's configs on this card, and write them to a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from opreg.bench.case import Workloads
from opreg.bench.clock import Clock
from opreg.runtime.profile import Profile, user_files
from opreg.settings.document import ConfigError
from opreg.settings.writer import save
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
    _refuse_foreign(profile, output, card)
    output.parent.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        search, samples = Search(profile.ops[name], target, clock, say), workloads[name].samples
        say(f"{name}: compiling candidates")
        target.device.prepare(search.launches(samples, size))
        measured = search.choose_configs(samples, size)
        say(f"{name}: racing native")
        search.find_crossovers(samples, ladder)
        entries = {c: entry for c, entry in search.entries.items() if c in measured}
        save(output, profile.backend.name, card, name, entries)


def _refuse_foreign(profile: Profile, output: Path, card: str) -> None:
    if output.exists():
        files = () if output.is_dir() else user_files(profile.backend, output)
        if not files or not files[0].serves(card):
            raise ConfigError(f"{output} exists, and is not a config file for {card}")
