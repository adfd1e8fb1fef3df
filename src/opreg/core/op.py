"""How an op is declared, and how a vendor replaces its planner."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from opreg.core.device import Device
from opreg.core.plan import Config, Plan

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

    def why_native(self, size: int) -> str | None:
        if self.measure_first and not self.measured:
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


def op(name: str, **declaration: Any) -> Callable[[Callable[..., Plan]], Op]:
    """Declare the decorated planner as an op.

    The planner takes a `Target`, then the op's arguments with a `TensorSpec` in place of each
    tensor. It returns a `Plan` or raises `Decline`. The dispatcher drops arguments that equal
    their default, so the planner repeats the schema's defaults.

    Keyword args:
        classes: the shape classes that the planner asks configs for.
        settings: each config key, with the values that it may take.
        overloads: the aten overloads to patch; none for an op that is only called directly.
        aliases: other names for the op in `include` and `exclude`.
        exact: whether results equal native bit for bit, as where data only moves.
        triage: for an op whose first argument is a list of tensors; sees a long one before any
            is described, and may raise `Decline`.
    """
    return lambda plan: Op(name, plan, **declaration)


def override(shared: Op, **changes: Any) -> Callable[[Callable[..., Plan]], Op]:
    """Declare the decorated planner as a vendor's own for `shared`, changing any of its fields."""

    def declare(plan: Callable[..., Plan]) -> Op:
        expected, found = _parameters(shared.plan), _parameters(plan)
        if found != expected:
            raise TypeError(f"a planner for {shared.name} must take {expected}, not {found}")
        return replace(shared, plan=plan, **changes)

    return declare


def _parameters(plan: Callable[..., Plan]) -> list[str]:
    parameters = inspect.signature(plan).parameters.values()
    return [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
