"""Read the parts of a document as people spell them, or say where and why that fails."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import torch

from opreg.core.names import match_name, spelling_of
from opreg.formats.config.document import ConfigError

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)} | {
    "bf16": torch.bfloat16,
    **{
        f"{kind}{bits}": getattr(torch, f"float{bits}")
        for kind in ("fp", "f")
        for bits in (16, 32, 64)
    },
}


@dataclass(slots=True)
class Value:
    """A part of a file that knows where it stands, for error messages."""

    data: Any
    path: Path
    keys: tuple[object, ...] = ()

    def fail(self, problem: str) -> NoReturn:
        where = f" at {'.'.join(map(str, self.keys))}:" if self.keys else ""
        raise ConfigError(f"{self.path}:{where} {problem}") from None

    def expected(self, what: str) -> NoReturn:
        self.fail(f"expected {what}, found {reprlib.repr(self.data)}")

    def child(self, key: object, data: Any) -> Value:
        return Value(data, self.path, (*self.keys, key))

    def name(self, typed: object, names: Collection[str], kind: str) -> str:
        """The one of `names` that `typed` spells, in any letter case."""
        if isinstance(typed, list | dict):
            self.expected(f"one {kind}")
        try:
            return match_name(typed, names, kind)
        except ValueError as error:
            self.fail(str(error))

    def is_null(self) -> bool:
        if isinstance(self.data, str):
            return spelling_of(self.data) in ("", "~", "null", "none")
        return self.data is None

    def mapping(self) -> dict[Any, Any]:
        if not isinstance(self.data, dict | None):
            self.expected("keys and values")
        return self.data or {}

    def fields(
        self, names: Collection[str], kind: str = "key", required: Collection[str] = ()
    ) -> dict[str, Value]:
        items = self.mapping().items()
        found = {self.name(key, names, kind): self.child(key, data) for key, data in items}
        for name in required:
            if name not in found:
                self.fail(f"the key {name!r} is missing")
        return found

    def version(self, newest: int) -> int:
        """Of a file. Read it before the other keys, as a later format's would mislead."""
        for key, data in self.mapping().items():
            if spelling_of(key) == "version":
                stated = self.child(key, data)
                if not 1 <= stated.count() <= newest:
                    known = " or ".join(map(str, range(1, newest + 1)))
                    stated.fail(f"this opreg reads version {known}, not {data}")
                return stated.count()
        return newest  # `versioned_fields` names a misspelt or missing key

    def versioned_fields(
        self, newest: int, names: Collection[str], required: Collection[str] = ()
    ) -> dict[str, Value]:
        """A file's top level."""
        self.version(newest)
        return self.fields(("version", *names), "key", ("version", *required))

    def items(self) -> list[Value]:
        """Of a list. A single value stands for a list of one."""
        if not isinstance(self.data, list):
            return [self]
        return [self.child(index, data) for index, data in enumerate(self.data)]

    def count(self, what: str = "a whole number of 0 or more") -> int:
        if type(self.data) is int and 0 <= self.data < 10**20:
            return self.data
        if isinstance(self.data, str | float):
            with suppress(ArithmeticError):
                number = Decimal(str(self.data))
                if 0 <= number < 10**20 and number == int(number):
                    return int(number)
        self.expected(what)

    def size(self) -> int:
        """Bytes, from `4096`, `96 MiB` or `1.5 GiB`."""
        typed = spelling_of(self.data) if isinstance(self.data, str) else ""
        if not (found := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]+)", typed)):
            return self.count("a whole number of 0 or more, or a size such as 96 MiB")
        units = {name.casefold(): factor for name, factor in UNITS.items()}
        if found[2] not in units:  # MB means 10^6 bytes to some, and 2^20 to others
            self.expected(f"a size in {', '.join(UNITS)}")
        return self.child("bytes", int(Decimal(found[1]) * units[found[2]])).count()

    def counts(self) -> tuple[int, ...]:
        """Such as a shape."""
        if type(self.data) is list and all(type(n) is int and 0 <= n < 10**20 for n in self.data):
            return tuple(self.data)
        return tuple(item.count() for item in self.items())

    def flag(self) -> bool:
        if type(self.data) is bool:
            return self.data
        return _FLAGS[self.name(self.data, _FLAGS, "value")]

    def dtype(self) -> torch.dtype:
        """From `bfloat16`, `torch.bfloat16` or `bf16`."""
        if not isinstance(self.data, str):
            self.expected("a dtype")
        typed = spelling_of(self.data).removeprefix("torch.")
        return _DTYPES[self.name(typed, _DTYPES, "dtype")]

    def choice(self, allowed: Sequence[Any]) -> Any:
        if type(allowed[0]) is int:
            number = self.size()
            if number not in allowed:
                nearest = min(allowed, key=lambda value: abs(value - number))
                self.fail(f"{number} is not allowed; the nearest valid value is {nearest}")
            return number
        if set(allowed) == {False, True}:
            return self.flag()
        by_name = {str(value).lower(): value for value in allowed}
        return by_name[self.name(self.data, by_name, "value")]
