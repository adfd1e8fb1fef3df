"""How an op is declared, and how a vendor replaces its planner."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from opreg.core.device import Device
from opreg.core.plan import Config, Decline, Plan

Settings = Mapping[str, Sequence[Any]]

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
    measure_first: bool = False  # the class is likely to be slow, so it waits for a measurement
    measured: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.measure_first and not self.measured

    def why_native(self, size: int) -> str | None:
        if self.is_waiting:
            return "the kernel waits for force or a measurement"
        if size < self.native_below or (self.native_above is not None and size > self.native_above):
            return f"native is {'' if self.measured else 'expected to be '}faster at this size"
        return None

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

    def config(self, shape_class: str) -> Config:
        return self.entries[shape_class].config

    def with_entry(self, shape_class: str, entry: Entry) -> Target:
        return Target(self.device, self.entries | {shape_class: entry})


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    plan: Callable[..., Plan]
    classes: Sequence[str]
    settings: Settings
    overloads: Sequence[str] = ()
    aliases: Sequence[str] = ()
    exact: bool = True
    triage: Callable[[Target, list[torch.Tensor]], None] | None = None
    long_classes: Sequence[str] = ()
    family: str = ""
    gated: bool = False
    ambient: Callable[[], dict[str, Hashable]] | None = None
    falls_back_on: str = ""
    optional: Sequence[str] = ()
    ambiguous: Callable[..., list[torch.Tensor] | None] | None = None
    dense_class: str = ""
    default: Entry | None = None  # of a user's op, in place of the shipped configs
    patient: bool = False

    @property
    def config_name(self) -> str:
        """What its shipped and tuned configs stand under."""
        return self.family or self.name


def op(name: str, **declaration: Any) -> Callable[[Callable[..., Plan]], Op]:
    """Declare the decorated planner as an op.

    The planner takes a `Target`, then the op's arguments with a `TensorSpec` in place of each
    tensor. It returns a `Plan` or raises `Decline`. It takes every argument of the schema, and
    repeats the defaults. An output is always named `out`. An in-place overload adds
    `inplace=True`, and its first tensor is then `OUT`.

    Keyword args:
        classes: the shape classes that the planner asks configs for.
        settings: each config key, with the values that it may take.
        overloads: the aten overloads to patch; none for an op that is only called directly.
        aliases: other names for the op in `include` and `exclude`.
        exact: whether results equal native bit for bit, as where data only moves.
        triage: for an op whose first argument is a list of tensors; sees a long one before any
            is described, and may raise `Decline`.
        long_classes: those of calls with over 8 tensors, which the gate never takes for small.
        family: a name for ops that share classes, settings and configs.
        gated: whether it is called too often, or takes scalars, to be patched from Python alone.
        ambient: gives the planner further keywords, from PyTorch's determinism flags and default
            dtype. The gate's cache knows of no other global state.
        falls_back_on: what the planner declines, for the table of ops.
        optional: keywords that a vendor's planner may lack. Calls that use them then go native.
        dense_class: the class of calls on contiguous tensors of one shape and dtype. Where that
            goes native, the gate hands such calls back unplanned.
        ambiguous: for an op whose calls may have several right results, as where indices repeat
            in a write. It takes our results, native's and the arguments, and gives ours with
            native's choices in place of our valid ones. Those must then equal native's exactly.
            `None` says that this call leaves no choice.
        patient: whether small calls go native until they have come often enough to pay for a
            plan. Only for kernels that give native's bits, or results would change on the way.
    """
    return lambda plan: Op(name, plan, **declaration)


def override(shared: Op, **changes: Any) -> Callable[[Callable[..., Plan]], Op]:
    """Declare the decorated planner as a vendor's own for `shared`, changing any of its fields."""

    def declare(plan: Callable[..., Plan]) -> Op:
        expected, found = _parameters(shared.plan), _parameters(plan)
        lacking = {name for name in shared.optional if name not in found}
        if list(found.values()) != [text for name, text in expected.items() if name not in lacking]:
            raise TypeError(
                f"a planner for {shared.name} must take {list(expected.values())}, "
                f"not {list(found.values())}"
            )
        return replace(shared, plan=_declining(lacking, plan) if lacking else plan, **changes)

    return declare


def _declining(keywords: set[str], plan: Callable[..., Plan]) -> Callable[..., Plan]:
    @functools.wraps(plan)
    def partial_plan(*args: Any, **kwargs: Any) -> Plan:
        if used := sorted(keywords & kwargs.keys()):
            raise Decline(f"the back end's planner does not take {used[0]}")
        return plan(*args, **kwargs)

    return partial_plan


def _parameters(plan: Callable[..., Plan]) -> dict[str, str]:
    parameters = inspect.signature(plan).parameters.values()
    return {each.name: str(each.replace(annotation=each.empty)) for each in parameters}
