"""Tell `record()` how the steps of `generate` ran."""

from __future__ import annotations

from opreg.runtime import report
from opreg.runtime.direct.dispatch import deciding_scope


def note(batch: int, path: str, reason: str) -> None:
    if report.logs:
        scope = deciding_scope()
        backend = scope.profile.backend.name if scope and scope.profile else ""
        report.note_steps(backend, batch, path, reason)
