"""How an op is declared, and how a vendor replaces its planner."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import inf
from typing import Any, Literal, NamedTuple

import torch

from opreg.core.device import Device
from opreg.core.plan import Config, Decline, Plan
from opreg.core.values import Rule

Settings = Mapping[str, Sequence[Any]]
Matches = Literal["bits", "ieee", "values", "rounding", "distribution"]

WARPS = (1, 2, 4, 8, 16, 32)
FLAG = (False, True)


def powers_of_two(low: int, high: int) -> tuple[int, ...]:
    return tuple(1 << n for n in range(low.bit_length() - 1, high.bit_length()))


class Entry(NamedTuple):
    """What the config files say of one shape class."""

    config: Config
    native_below: int = 0
    native_above: int | None = None
    candidates: tuple[Config, ...] = ()
    use: Literal["kernel", "native"] = "kernel"  # "native" holds at every size
    measured: bool | Literal["config"] = False  # "config": the thresholds are estimates

    def threshold(self, tunes: bool = False) -> float:
        """The size under which calls go native. With `tunes`, a call may bring a measurement."""
        is_open = self.use == "kernel" or (tunes and not self.measured)
        return self.native_below if is_open else inf

    def why_native(self, size: int) -> str | None:
        if self.use == "native":
            if self.measured is True:
                return "native is faster at every size"
            return "the kernel waits for force or a measurement"
        if size < self.native_below or (self.native_above is not None and size > self.native_above):
            verb = "is" if self.measured is True else "is expected to be"
            return f"native {verb} faster at this size"
        return None

    def is_near(self, size: int, factor: int) -> bool:
        """Whether a call this many times larger would pass the threshold that this one is under."""
        return self.threshold() / factor <= size < self.threshold()

    def configs_to_try(self) -> list[Config]:
        configs: list[Config] = []
        for candidate in ({}, *self.candidates):
            if (config := {**self.config, **candidate}) not in configs:
                configs.append(config)
        return configs


class Target(NamedTuple):
    """The device that a planner plans for, and the op's configs on it."""

    device: Device
    entries: dict[str, Entry]
    invariant: bool = False  # the op declares that it can be, and the scope asks for it

    def config(self, shape_class: str) -> Config:
        return self.entries[shape_class].config

    def with_entry(self, shape_class: str, entry: Entry) -> Target:
        return self._replace(entries=self.entries | {shape_class: entry})


class Bound(IntEnum):
    """How large an aten op's result can be, by which `gate/size.h` tells a small call at once."""

    BROADCAST = 0  # as its tensors broadcast
    REDUCE = 1  # small beside its input
    JOIN = 2  # as its inputs together
    LOOK_UP = 3  # its first tensor once for each index
    SELECT = 4  # one slice of its first tensor for each index, and the rest is not read
    UPDATE = 5  # in place, as its values; else as for a look-up
    NONE = 6  # its tensors do not tell


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    plan: Callable[..., Plan]
    classes: Sequence[str] = ("any",)
    settings: Settings = field(default_factory=dict)
    overloads: Sequence[str] = ()
    aliases: Sequence[str] = ()
    matches: Matches = "rounding"
    ambiguous: Callable[..., list[torch.Tensor] | None] | None = None
    rounds_midway: bool = False
    invariant: bool = False
    unset_integers: bool = False
    family: str = ""
    bound: Bound = Bound.BROADCAST
    needs_gate: bool = True
    host_scalars: bool = False
    reads_flags: bool = False
    falls_back_on: str = ""
    valid: Mapping[str, Rule] | None = field(default_factory=dict)
    function: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None  # of a custom op
    gradient_call: Callable[..., tuple[str, Sequence[Any]]] | None = None
    default: Entry | None = None  # of a user's op, in place of the shipped configs

    @property
    def config_name(self) -> str:
        """What its shipped and tuned configs stand under."""
        return self.family or self.name

    @property
    def exact(self) -> bool:
        """Whether checks allow it no rounding."""
        return self.matches in ("bits", "values")

    def gives_native_bits(self, is_proven: bool) -> bool:
        """Whether PyTorch's kernel can stand in for ours unnoticed, on a back end proven or not."""
        is_same = self.matches == "bits" or (self.matches == "ieee" and is_proven)
        return is_same and bool(self.overloads)


