"""A launch's arguments: by name, as the flat list of words that a driver takes, and back."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opreg.core.floats import float_bits
from opreg.core.plan import Launch

Grid = tuple[int, int, int]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([map_leaves(function, item) for item in value])
    return function(value)


def grid_of(launch: Launch) -> Grid:
    programs = launch.programs
    x, y, z, *_ = (*programs, 1, 1) if isinstance(programs, tuple) else (programs, 1, 1)
    return x, y, z


def by_name(launch: Launch) -> dict[str, tuple[Any, torch.dtype | None]]:
    """All but the constexprs, in the kernel's order. A pointer comes with what it points to."""
    typed = [*zip(launch.pointers, launch.dtypes), *[(each, None) for each in launch.scalars]]
    if not launch.names:
        return dict(zip(launch.kernel.arg_names, typed))
    named = dict(zip(launch.names, typed))
    return {name: named[name] for name in launch.kernel.arg_names if name in named}


def words_of(launch: Launch) -> tuple[list[int], list[tuple[int, int]]]:
    """A word for each argument, and the place and position of each pointer, whose word is 0."""
    words: list[int] = []
    pointers = []
    for value, dtype in by_name(launch).values():
        for leaf in _leaves(value):
            if dtype is not None:
                pointers.append((len(words), leaf))
            words.append(0 if dtype else float_bits(leaf) if isinstance(leaf, float) else leaf)
    return words, pointers


def fits_its_width(launch: Launch) -> bool:
    return launch.wide or all([-(2**31) <= word < 2**31 for word in words_of(launch)[0]])


def _leaves(value: Any) -> Iterable[Any]:
    return (
        [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple) else [value]
    )


def reader_of(
    launch: Launch, as_pointer: Callable[[int, torch.dtype], Any], as_scalar: Callable[[Any], Any]
) -> Callable[[list[int]], dict[str, Any]]:
    """A function from the words of any launch of this variant to its arguments by name."""
    named = by_name(launch)

    def read(words: list[int]) -> dict[str, Any]:
        rest = iter(words)

        def argument(like: Any, dtype: torch.dtype | None) -> Any:
            if isinstance(like, tuple):
                return tuple([argument(item, dtype) for item in like])
            word = next(rest)
            if dtype is not None:
                return as_pointer(word, dtype)
            is_float = isinstance(like, float)
            return as_scalar(struct.unpack("f", struct.pack("i", word))[0] if is_float else word)

        return {name: argument(*each) for name, each in named.items()}

    return read
