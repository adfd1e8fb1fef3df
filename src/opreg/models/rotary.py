"""The functions that apply a rotary embedding, and any layer that calls one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch

from opreg.models.attending import INTERFACE
from opreg.models.interfaced import Interfaced
from opreg.models.rotations import Rotation, SingleRotation, rotations_for
from opreg.models.stock import (
    Unknown,
    file_of,
    names_in,
    need_contained,
    need_traceable,
    rebound,
    undecorated,
    watch,
)
from opreg.models.swap import arguments_of
from opreg.models.tracing import Reads, Tape, View


def rotation_of(file: Any, name: str) -> Rotation | None:
    return _rotation(*(function for *_, function in watch(file, name)))


@lru_cache(256)
def _rotation(function: Any, *helpers: Any) -> Rotation | None:
    """`helpers` are what it may call."""
    for rotation in rotations_for(_parameters_of(function)):
        with suppress(Unknown):
            for each in (function, *helpers):
                need_traceable(each)
            plain = undecorated(function)
            rotation.compare(lambda _, *args: plain(*args), None, {})  # noqa: B023
            return rotation
    return None


def why_not_local(module: Any) -> str | None:
    kernels = vars(module).get("_kernel_funcs", {}).values()
    if any("forward" in vars(function) for function in kernels):
        return "its rotary embedding is a kernel from the hub"
    return None


def _parameters_of(function: Any) -> tuple[str, ...]:
    with suppress(Unknown):
        code = undecorated(function).__code__
        return code.co_varnames[: code.co_argcount]
    return ()


def _rotating_names(forward: Any) -> list[str]:
    """The functions that the code calls by name, and that have a rotation's parameters."""
    known = getattr(file_of(forward), "__dict__", {})
    return [name for name in names_in(forward) if rotations_for(_parameters_of(known.get(name)))]


class Rotating(Interfaced):
    """Any other attention layer. Its own code runs, and finds a fused function under that name."""

    does = "rotary embedding, if this layer applies one"

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if _rotating_names(type(module).forward):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        self.watched, functions = self.watched[:1], {}
        is_compared = self.file.__name__.startswith("transformers.models.")
        constants = undecorated(self.stock.forward).__code__.co_consts
        moves_heads = any(type(each) is tuple and "unsqueeze_dim" in each for each in constants)
        for name in _rotating_names(self.stock.forward):
            self.watched += watch(self.file, name)
            rotation = rotation_of(self.file, name)
            if rotation and moves_heads == isinstance(rotation, SingleRotation):
                if not (is_compared or rotation.is_plain):
                    continue  # its results may lie otherwise than the caller expects
                apply = rotation.apply if is_compared else rotation.apply_as_laid_out
                functions[name] = partial(apply, getattr(self.file, name))
        if not functions:
            raise Unknown("its rotary embedding is of a kind that has no kernel")
        if self._never_calls([*functions], module, reads):
            raise Unknown("it applies no rotary embedding")
        self.forward = self.with_interface(functions)

    def _never_calls(self, names: list[str], module: Any, reads: Reads) -> bool:
        """Whether its settings lead past those functions. Code that cannot be traced may not."""
        tape, called = Tape(torch.float32, skips_casts=True), []

        def note(q: Any, k: Any, *_: Any, **__: Any) -> Any:
            called.append(True)
            return q, k

        scope = dict.fromkeys(names, note) | {INTERFACE: tape.input(INTERFACE)}
        inputs = {name: tape.input(name) for name in arguments_of(module) if name.isidentifier()}
        with suppress(Exception), tape:
            need_contained(self.stock.forward)
            view = View(module, {"training": True}, tape, reads)
            rebound(undecorated(self.stock.forward), scope)(view, **inputs)
            return not called
        return False

    def why_not(self, module: Any) -> str | None:
        return why_not_local(module)
