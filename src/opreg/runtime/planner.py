"""Decide, once for each combination of metadata, how an op's calls run."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch

from opreg.core.describe import Describer, describe, specs_of
from opreg.core.device import CompileError, Device
from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.runtime.autotune import tune_class
from opreg.runtime.step import Runner, Step
from opreg.runtime.trial import Call, agrees

# The cache is bounded by the tensors that its keys describe, as one key may describe thousands.
MAX_CACHED_TENSORS = 8192

RETIRED = "the kernel was retired: its first result differed from native"


class NotNow(Decline):
    """A decline that holds for this call only."""


class Planner:
    def __init__(
        self,
        op: Op,
        backend: str,
        force: bool,
        target: Callable[[torch.device], Target],
        *,
        describe: Describer = describe,
        verify: bool = False,
        keep_tuned: Callable[[str, str, str, Entry], None] | None = None,
    ) -> None:
        """`verify` checks each variant at its first use. `keep_tuned` turns on autotuning."""
        self.op = op
        self.backend = backend
        self.force = force
        self.target = cache(target)
        self.triage = None if force else op.triage
        self.describe = describe
        self.steps: dict[Hashable, Step] = {}
        self._verify = verify
        self._keep_tuned = keep_tuned
        self._arrivals: deque[tuple[Hashable, int]] = deque()
        self._weight = 0
        self._lock = threading.Lock()
        self._warned = False

    def plan(self, call: Call, tensors: list[TensorSpec]) -> Step:
        """The call's step. Its tensors' specs are appended to `tensors`."""
        try:
            return self._prepare(call, tensors)
        except NotNow:
            raise
        except Decline as decline:
            return Step(None, str(decline))
        except CompileError as error:
            if self.force:
                raise
            if not self._warned:
                self._warned = True
                message = f"opreg: using PyTorch's {self.op.name} where needed, as {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return Step(None, "the kernel failed to compile")

    def _prepare(self, call: Call, tensors: list[TensorSpec]) -> Step:
        args = specs_of(call.args, tensors)
        kwargs: dict[str, Any] = call.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, specs_of(kwargs.values(), tensors)))
        written_with = tensors if "out" in kwargs else ()
        target = self._target_of(tensors)
        device = target.device
        plan = self.op.plan(target, *args, **kwargs)
        if not plan.launches:
            runner = Runner(plan, device, written_with)
            return Step(runner.run, "the result is empty: nothing to launch")

        shape_class = plan.shape_class
        if self._keep_tuned is not None and not target.entries[shape_class].measured:
            _wait_out_capture(device, "tuned")

            def prepare(candidate: Target) -> Runner:
                return Runner(self.op.plan(candidate, *args, **kwargs), device, written_with)

            target.entries[shape_class] = tuned = tune_class(self.op, target, plan, call, prepare)
            self._keep_tuned(device.name, self.op.name, shape_class, tuned)
            plan = self.op.plan(target, *args, **kwargs)
        entry = target.entries[shape_class]
        if not self.force and (reason := entry.why_native(plan.size)):
            raise Decline(f"{reason} (class {shape_class})")
        runner = Runner(plan, device, written_with)
        if self._verify:
            self._check_first_use(plan, runner, call)
        self.describe = device.describe or self.describe
        return Step(runner.run, "supported", shape_class, entry.config)

    def _target_of(self, tensors: Sequence[TensorSpec]) -> Target:
        if not tensors:
            raise Decline("there are no tensors")
        device = tensors[0].device
        target = self.target(device)
        lacks = target.device.limits.lacks
        for tensor in tensors:
            if tensor.device != device:
                raise Decline("the tensors are on different devices")
            if tensor.misalignment % tensor.dtype.itemsize:
                raise Decline("a tensor's address is not a multiple of its element size")
            if tensor.dtype in lacks:
                raise Decline(f"the chip has no {tensor.dtype}")
        return target

    def _check_first_use(self, plan: Plan, runner: Runner, call: Call) -> None:
        verdicts = runner.device.verdicts
        variants = tuple(launch.variant for launch in plan.launches)
        if variants not in verdicts:
            _wait_out_capture(runner.device, "checked")
            # Native goes first: it raises on bad input, which is no fault of the kernel's.
            expected = call.on_scratch().natively()
            verdicts[variants] = agrees(call.on_scratch().on(runner), expected, self.op.exact)
            if not verdicts[variants]:
                warnings.warn(
                    f"opreg: a {self.op.name} kernel (class {plan.shape_class}) differed from "
                    f"PyTorch on {runner.device.name}, and will not be used. "
                    "Please report this with the output of `opreg check`.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        if not verdicts[variants]:
            raise Decline(RETIRED)

    def remember(self, key: Hashable, step: Step, tensors: int) -> None:
        """Cache a step, dropping the oldest: planning one again costs microseconds."""
        with self._lock:
            if key in self.steps:
                return
            self.steps[key] = step
            self._arrivals.append((key, tensors or 1))
            self._weight += tensors or 1
            while self._weight > MAX_CACHED_TENSORS and len(self._arrivals) > 1:
                oldest, weight = self._arrivals.popleft()
                del self.steps[oldest]
                self._weight -= weight


def _wait_out_capture(device: Device, what: str) -> None:
    with device.guard():
        if device.is_capturing():
            raise NotNow(f"the kernel cannot be {what} during graph capture")
