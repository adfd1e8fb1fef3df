"""`record()`: which calls ran on Triton, which went native, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch

from opreg.core.describe import describe, specs_of
from opreg.core.locks import fork_safe_lock
from opreg.core.plan import Config
from opreg.core.text import table
from opreg.formats.workload.calls import (
    RecordedCall,
    RecordedTensor,
    add_up,
    leaves,
    map_leaves,
    row_major,
)
from opreg.runtime import gate
from opreg.runtime.decision import Decision

if TYPE_CHECKING:
    from opreg.runtime.checks.verifier import Verifier

AnyLog = TypeVar("AnyLog", bound="Log")

LONGEST_LIST = 512  # of tensors, in a workload
NOT_INVARIANT = (
    "not invariant: "  # begins the reason of a call that `invariant=True` cannot vouch for
)

logs: tuple[Log, ...] = ()
verifier: Verifier | None = None  # the live scope's
lock = fork_safe_lock()  # a signal handler may take it too


@dataclass
class Row:
    """Calls that were alike in everything but their tensors' values."""

    op: str
    backend: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    path: Literal["triton", "native", "graph"]  # the last only for the steps of `generate`
    reason: str
    shape_class: str  # empty where no kernel ran
    config: dict[str, Any] | None
    count: int = 0

    @property
    def breaks_invariance(self) -> bool:
        return self.reason.startswith(NOT_INVARIANT)


@dataclass(slots=True)
class Seen:
    call: RecordedCall
    backend: str
    config: Config | None
    count: int = 0

    def counted(self) -> RecordedCall:
        args = [each[:LONGEST_LIST] if type(each) is list else each for each in self.call.args]
        is_cut = any(type(each) is list and len(each) > LONGEST_LIST for each in self.call.args)
        return replace(self.call, args=args, count=self.count, similar=self.count * is_cut)


class Log:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Seen] = {}
        self.steps: Counter[Any] = Counter()  # of `generate`, which are no part of a workload

    def add(self, key: Hashable, make: Callable[[], Seen]) -> None:
        """Count a call, under `lock`. Those with equal keys are alike."""
        seen = self._seen.get(key)
        if seen is None:
            seen = self._seen[key] = make()
        seen.count += 1

    @property
    def calls(self) -> list[RecordedCall]:
        with lock:
            return add_up(seen.counted() for seen in self._seen.values())

    @property
    def rows(self) -> list[Row]:
        """One for each distinct call, in the order of their first occurrence."""
        rows: dict[str, Row] = {}
        with lock:
            for seen in self._seen.values():
                call, config = seen.call, None if seen.config is None else dict(seen.config)
                shapes = tuple(tensor.shape for tensor in call.tensors)
                dtypes = tuple(tensor.dtype for tensor in call.tensors)
                outcome = call.path, call.reason, call.shape_class, config
                row = Row(call.op, seen.backend, shapes, dtypes, *outcome)
                args, kwargs = call.arguments(lambda tensor: tensor.strides)
                key = repr((row, *leaves([*args, *kwargs.values()])))
                rows.setdefault(key, row).count += seen.count
            steps = [
                Row("generate", backend, ((batch, 1),), (torch.int64,), path, why, "", None, count)
                for (backend, batch, path, why), count in self.steps.items()
            ]
        return [*rows.values(), *steps]

    def __str__(self) -> str:
        header = ("op", "backend", "path", "calls", "shapes", "config, or why native")
        return table(header, [_cells(row) for row in self.rows])


def _cells(row: Row) -> tuple[object, ...]:
    shapes = " ".join(str(list(shape)).replace(" ", "") for shape in row.shapes[:3])
    if len(row.shapes) > 3:
        shapes += f" and {len(row.shapes) - 3} more"
    detail = row.reason
    if row.config is not None:
        detail = f"{row.shape_class}: " + " ".join(f"{k}={v}" for k, v in row.config.items())
        detail = NOT_INVARIANT * row.breaks_invariance + detail
    return row.op, row.backend, row.path, row.count, shapes, detail


def record() -> AbstractContextManager[Log]:
    """Log the calls that reach opreg, from every thread. This patches nothing itself."""
    return attached(Log())


@contextmanager
def attached(log: AnyLog) -> Iterator[AnyLog]:
    attach(log)
    try:
        yield log
    finally:
        detach(log)


def attach(log: Log) -> None:
    global logs
    with lock:
        logs = (*logs, log)
        tell_gate()


def detach(log: Log) -> None:
    global logs
    with lock:
        logs = tuple(other for other in logs if other is not log)
        tell_gate()


def tell_gate() -> None:
    """The gate tells a log of every call, and leaves every kernel to a verifier."""
    if gate.module is not None:
        gate.module.watch(bool(logs), bool(verifier))


def note(
    op: str,
    backend: str,
    decision: Decision,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    overload: str = "",
) -> None:
    make = partial(_seen, op, overload, backend, decision, args, kwargs)
    try:
        metadata = describe((*args, *kwargs.values()), [])
    except RuntimeError:  # a tensor has no memory, or no strides
        metadata = make().call.identity()
    # A `Seen` keeps its config, so no other takes that id.
    outcome = decision.reason, decision.shape_class, id(decision.config)
    flags = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    key = (op, overload, backend, metadata, tuple(kwargs), outcome, flags)
    with lock:
        for log in logs:
            log.add(key, make)


def note_steps(backend: str, batch: int, path: str, reason: str) -> None:
    with lock:
        for log in logs:
            log.steps[backend, batch, path, reason] += 1


def _seen(
    op: str,
    overload: str,
    backend: str,
    decision: Decision,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Seen:
    values = [*args, *kwargs.values()]
    on_device = any(isinstance(each, torch.Tensor) and not each.is_cpu for each in leaves(values))
    values = map_leaves(partial(_recorded, on_device), values)
    call = RecordedCall(
        op,
        overload,
        values[: len(args)],
        dict(zip(kwargs, values[len(args) :])),
        path="triton" if decision.prepared else "native",
        reason=decision.reason,
        shape_class=decision.shape_class,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        default_dtype=torch.get_default_dtype(),
    )
    return Seen(call, backend, decision.config)


def _recorded(call_is_on_device: bool, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        if isinstance(value, torch.Generator):
            return None
        return value.type if isinstance(value, torch.device) else value
    shape, on_host = tuple(value.shape), call_is_on_device and value.is_cpu
    try:
        (spec,) = specs_of([value], [])
    except RuntimeError:
        return RecordedTensor(shape, row_major(shape), value.dtype, 0, on_host)
    return RecordedTensor(shape, spec.strides, value.dtype, spec.misalignment, on_host)
