"""Run a call twice on the side, on its kernel and natively. The program's tensors are only read."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from opreg.core.describe import specs_of
from opreg.core.device import Device
from opreg.core.op import Op
from opreg.core.plan import Decline
from opreg.runtime.compare import map_tensors
from opreg.runtime.step import Runner
from opreg.runtime.trial import JUNK, Call
from opreg.runtime.verify.findings import Finding, MismatchWarning, tally, user_frames, warning_of
from opreg.runtime.verify.rule import Unjudged, difference
from opreg.runtime.verify.script import reproducing


class Verifier:
    """One scope's. It warns once of each op; a strict one raises at every call that differs."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._warned: set[str] = set()
        self._thread = threading.local()

    def check(
        self, op: Op, overload: str, call: Call, runner: Runner, addresses: list[int]
    ) -> None:
        """Raises `Decline` where the runner would. The caller then makes the call natively."""
        if getattr(self._thread, "is_busy", False):
            raise Decline("the call is opreg's own")  # which only the gate can tell by itself
        if (written := call.written) is not None:
            runner.claim(addresses, written)
        self._thread.is_busy = True
        try:
            with runner.device.guard(), torch.no_grad():
                if runner.device.is_capturing():
                    raise Unjudged("a graph was being captured")
                error = _error_of(op, call, runner, addresses)
                is_news = error is not None and op.name not in self._warned
                script = reproducing(op, overload, call, self._options) if is_news else ""
        except Unjudged as reason:
            return tally.skip(str(reason))
        except torch.OutOfMemoryError:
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


def _error_of(op: Op, call: Call, runner: Runner, addresses: list[int]) -> str | None:
    def natively(*args: Any, **kwargs: Any) -> Any:
        aside = Call(args, kwargs, call.native, call.inplace)
        if (written := aside.written) is not None:
            aside = aside.writing_to(_copy_of(written))
        return call.native(*aside.args, **aside.kwargs)

    try:
        expected = natively(*call.args, **call.kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the program's own call raises it again
        raise Unjudged("PyTorch raised an error") from None
    try:
        found = _on_kernel(call, runner, addresses)
    except (Decline, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"the kernel raised {type(error).__name__}: {error}"
    compared = found, expected, call.args, call.kwargs
    if torch.float64 in runner.device.limits.lacks:
        compared = map_tensors(Tensor.cpu, compared)
    return difference(op, natively, *compared)


def _on_kernel(call: Call, runner: Runner, addresses: list[int]) -> Any:
    addresses, out = list(addresses), None
    if call.written is not None:
        out = _copy_of(call.written)
        if call.inplace:
            addresses[0] = out.data_ptr()
    aside = copy(runner)
    aside.empty = _junk_on(runner.device)  # type: ignore[assignment]
    return aside.run(addresses, out)


def _copy_of(tensor: Tensor) -> Tensor:
    """With the same strides and alignment, but no more of the storage than it spans."""
    (spec,) = specs_of([tensor], [])
    if not spec.numel:
        return tensor.new_empty(tensor.shape)
    offset = spec.misalignment // tensor.itemsize
    memory = tensor.new_empty(offset + spec.span)
    memory[offset:] = tensor.as_strided((spec.span,), (1,))
    return memory.as_strided(spec.shape, spec.strides, offset)


def _junk_on(device: Device) -> Callable[..., Tensor]:
    """Fresh memory may still hold the right answer, from an earlier call."""
    return lambda *layout: device.empty(*layout).fill_(JUNK)
