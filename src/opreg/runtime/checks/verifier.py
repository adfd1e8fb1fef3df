"""Run a call twice on the side, on its kernel and natively. The program's tensors are only read."""

from __future__ import annotations

import threading
import warnings
from typing import Any

import torch

from opreg.core.device import BARE_TYPES
from opreg.core.memory import is_out_of_memory
from opreg.core.op import Op
from opreg.core.plan import Decline
from opreg.runtime.checks.aside import Routed, on_host
from opreg.runtime.checks.findings import Finding, MismatchWarning, tally, user_frames, warning_of
from opreg.runtime.checks.script import reproducing
from opreg.runtime.checks.updates import OnCopies


class Unjudged(Exception):
    """The call cannot be checked, for the reason given."""


class Verifier:
    """One scope's. It warns once of each op; a strict one raises at every call that differs."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._warned: set[str] = set()
        self._thread = threading.local()

    def check(self, op: Op, overload: str, routed: Routed) -> None:
        """Raises `Decline` where the runner would. The caller then makes the call natively."""
        if getattr(self._thread, "is_busy", False):
            raise Decline("the call is opreg's own")  # which only the gate can tell by itself
        routed.claim()
        self._thread.is_busy = True
        try:
            with routed.device.guard(), torch.no_grad():
                if routed.device.is_capturing():
                    raise Unjudged("a graph was being captured")
                if routed.prepared.seed is not None:
                    raise Unjudged("the call draws random numbers")
                error = _error_of(op, routed)
                is_news = error is not None and op.name not in self._warned
                script = reproducing(op, overload, routed.call, self._options) if is_news else ""
        except Unjudged as reason:
            return tally.skip(str(reason))
        except Exception as failure:
            if not is_out_of_memory(failure):
                raise
            return tally.skip("there was no memory to spare")
        finally:
            self._thread.is_busy = False
        if error is None:
            return tally.add(op.name, None)
        finding = Finding(op.name, overload, error, user_frames(), script)
        tally.add(op.name, finding)
        if self._options["verify"] == "strict":
            raise warning_of(finding)
        if is_news:
            self._warned.add(op.name)
            file, line, *_ = finding.frames[0] if finding.frames else ("opreg", 0)
            warnings.warn_explicit(warning_of(finding), MismatchWarning, file, line)


def _error_of(op: Op, whole: Routed) -> str | None:
    routed = OnCopies(whole.call, whole.prepared) if whole.prepared.updates else whole
    try:
        expected = routed.natively()
    except Exception as error:  # the program's own call raises it again
        if is_out_of_memory(error):
            raise
        raise Unjudged("PyTorch raised an error") from None
    try:
        found = routed.on_kernel()
    except Exception as error:
        if isinstance(error, Decline) or is_out_of_memory(error):
            raise
        return f"the kernel raised {type(error).__name__}: {error}"
    if torch.float64 in routed.device.limits.lacks or routed.device.device.type in BARE_TYPES:
        return routed.call.on_host(routed.device).mismatch(op, on_host(found), on_host(expected))
    return routed.call.mismatch(op, found, expected)
