"""`record()`: which calls ran on Triton, which went native, and why."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from opreg.core.text import table
from opreg.runtime import gate
from opreg.runtime.step import Step

logs: tuple[Log, ...] = ()
_lock = threading.Lock()


@dataclass
class Row:
    """Calls that were alike in everything but their tensors' values."""

    op: str
    backend: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    path: Literal["triton", "native"]
    reason: str
    shape_class: str  # empty where no kernel ran
    config: dict[str, Any] | None
    count: int = 0


class Log:
    def __init__(self) -> None:
        self._rows: dict[tuple[Any, ...], Row] = {}

    @property
    def rows(self) -> list[Row]:
        """One for each distinct call, in the order of their first occurrence."""
        with _lock:
            return list(self._rows.values())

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
    return row.op, row.backend, row.path, row.count, shapes, detail


@contextmanager
def record() -> Iterator[Log]:
    """Log the calls that reach opreg, from every thread. This patches nothing itself."""
    global logs
    log = Log()
    with _lock:
        logs = (*logs, log)
        tell_gate()
    try:
        yield log
    finally:
        with _lock:
            logs = tuple(other for other in logs if other is not log)
            tell_gate()


def tell_gate() -> None:
    """While there is a log, the gate brings every call to Python."""
    if gate.module is not None:
        gate.module.set_recording(bool(logs))


def note(op: str, backend: str, step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    values = [v for a in (*args, *kwargs.values()) for v in (a if type(a) is list else [a])]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    scalars = [repr(value) for value in values if not isinstance(value, torch.Tensor)]
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    dtypes = tuple(tensor.dtype for tensor in tensors)
    strides = [tensor.stride() for tensor in tensors if tensor.layout == torch.strided]
    outcome = (step.reason, step.shape_class, str(step.config))
    key = (op, backend, shapes, dtypes, *strides, *scalars, *outcome)
    path: Literal["triton", "native"] = "triton" if step.runner else "native"
    with _lock:
        for log in logs:
            if key not in log._rows:
                config = None if step.config is None else dict(step.config)
                log._rows[key] = Row(op, backend, shapes, dtypes, path, *outcome[:2], config)
            log._rows[key].count += 1
