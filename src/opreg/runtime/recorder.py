"""`opreg run --record`: a log of bounded size, which adds itself to a file until the job ends."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock

from opreg.formats.config.document import ConfigError
from opreg.formats.workload.calls import RecordedCall, Workload, add_up, merge
from opreg.formats.workload.earlier import set_aside
from opreg.formats.workload.file import load, save
from opreg.formats.workload.fold import fold, weight
from opreg.runtime import report, scopes
from opreg.runtime.anonymous import anonymous
from opreg.runtime.ending import at_exit, uninterrupted

ROOM = 100_000  # by `fold.weight`: 1,000 to 2,000 calls
PAUSE = 5.0  # seconds between saves, at least
SAVING_SHARE = 0.005  # of the time, at most
LOCK_TIMEOUT = 60


class Recorder(report.Log):
    """The file is the job's, and each of its processes adds what it has seen since it last did."""

    def __init__(self, path: Path, room: int = ROOM, earlier: dict[str, str] | None = None) -> None:
        """`earlier` has the stamps of the files that an earlier job recorded under this name."""
        super().__init__()
        self._earlier = earlier or {}
        self._path, self._room = path, room
        self._folded: list[RecordedCall] = []
        self._weight = 0  # of the calls that have come since
        self._backend = self._card = ""
        self._watched_in = 0  # the process that saves from time to time, and at its end
        self._has_complained = False

    def start(self) -> None:
        report.attach(self)
        os.register_at_fork(after_in_child=self._forget)

    def add(self, key: Hashable, make: Callable[[], report.Seen]) -> None:
        seen = self._seen.get(key)
        if seen is not None:
            seen.count += 1
            return
        if self._weight > self._room:
            # In one step, as a signal may come at any moment.
            self._folded, self._seen, self._weight = fold(self.calls, self._room), {}, 0
        super().add(key, partial(_without_data, make))
        self._weight += weight(self._seen[key].call)
        if self._watched_in != os.getpid():
            self._watched_in = os.getpid()
            at_exit(self.save)
            with suppress(RuntimeError):  # Python is shutting down
                threading.Thread(target=self._keep_saving, name="opreg", daemon=True).start()
        if not self._card:
            self._note_card()

    @property
    def calls(self) -> list[RecordedCall]:
        with report.lock:
            return add_up([*self._folded, *super().calls])

    def save(self) -> None:
        """A failure is no reason to stop the job: the calls are kept for the next try."""
        with uninterrupted(), report.lock:
            try:
                if calls := self.calls:
                    for path, stamp in self._earlier.items():
                        with _lock_of(Path(path)):
                            set_aside(Path(path), stamp)
                    self._earlier = {}
                    _add_to_file(Workload(calls, self._backend, self._card), self._path, self._room)
                    self._forget()
            except (OSError, ConfigError) as error:
                if not self._has_complained:
                    self._has_complained = True
                    print(f"opreg: the workload could not be saved: {error}", file=sys.stderr)

    def _forget(self) -> None:
        self._folded, self._seen, self._weight = [], {}, 0

    def _note_card(self) -> None:
        scope = scopes.active()
        if scope and scope.profile:
            self._backend = scope.profile.backend.name
            self._card = scope.profile.card

    def _keep_saving(self) -> None:
        """For a job that is killed outright."""
        took = 0.0
        while True:
            time.sleep(max(PAUSE, took / SAVING_SHARE))
            started = time.monotonic()
            self.save()
            took = time.monotonic() - started


def _without_data(make: Callable[[], report.Seen]) -> report.Seen:
    seen, scope = make(), scopes.active()
    seen.call = anonymous(seen.call, scope.profile if scope else None)
    return seen


def _add_to_file(workload: Workload, path: Path, room: int) -> None:
    with _lock_of(path):
        saved = [load(path)] if path.exists() else []
        save(merge([*saved, workload]), path, room)


def _lock_of(path: Path) -> FileLock:
    """A job's processes are on one machine, so the lock need not lie among the user's files."""
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    return FileLock(Path(gettempdir(), f"opreg-{os.getuid()}-{digest}.lock"), LOCK_TIMEOUT)
