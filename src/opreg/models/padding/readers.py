"""Whether a program reads the padding so often that skipping it costs more than it saves."""

from __future__ import annotations

from opreg.models.recompute import as_in_forward

_PATIENCE, _MOST = 4, 10


class Readers:
    """If most steps are run again, the next ones keep their padding, for ever longer."""

    def __init__(self) -> None:
        self.debt = 0
        self.pause = 0  # calls

    def note_replay(self) -> None:
        self.debt = min(self.debt + 2, _MOST)
        if self.debt >= _PATIENCE:
            self.pause = 2**self.debt

    @as_in_forward
    def are_expected(self) -> bool:
        """Counts a call."""
        if self.pause:
            self.pause -= 1
            return True
        self.debt = max(self.debt - 1, 0)
        return False
