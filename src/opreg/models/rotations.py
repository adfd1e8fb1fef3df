"""The ways to write a rotary embedding, and how `fused.rotary` does each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from opreg import fused
from opreg.models.formula import Example, Formula, Random
from opreg.models.swap import autocast_dtype
from opreg.models.tracing import Call, Tape
from opreg.runtime import invariance


def _whole(x: Any, cos: Any, sin: Any, heads: int = 1) -> Any:
    cos, sin, half = cos.unsqueeze(heads), sin.unsqueeze(heads), x.shape[-1] // 2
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
    is_plain = True  # whether `fused.rotary` takes its arguments and gives its results as they are

    def __init__(self, turn: Callable[..., Any], narrows: bool) -> None:
        self.turn, self.narrows = turn, narrows
        self.is_interleaved, self.has_short_tables = turn is _interleaved, turn is _short_tables
        self.leads = turn is _leading  # whether it may turn only the start of a head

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
            and (width == dim or (width < dim and self.leads))
            and width % 2 == 0
            and cos.dtype is sin.dtype
            # In training, autocast would narrow the results for the attention. A cache would not.
            and (
                self.narrows
                or q.dtype is k.dtype is cos.dtype
                or (trains and q.dtype is k.dtype is autocast_dtype(q))
            )
        )


def _paired(x: Any, cos: Any, sin: Any, leads: bool, repeats: bool) -> Any:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if repeats:
        cos, sin = (
            each[..., : each.shape[-1] // 2].repeat_interleave(2, -1) for each in (cos, sin)
        )
    part = x[..., : cos.shape[-1]] if leads else x
    out = part * cos + torch.stack((-part[..., 1::2], part[..., 0::2]), -1).flatten(-2) * sin
    return torch.cat((out, x[..., cos.shape[-1] :]), -1) if leads else out


def _to_halves(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def _to_pairs(x: Tensor) -> Tensor:
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


class PairedRotation(Rotation):
    """Turns neighbours, as GLM and Cohere do. The kernel parts them, so a copy pairs them again.

    If it `repeats`, the first half of a table has each pair's angle. Else each feature has its own.
    """

    is_plain = False

    def __init__(self, leads: bool, repeats: bool, narrows: bool) -> None:
        super().__init__(partial(_paired, leads=leads, repeats=repeats), narrows)
        self.leads, self.repeats = leads, repeats

    def apply(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs or not self._takes(*args) or args[0].dtype != args[1].dtype:
            return stock(*args, **kwargs)
        q, k, cos, sin = args
        width = cos.shape[2]
        parts = q[..., :width], k[..., :width], cos, sin
        if self.repeats:
            turned = fused.rotary(*parts, interleaved=True)
        else:
            turned = fused.rotary(*map(_to_halves, parts))
        if width == q.shape[3]:
            return tuple(map(_to_pairs, turned))
        return tuple(
            torch.cat((_to_pairs(out), x[..., width:]), -1) for out, x in zip(turned, args)
        )


class ComplexRotation(Rotation):
    """Llama 4's function of `(q, k, turns)`, where heads come after positions."""

    is_plain = False

    def __init__(self) -> None:
        super().__init__(_interleaved, narrows=True)

    def references(self) -> list[Callable[..., Any]]:
        def turn(x: Any, turns: Any) -> Any:
            pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * turns[:, :, None, :]).flatten(3).type_as(x)

        return [lambda _, q, k, turns: (turn(q, turns), turn(k, turns))]

    def calls(self, tape: Tape) -> list[Call]:
        return [(tuple(map(tape.input, ("q", "k", "turns"))), {})]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        turns = torch.view_as_complex(weights(2, 3, 4, 2).float())
        return {}, (values(2, 3, 4, 8), values(2, 3, 2, 8), turns)

    def apply(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or [type(each) is Tensor and each.dim() for each in args] != [4, 4, 3]:
            return stock(*args, **kwargs)
        q, k, turns = args[0].transpose(1, 2), args[1].transpose(1, 2), args[2]
        if turns.dtype is not torch.complex64:
            return stock(*args)
        cos, sin = (torch.cat((each, each), -1) for each in (turns.real, turns.imag))
        if not self._takes(q, k, cos, sin):
            return stock(*args)
        turned = fused.rotary(q, k, cos, sin, interleaved=True)
        return tuple(_to_pairs(out.transpose(1, 2)) for out in turned)


class SingleRotation(Rotation):
    """Gemma 4's function of `(x, cos, sin, unsqueeze_dim=2)`, where heads come after positions."""

    is_plain = False

    def __init__(self) -> None:
        super().__init__(_whole, narrows=False)

    def references(self) -> list[Callable[..., Any]]:
        return [lambda _, x, cos, sin, unsqueeze_dim: _whole(x, cos, sin, unsqueeze_dim)]

    def calls(self, tape: Tape) -> list[Call]:
        return [((*map(tape.input, ("x", "cos", "sin")), 2), {})]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        return {}, (values(2, 3, 4, 8), weights(2, 3, 8), weights(2, 3, 8), 2)

    def apply(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 3 and kwargs == {"unsqueeze_dim": 2}
        if is_usual and type(args[0]) is Tensor and args[0].dim() == 4:
            x = args[0].transpose(1, 2)
            spare = x[:, :1].detach()  # the kernel takes two tensors
            if self._takes(x, spare, *args[1:]):
                return fused.rotary(x, spare, *args[1:])[0].transpose(1, 2)
        return stock(*args, **kwargs)


def rotations_for(parameters: tuple[str, ...]) -> list[Rotation]:
    """Those that a function with these parameters may be."""
    either = False, True
    if parameters[2:4] == ("cos", "sin"):
        turns = _whole, _leading, _short_tables, _interleaved
        plain = [Rotation(*each) for each in product(turns, either)]
        return [*plain, *(PairedRotation(*each) for each in product(either, repeat=3))]
    if parameters[1:] == ("cos", "sin", "unsqueeze_dim"):
        return [SingleRotation()]
    return [ComplexRotation()] if parameters[2:] == ("freqs_cis",) else []