def op(name: str, **declaration: Any) -> Callable[[Callable[..., Plan]], Op]:
    """Declare the decorated planner as an op.

    The planner takes a `Target`, then the op's arguments with a `TensorSpec` in place of each
    tensor. It returns a `Plan` or raises `Decline`. It takes every argument of the schema, and
    repeats the defaults. An output is always named `out`. An in-place overload adds
    `inplace=True`, and its first tensor is then `OUT`.

    opreg's own planners are traced, so that one run serves every length: see `symbols`. They keep
    to integer arithmetic and comparisons, with `geometry.gcd` and `floats.float_bits`. Hashing a
    size, or giving it to `range` or `int`, makes the plan hold for that size alone.

    Keyword args:
        classes: the shape classes that the planner asks configs for.
        settings: each config key, with the values that it may take.
        overloads: the aten overloads to patch; none for an op that is only called directly.
        aliases: other names for the op in `include` and `exclude`.
        matches: how its results compare with native's. "bits": bit for bit, as where data only
            moves. "ieee": they are correctly rounded, which gives native's bits on the cards
            that were tested. "values": nothing is rounded, but ties may fall another way.
            "rounding": they are as accurate. "distribution": they are random, and `ambiguous`
            judges them.
        ambiguous: for an op whose calls may have several right results, as where indices repeat
            in a write. It takes our results, native's and the arguments, and gives ours with
            native's choices in place of our valid ones. Those must then equal native's exactly.
            `None` says to compare as usual, after any changes that it has made in place.
        rounds_midway: true if terms are rounded to the result's dtype before they are summed, as
            attention's weights are. Checks then allow an element an error that follows its row.
        invariant: true if, under `target.invariant`, a token's result has the same bits in any
            batch, layout and alignment: see `blocks/ordered.py`. `invariant=True` then gives the
            op every call, with the shipped configs, and compiles it with no implicit FMA. It
            refuses any other op that rounds, inside a module's forward.
        unset_integers: true if its integer results hold nothing, as unused seeds do.
        family: a name for ops that share classes, settings and configs.
        bound: see `Bound`. It must never come out under `Plan.size`.
        needs_gate: false for an op that takes no scalars, and is rare enough to be patched from
            Python where the gate cannot be built.
        host_scalars: true if the planner takes 0-dim tensors on the CPU, which no kernel may read.
        reads_flags: true if the planner calls `flags.flags`, which costs each call a little. Any
            planner may ask PyTorch for its default dtype, and whether it is deterministic.
        falls_back_on: what the planner declines, for the table of ops.
        valid: how to fill the arguments for which random values will not do, such as indices,
            when a recorded call is rebuilt: see `values`. `None` says that any values do.
        function: opreg's own function for it, if there is one. It takes the planner's arguments.
        gradient_call: from a plan and the planner's arguments, the op and arguments that the
            backward pass is likely to call, whose kernels then compile ahead.
    """
    return lambda plan: Op(name, plan, **declaration)


def override(shared: Op, **changes: Any) -> Callable[[Callable[..., Plan]], Op]:
    """Declare the decorated planner as a vendor's own for `shared`, changing any of its fields.

    It may lack optional tensors, and calls that give them then go native.
    """

    def declare(plan: Callable[..., Plan]) -> Op:
        expected, found = _parameters(shared.plan), _parameters(plan)
        optional = {name for name, text in expected.items() if text == f"{name}=None"} - {"out"}
        lacking = optional - found.keys()
        if list(found.values()) != [text for name, text in expected.items() if name not in lacking]:
            raise TypeError(
                f"a planner for {shared.name} must take {list(expected.values())}, "
                f"not {list(found.values())}"
            )
        whole = _declining(inspect.signature(shared.plan), lacking, plan) if lacking else plan
        return replace(shared, plan=whole, **changes)

    return declare


def _declining(
    signature: inspect.Signature, lacking: set[str], plan: Callable[..., Plan]
) -> Callable[..., Plan]:
    @functools.wraps(plan)
    def partial_plan(*args: Any, **kwargs: Any) -> Plan:
        given = signature.bind(*args, **kwargs).arguments
        for name in sorted(lacking):
            if given.pop(name, None) is not None:
                raise Decline(f"the back end's planner does not take {name}")
        return plan(**given)

    return partial_plan


def _parameters(plan: Callable[..., Plan]) -> dict[str, str]:
    parameters = inspect.signature(plan).parameters.values()
    return {each.name: str(each.replace(annotation=each.empty)) for each in parameters}
