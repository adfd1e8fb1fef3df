"""The file that tuning writes, and taking turns at the card."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from opreg.core.folders import writable
from opreg.core.saving import name_for_original
from opreg.formats.config.document import ConfigError
from opreg.formats.config.files import ConfigFile
from opreg.formats.config.writer import HEADER, lock_of, op_names_in
from opreg.runtime import autotune
from opreg.runtime.profile import Profile, user_files


def default_output(profile: Profile, card: str) -> Path:
    """What every scope reads."""
    return autotune.card_file(
        autotune.workload_folder(profile.simulate), profile.backend.name, card
    )


def check_output(
    profile: Profile, output: Path, card: str, say: Callable[[str], None]
) -> tuple[ConfigFile, ...]:
    """What `output` holds. Raises now, and not after the first result, if it is not to be had."""
    files: tuple[ConfigFile, ...] = ()
    if output.exists():
        files = () if output.is_dir() else user_files(profile.backend, output)
        # A simulated card reads the files of real ones, but must not write to them.
        if not (files and (card in files[0].devices if profile.simulate else files[0].match(card))):
            raise ConfigError(f"{output} exists, and is not a config file for {card}")
        if renamed := sorted(files[0].entries.keys() - op_names_in(output)):
            raise ConfigError(f"{output} has an alias for {renamed[0]}; write that name instead")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with lock_of(output):
            if files and _is_edited(original := output.read_bytes(), files[0], card):
                copy = name_for_original(output)
                copy.write_bytes(original)
                say(f"{output} will lose its comments, and serve only {card}. {copy} is a copy.")
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}; -o names another") from None
    return files


def _is_edited(text: bytes, file: ConfigFile, card: str) -> bool:
    """Whether the file holds something that writing it again would lose."""
    comments = [line.strip() for line in text.splitlines() if b"#" in line]
    return comments != [HEADER.encode()] or file.audience != " ".join(card.split())


def only_candidates(file: ConfigFile) -> ConfigFile:
    """Its other settings would pass, unmeasured, into the file that every program reads."""
    entries = {
        op: {name: {"candidates": e["candidates"]} for name, e in its.items() if "candidates" in e}
        for op, its in file.entries.items()
    }
    return replace(file, measured={}, entries=entries)


@contextmanager
def turn_at(profile: Profile, card: str, say: Callable[[str], None]) -> Iterator[None]:
    """Processes that tuned side by side would time each other. The lock dies with its holder."""
    path = default_output(profile, card)
    lock = FileLock(
        writable(path.parent) / f".{autotune.card_name(profile.backend.name, card)}.turn"
    )
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Waiting for another `opreg tune` to finish.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
