"""Teach the gate a decision, for every call on which the planner would take the same steps.

The planner runs once more, on the stand-ins of `core/symbols.py`. The gate keeps the trace, and
where its results go in the plan. So a new length costs no more than one that it has seen.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeGuard

import torch

from opreg.core.arguments import Grid, grid_of, words_of
from opreg.core.device import Device, Launcher
from opreg.core.op import Target
from opreg.core.plan import OUT, TABLE, Decline, TensorSpec, extra
from opreg.core.symbols import MAX_REGISTERS, Symbol, Tape, live
from opreg.core.torch_private import hide_from_dynamo
from opreg.runtime.checks.trial import subject_of
from opreg.runtime.decide import Choice, Decider
from opreg.runtime.decision import Decision
from opreg.runtime.planned import Planned
from opreg.runtime.prepared import upload

NOTHING = -1


class Work(NamedTuple):
    """The fields of a `Route` in `gate/route.h`. Arrays of integers travel as bytes."""

    numbers: bytes
    from_registers: bytes
    sample: torch.Tensor | None  # from the allocator to use
    allocations: list[TensorSpec]
    launches: list[Launched]
    results: bytes
    integers: int
    written: int
    resizes: bool
    elementwise: bool
    updates: int
    counts_versions: bool
    table: bytes
    tail: bytes
    upload: Callable[[bytearray], torch.Tensor | None] | None
    seed: int
    draw: Callable[[torch.Tensor, torch.Generator | None], str]


class Launched(NamedTuple):
    launcher: bytes | Callable[[Grid, list[int]], str]
    pointers: bytes
    values: int


class Lesson(NamedTuple):
    decision: Decision
    holds: Callable[[], bool] | None
    work: Work | None
    steps: bytes | None  # None if it is for exactly this call's sizes and numbers


def lesson(choice: Choice, decision: Decision, tape: Tape | None = None) -> Lesson:
    work = None
    if decision.prepared is not None:
        assert choice.planned is not None
        work = _work(choice.planned, decision.prepared.launchers)
    holds = decision.holds if callable(decision.holds) else None
    return Lesson(decision, holds, work, None if tape is None else b"".join(tape.steps))


def traced_lesson(
    decider: Decider,
    target: Target,
    call: tuple[Sequence[Any], dict[str, Any], bool],
    choice: Choice,
    decision: Decision,
    is_long: bool = False,
) -> Lesson:
    """`choice` is for plain numbers. A trace that does not repeat it is not used. Of a long call,
    only the floats are followed.
    """
    tape, (args, kwargs, inplace) = Tape(), call
    args, values = [_with_symbols(tape, each, is_long) for each in (args, kwargs.values())]
    try:
        traced = decider.choose(target, args, dict(zip(kwargs, values)), inplace)
        if traced.planned is not None and traced.why_native is None:
            # Hashing fixes all that selects the kernels, and what their first use vouched for.
            plan = traced.planned.plan
            hash(subject_of(plan) if decider.checks_first_use else plan.variants)
        taught = lesson(traced, decision, tape)
    except Exception:  # of a planner that wants real integers
        return lesson(choice, decision)
    finally:
        tape.is_open = False
    is_sound = traced == choice and tape.registers <= MAX_REGISTERS
    return taught if is_sound else lesson(choice, decision)


def _with_symbols(tape: Tape, values: Iterable[Any], only_floats: bool = False) -> list[Any]:
    traced = []
    for value in values:
        if type(value) is TensorSpec and not only_floats:
            shape = tuple([tape.input(size, 0) for size in value.shape])
            strides = tuple([tape.input(stride, 0) for stride in value.strides])
            value = TensorSpec(shape, strides, *value[2:])
        elif type(value) is list:
            value = _with_symbols(tape, value, only_floats)
        elif type(value) is float or (type(value) is int and not only_floats):
            value = tape.input(value)
        traced.append(value)
    return traced


def _work(planned: Planned, launchers: list[Launcher]) -> Work:
    """The gate numbers the call's own tensors, then those that it allocates, then the table."""
    plan, device, count = planned.plan, planned.target.device, len(planned.tensors)
    written = count - 1 if "out" in planned.kwargs else NOTHING
    written = 0 if planned.kwargs.get("inplace") else written
    allocations = [plan.result] if written == NOTHING or planned.resizes else []
    places = {OUT: count if written == NOTHING else written}
    count += written == NOTHING
    for number, spec in enumerate(plan.extras):
        places[extra(number)] = count if spec else NOTHING
        allocations += [spec] if spec else []
        count += spec is not None
    places[TABLE] = count

    numbers = [number for spec in allocations for number in (*spec.shape, *spec.strides)]
    launches = []
    for launch, launcher in zip(plan.launches, launchers):
        words, pointers = words_of(launch)
        numbers += (*grid_of(launch), *words)
        located = [(place, places.get(position, position)) for place, position in pointers]
        packed = getattr(launcher, "packed", None) or partial(_launch, device, launcher)
        launches.append(Launched(packed, _bytes(chain(*located)), len(words)))
    numbers = [*map(live, (*numbers, *plan.integers))]
    free = [(place, each.register) for place, each in enumerate(numbers) if _is_symbol(each)]
    listed, tail = plan.table or ((), b"")
    return Work(
        _bytes([0 if _is_symbol(each) else each for each in numbers]),
        _bytes(chain(*free)),
        _sample(device),
        allocations,
        launches,
        _bytes([places[position] for position in (OUT, *map(extra, range(plan.returned)))]),
        len(plan.integers),
        written,
        planned.resizes,
        plan.elementwise,
        plan.updates,
        plan.counts_versions,
        _bytes([places.get(position, position) for position in listed]),
        tail,
        plan.table and partial(upload, device),
        NOTHING if plan.seed is None else places[extra(plan.seed)],
        partial(_draw, device),
    )


def _is_symbol(value: Any) -> TypeGuard[Symbol]:
    return issubclass(type(value), Symbol)


def _bytes(numbers: Iterable[int]) -> bytes:
    return array("q", numbers).tobytes()


@hide_from_dynamo
def _launch(device: Device, launcher: Launcher, grid: Grid, words: list[int]) -> str:
    try:
        with nullcontext() if device.is_current() else device.guard():
            launcher(grid, words)
    except Decline as decline:
        return str(decline)
    return ""


@hide_from_dynamo
def _draw(device: Device, seed: torch.Tensor, generator: torch.Generator | None) -> str:
    try:
        device.draw(seed, generator)
    except Decline as decline:
        return str(decline)
    return ""


@cache
def _sample(device: Device) -> torch.Tensor | None:
    """A vendor's tensors may be of a class of its own, which only its kernels can make."""
    is_pytorchs = device.device.type in ("cpu", "cuda")
    return torch.empty(0, device=device.device) if is_pytorchs else None
