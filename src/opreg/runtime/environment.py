"""The environment variables, which give the options that a program's own code leaves out."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opreg.core.names import match_name

DISABLE = "OPREG_DISABLE"

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("0", "false", "no", "off"), False)


def _flag(text: str) -> bool:
    return _FLAGS[match_name(text, _FLAGS, "value")]


def _flag_or(word: str) -> Callable[[str], bool | str]:
    return lambda text: _FLAGS.get(match_name(text, [*_FLAGS, word], "value"), word)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


_READERS: dict[str, Callable[[str], Any]] = {
    "backend": str,
    "include": _names,
    "exclude": _names,
    "configs": lambda text: Path(text).expanduser().absolute(),
    "force": _flag,
    "simulate": _flag,
    "autotune": _flag,
    "verify": _flag_or("strict"),
    "accelerate": _flag_or("drop_padding"),
    "invariant": _flag,
    "graphs": _flag,
}
VARIABLES = {option: f"OPREG_{option.upper()}" for option in _READERS}


def is_off() -> bool:
    """Whether opreg is to patch nothing and run no kernel, whatever a program asks for."""
    return bool(_read(DISABLE, _flag))


def options() -> dict[str, Any]:
    """The options of `enable` that are set. An empty variable counts as unset."""
    values = {option: _read(VARIABLES[option], read) for option, read in _READERS.items()}
    return {option: value for option, value in values.items() if value is not None}


def _read(variable: str, read: Callable[[str], Any]) -> Any:
    text = os.environ.get(variable, "").strip()
    try:
        return read(text) if text else None
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None
