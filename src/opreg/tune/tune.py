"""`opreg tune`: search each op's configs on this card, and write them to a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from opreg.bench.clock import Clock
from opreg.runtime.profile import Profile, user_files
from opreg.settings.document import ConfigError
from opreg.settings.writer import save
from opreg.tune.race import LADDER, with_crossovers
from opreg.tune.search import TUNING_SIZE, Sample, Search


def tune(
    profile: Profile,
    samples: Sequence[Sample],
    clock: Clock,
    output: Path,
    say: Callable[[str], None],
    size: int = TUNING_SIZE,
    ladder: tuple[int, ...] = LADDER,
) -> None:
    """The file is rewritten after each op or family, and keeps what it held for others."""
    device = profile.device(clock.device)
    _refuse_foreign(profile, output, device.name)
    output.parent.mkdir(parents=True, exist_ok=True)
    searches: dict[str, Search] = {}
    for sample in samples:
        name = profile.ops[sample(size).op].config_name
        searches.setdefault(name, Search(name, profile, clock, say)).samples.append(sample)

    say("compiling candidates")
    device.prepare(launch for each in searches.values() for launch in each.candidate_launches(size))
    for search in searches.values():
        search.choose_configs(size)
    say("compiling the chosen configs for other sizes")
    device.prepare(launch for each in searches.values() for launch in each.chosen_launches(ladder))
    for name, search in searches.items():
        say(f"{name}: racing native")
        for owner, entries in with_crossovers(search, ladder).items():
            save(output, profile.backend.name, device.name, owner, entries)
    if hopeless := [name for search in searches.values() for name in search.hopeless]:
        raise RuntimeError(f"no candidate works for {', '.join(hopeless)}; {output} has the rest")


def _refuse_foreign(profile: Profile, output: Path, card: str) -> None:
    if output.exists():
        files = () if output.is_dir() else user_files(profile.backend, output)
        if not files or not files[0].serves(card):
            raise ConfigError(f"{output} exists, and is not a config file for {card}")
