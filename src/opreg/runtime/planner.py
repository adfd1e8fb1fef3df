"""Decide, once for each combination of metadata, how an op's calls run."""

from __future__ import annotations

import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import inf
from typing import Any

import torch

from opreg.core.describe import Describer, describe, specs_of
from opreg.core.device import CompileError, Device
from opreg.core.locks import fork_safe_lock
from opreg.core.memory import is_out_of_memory
from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Decline, Plan, Resize, TensorSpec
from opreg.runtime.autotune import tune_class
from opreg.runtime.checks.aside import Call
from opreg.runtime.checks.trial import Trial, subject_of
from opreg.runtime.step import Runner, Step

# The cache is bounded by the tensors that its keys describe, as one key may describe thousands.
MAX_CACHED_TENSORS = 8192

PATIENCE = 4

RETIRED = "the kernel was retired: it failed its check against native"

_lock = fork_safe_lock()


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
        self.native_below = 0.0  # bytes under which every class goes native, on each device so far
        self.dense_below = 0.0  # the same for the op's dense class
        self._floors: dict[Device, tuple[float, float]] = {}
        self._verify = verify
        self._keep_tuned = keep_tuned
        self._tried_at: dict[tuple[Device, str], int] = {}
        self._unsettled: Counter[Hashable] = Counter()  # calls of each variant that is unchecked
        self._arrivals: deque[tuple[Hashable, int]] = deque()
        self._weight = 0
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
        if self.op.ambient is not None:
            kwargs = kwargs | self.op.ambient()
        if call.inplace:
            kwargs, written_with = kwargs | {"inplace": True}, [*tensors, tensors[0]]
        device = target.device
        try:
            plan, resizes = self.op.plan(target, *args, **kwargs), False
        except Resize as request:
            if call.inplace or not all(tensor.numel for tensor in tensors[:-1]):
                raise Decline("the tensor to resize may be one of the inputs") from None
            tensors[-1] = kwargs["out"] = request.result._replace(dtype=tensors[-1].dtype)
            plan, resizes = self.op.plan(target, *args, **kwargs), True
        if not plan.launches:
            runner = Runner(plan, device, written_with, resizes)
            return Step(runner, "the result is empty: nothing to launch")

        if not plan.shape_class:
            plan = plan._replace(shape_class=self.op.classes[0])
        shape_class = plan.shape_class
        if self._keep_tuned is not None and self._should_tune(target, plan):
            with _trial(call, device, plan, self.op, "tuned") as trial:
                tuned = tune_class(target, plan, trial, lambda t: self.op.plan(t, *args, **kwargs))
            target.entries[shape_class] = tuned
            self._floors.pop(device, None)
            self._tried_at[device, shape_class] = plan.size
            if tuned.measured and self.op.default is None:  # other programs lack a user's op
                self._keep_tuned(device.name, self.op.name, shape_class, tuned)
            plan = self.op.plan(target, *args, **kwargs)
        entry = target.entries[shape_class]
        if not self.force and (reason := entry.why_native(plan.size)):
            headroom = entry.native_below / max(plan.size, 1)
            return Step(None, f"{reason} (class {shape_class})", headroom=headroom)
        runner = Runner(plan, device, written_with, resizes)
        if self._verify and not self._check_first_use(plan, device, call):
            return Step(runner, "supported", shape_class, entry.config, holds=False)
        self.describe = device.describe or self.describe
        return Step(runner, "supported", shape_class, entry.config)

    def _target_of(self, tensors: Sequence[TensorSpec]) -> Target:
        if not tensors:
            raise Decline("there are no tensors")
        device = tensors[0].device
        target = self.target(device)
        if not self.force and target.device not in self._floors:
            self._note_floor(target)
        lacks = target.device.limits.lacks
        for tensor in tensors:
            if tensor.device != device:
                raise Decline("the tensors are on different devices")
            if tensor.misalignment % tensor.dtype.itemsize:
                raise Decline("a tensor's address is not a multiple of its element size")
            if tensor.dtype in lacks:
                raise Decline(f"the chip has no {tensor.dtype}")
        return target

    def _note_floor(self, target: Target) -> None:
        tunes = self._keep_tuned is not None
        floors = {
            name: inf if entry.is_waiting and not tunes else entry.native_below
            for name, entry in target.entries.items()
            if name not in self.op.long_classes
        }
        lowest = min(floors.values(), default=inf)
        self._floors[target.device] = lowest, floors.get(self.op.dense_class, 0)
        self.native_below, self.dense_below = map(min, zip(*self._floors.values()))

    def _should_tune(self, target: Target, plan: Plan) -> bool:
        """A class whose tuning settled nothing is tried again on a much larger call."""
        tried_at = self._tried_at.get((target.device, plan.shape_class), 0)
        return not target.entries[plan.shape_class].measured and plan.size > 16 * tried_at

    def _check_first_use(self, plan: Plan, device: Device, call: Call) -> bool:
        """Decline a wrong kernel. False if it is right on this call, but that proves too little."""
        variants = subject_of(plan)
        if variants not in device.verdicts:
            # A check is slow, so those that keep settling nothing become ever rarer.
            if (count := self._unsettled[variants]) > PATIENCE and count & (count - 1):
                self._unsettled[variants] += 1
                raise NotNow("the kernel waits for a call that it can be checked on")
            with _trial(call, device, plan, self.op, "checked") as trial:
                fault = trial.fault(plan)
            self._unsettled[variants] += 1
            if fault is None and not trial.is_conclusive:
                return False
            device.verdicts[variants] = fault is None
            if fault is not None:
                warnings.warn(
                    f"opreg: a {self.op.name} kernel (class {plan.shape_class}) failed its check "
                    f"against PyTorch on {device.name}, and will not be used: {fault}. "
                    "Please report this with the output of `opreg check`.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        if not device.verdicts[variants]:
            raise Decline(RETIRED)
        return True

    def remember(self, key: Hashable, step: Step, tensors: int) -> None:
        """Cache a step, dropping the oldest: planning one again costs microseconds."""
        with _lock:
            if key in self.steps or not step.holds:
                return
            self.steps[key] = step
            self._arrivals.append((key, tensors or 1))
            self._weight += tensors or 1
            while self._weight > MAX_CACHED_TENSORS and len(self._arrivals) > 1:
                oldest, weight = self._arrivals.popleft()
                del self.steps[oldest]
                self._weight -= weight


@contextmanager
def _trial(call: Call, device: Device, plan: Plan, op: Op, purpose: str) -> Iterator[Trial]:
    with device.guard():
        if device.is_capturing():
            raise NotNow(f"the kernel cannot be {purpose} during graph capture")
        try:
            yield Trial(call, device, plan.result, op)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise NotNow(f"there is no memory to spare for the kernel to be {purpose}") from None
