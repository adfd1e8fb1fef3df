"""What differed and where, and the summary of it when the process ends."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import traceback
from collections import Counter
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import torch

from opreg.runtime.ending import at_exit

_OURS = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}")
_STANDARD = sysconfig.get_path("stdlib")


class Finding(NamedTuple):
    op: str
    overload: str
    error: str
    frames: list[traceback.FrameSummary]  # the innermost first
    script: str

    def __str__(self) -> str:
        called = f"aten::{self.overload}" if self.overload else "called directly"
        lines = [f"opreg: {self.op} ({called}) differs from PyTorch: {self.error}"]
        lines += [
            f'  File "{frame.filename}", line {frame.lineno}: {frame.line}' for frame in self.frames
        ]
        return "\n".join(lines)


class MismatchWarning(RuntimeWarning):
    """Under `verify`, a kernel's result differed from PyTorch's. It is raised if `"strict"`.

    Attributes:
        op: the op's name, as `exclude` takes it.
        script: Python source that repeats the call on random values in the same layout.
    """

    def __init__(self, message: str, op: str = "", script: str = "") -> None:
        super().__init__(message)
        self.op, self.script = op, script


def warning_of(finding: Finding) -> MismatchWarning:
    advice = f"exclude=[{finding.op!r}] leaves the op to PyTorch. This script has the same layout:"
    return MismatchWarning(f"{finding}\n{advice}\n\n{finding.script}", finding.op, finding.script)


def user_frames() -> list[traceback.FrameSummary]:
    """The line that called PyTorch, and if that is a library's, the user's own line as well."""
    frames = _callers(traceback.extract_stack())
    if not frames:  # a device's backward thread, which works for one that waits in `backward()`
        stacks = map(traceback.extract_stack, sys._current_frames().values())
        autograd = os.path.dirname(torch.autograd.__file__)
        waiting = (stack for stack in stacks if stack[-1].filename.startswith(autograd))
        frames = _callers(next(waiting, []))
    own = [frame for frame in frames if "-packages" not in frame.filename][:1]
    return frames[:1] + [frame for frame in own if frame is not frames[0]]


def _callers(stack: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    def is_plumbing(file: str) -> bool:
        is_standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
        return is_standard or file.startswith(_OURS)

    return [frame for frame in reversed(stack) if not is_plumbing(frame.filename)]


class Tally:
    """The whole process's checks. Programs often silence warnings, so it is printed at the end."""

    def __init__(self) -> None:
        self.is_wanted = False  # even if nothing differs
        self.clear()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self.checked: Counter[str] = Counter()
        self.differed: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self.findings: dict[str, Finding] = {}
        self._lock = threading.Lock()
        self._prints_at_exit = False

    def add(self, op: str, finding: Finding | None) -> None:
        with self._lock:
            self.checked[op] += 1
            if finding is not None:
                self.differed[op] += 1
                self.findings.setdefault(op, finding)
            if (finding or self.is_wanted) and not self._prints_at_exit:
                self.print_at_exit()

    def skip(self, reason: str) -> None:
        with self._lock:
            self.skipped[reason] += 1

    def print_at_exit(self) -> None:
        self._prints_at_exit = True
        at_exit(self._print)

    def _print(self) -> None:
        if self._prints_at_exit:
            self._prints_at_exit = False
            print(self.summary(), file=sys.stderr)

    def summary(self) -> str:
        """Each op's script is saved to a temporary file, which this names."""
        rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        outcome = "no call was verified, as no kernel ran; with force, small calls run one too"
        outcome += ", and with simulate, those on the CPU"
        if self.checked or self.skipped:
            calls = f"{self.checked.total():,} calls of {len(self.checked)} ops"
            outcome = f"verified {calls}: {self.differed.total() or 'none'} differed"
        lines = [f"opreg (process {os.getpid()}{rank}): {outcome}"]
        lines += [f"  {count:,} more went unchecked: {why}" for why, count in self.skipped.items()]
        for op, finding in self.findings.items():
            lines += [str(finding), f"  in {self.differed[op]:,} of {self.checked[op]:,} calls"]
            try:
                with NamedTemporaryFile("wb", suffix=".py", prefix="opreg-", delete=False) as file:
                    file.write(finding.script.encode())
                lines[-1] += f"; to reproduce it: python {file.name}"
            except OSError:
                lines.append(finding.script)
        return "\n".join(lines)


tally = Tally()
