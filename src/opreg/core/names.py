"""Match what a user typed to a valid name, or say which was probably meant."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches
from unicodedata import normalize


def spelling_of(typed: object) -> str:
    """The same for any letter case, and for full-width letters."""
    return normalize("NFKC", str(typed)).strip().casefold()


def match_name(typed: object, names: Collection[str], kind: str) -> str:
    """The name that `typed` spells in any letter case. Raises `ValueError` with the nearest."""
    if isinstance(typed, str) and typed in names:
        return typed
    by_spelling = {name.casefold(): name for name in names}
    spelling = spelling_of(typed)
    if spelling in by_spelling:
        return by_spelling[spelling]
    nearest = by_spelling[get_close_matches(spelling, by_spelling, n=1, cutoff=0)[0]]
    valid = ", ".join(by_spelling.values())
    raise ValueError(f"unknown {kind} {typed!r}; did you mean {nearest!r}? Valid names: {valid}")
