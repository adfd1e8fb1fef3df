"""The functions that apply a rotary embedding, and any layer that calls one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from opreg import fused
from opreg.models.attending import INTERFACE
from opreg.models.formula import Example, Formula, Random
from opreg.models.interfaced import Interfaced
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
from opreg.models.swap import arguments_of, autocast_dtype
from opreg.models.tracing import Call, Reads, Tape, View
from opreg.runtime import invariance


def _whole(x: Any, cos: Any, sin: Any) -> Any:
    cos, sin, half = cos.unsqueeze(1), sin.unsqueeze(1), x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def _leading(x: Any, cos: Any, sin: Any) -> Any:
    width = cos.unsqueeze(1).shape[-1]
    return torch.cat((_whole(x[..., :width], cos, sin), x[..., width:]), -1)


def _turn(first: Any, second: Any, cos: Any, sin: Any) -> Any:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def _short_tables(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return _turn(first, second, cos, sin)


def _interleaved(x: Any, cos: Any, sin: Any) -> Any:
    cos, sin = (each[..., : each.shape[-1] // 2] for each in (cos, sin))
    return _turn(x[..., 0::2], x[..., 1::2], cos, sin)


class Rotation(Formula):
    """A function of `(q, k, cos, sin)`. Unless it `narrows`, wider tables widen its results."""

    rounds_once = True

    def __init__(self, turn: Callable[..., Any], narrows: bool) -> None:
        self.turn, self.narrows = turn, narrows
        self.is_interleaved, self.has_short_tables = turn is _interleaved, turn is _short_tables

    def references(self) -> list[Callable[..., Any]]:
        def both(_: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
            turned = [(x, self.turn(x, cos, sin)) for x in (q, k)]
            return tuple(out.to(x.dtype) if self.narrows else out for x, out in turned)

        return [both]

    def calls(self, tape: Tape) -> list[Call]:
        return [(tuple(map(tape.input, ("q", "k", "cos", "sin"))), {})]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        table = 2, 3, 4 if self.has_short_tables else 8
        return {}, (values(2, 4, 3, 8), values(2, 2, 3, 8), weights(*table), weights(*table))

    def apply_as_laid_out(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """Contiguous where the stock results are, for code that may go on to `view` them."""
        if len(args) != 4 or kwargs:
            return stock(*args, **kwargs)
        return tuple(
            out.contiguous() if self.turn is not _whole or x.is_contiguous() else out
            for out, x in zip(self.apply(stock, *args), args)
        )

    def apply(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs or not self._takes(*args):
            return stock(*args, **kwargs)
        q, k, cos, sin = args
        if self.has_short_tables:
            cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
        return fused.rotary(q, k, cos, sin, interleaved=self.is_interleaved)

    def _takes(self, q: Any, k: Any, cos: Any, sin: Any) -> bool:
        if not type(q) is type(k) is type(cos) is type(sin) is Tensor:
            return False
        if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
            return False
        (batch, _, seq, dim), width = q.shape, cos.shape[2] * (1 + self.has_short_tables)
        trains = q.requires_grad and not invariance.is_on
        return (
            k.shape == (batch, k.shape[1], seq, dim)
            and cos.shape == sin.shape
            and cos.shape[:2] in ((1, seq), (batch, seq))
            and (width == dim or (width < dim and self.turn is _leading))
            and width % 2 == 0
            and cos.dtype is sin.dtype
            # In training, autocast would narrow the results for the attention. A cache would not.
            and (
                self.narrows
                or q.dtype is k.dtype is cos.dtype
                or (trains and q.dtype is k.dtype is autocast_dtype(q))
            )
        )


def rotation_of(file: Any, name: str) -> Rotation | None:
    return _rotation(*(function for *_, function in watch(file, name)))


@lru_cache(256)
def _rotation(function: Any, *helpers: Any) -> Rotation | None:
    """`helpers` are what it may call."""
    for turn in (_whole, _leading, _short_tables, _interleaved):
        for rotation in (Rotation(turn, False), Rotation(turn, True)):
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


def _rotating_names(forward: Any) -> list[str]:
    """The functions that the code calls by name, and that start with the four arguments."""
    found, file = [], file_of(forward)
    for name in names_in(forward):
        with suppress(Unknown):
            code = undecorated(getattr(file, "__dict__", {}).get(name)).__code__
            if code.co_varnames[2 : min(4, code.co_argcount)] == ("cos", "sin"):
                found.append(name)
    return found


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
        for name in _rotating_names(self.stock.forward):
            self.watched += watch(self.file, name)
            if rotation := rotation_of(self.file, name):
                apply = rotation.apply if is_compared else rotation.apply_as_laid_out
                functions[name] = partial(apply, getattr(self.file, name))
        constants = undecorated(self.stock.forward).__code__.co_consts
        moves_heads = any(type(each) is tuple and "unsqueeze_dim" in each for each in constants)
        if not functions or moves_heads:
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
