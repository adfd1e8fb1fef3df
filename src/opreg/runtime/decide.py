"""Decide how an op's call runs: on which kernel, or on PyTorch's and why.

`choose` is the routing rule. It sees only the call's metadata, PyTorch's flags and the configs.
`decide` adds whether the chosen kernel is ready.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

import torch

from opreg.core.arguments import fits_its_width
from opreg.core.backend import Backend
from opreg.core.device import CompileError, Device
from opreg.core.memory import is_out_of_memory
from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Decline
from opreg.core.torch_private import hide_from_dynamo
from opreg.runtime import report
from opreg.runtime.autotune import tune_class
from opreg.runtime.checks.aside import Call
from opreg.runtime.checks.trial import Trial, subject_of
from opreg.runtime.checks.updates import UpdateTrial
from opreg.runtime.checks.verifier import Unjudged
from opreg.runtime.decision import Decision
from opreg.runtime.invariance.rules import Watch
from opreg.runtime.planned import Planned, plan_call
from opreg.runtime.prepared import Prepared
from opreg.runtime.registry import is_bare
from opreg.runtime.variants import variants_of

COMPILING = "the kernel is still compiling, and PyTorch's gives the same bits"
DRAWS = "the kernel would draw other random numbers than PyTorch's"
DISABLED = "the kernel is disabled: it failed its check against native"

# A program whose calls are within this factor of a threshold is likely to pass it some time.
NEAR = 16
INCONCLUSIVE_CHECKS = 4  # in a row, after which an op that gives native's bits is checked rarely


class NotNow(Decline):
    """A decline that holds for this call only."""


class Choice(NamedTuple):
    planned: Planned | None  # None if the planner declined
    why_native: str | None
    is_near: bool = False  # to a threshold over which calls would wait for a compile


class Decider:
    """For one op, under one set of options."""

    def __init__(
        self,
        op: Op,
        backend: Backend,
        force: bool,
        target: Callable[[torch.device], Target],
        simulate: bool = False,
        keep_tuned: Callable[[str, str, str, Entry], None] | None = None,
        decider_of: Callable[[str], Decider] | None = None,
        watch: Watch = Watch.NOTHING,
    ) -> None:
        """`keep_tuned` turns on autotuning."""
        self.op = op
        self.backend = backend
        self.watch = watch
        self.is_bare = not simulate and is_bare(backend)  # so there is no native kernel
        self.force = force or self.is_bare
        self.target = cache(target)
        self.refuse = None if simulate else backend.refuse
        self.checks_first_use = not (simulate or backend.proven)
        self.gives_native_bits = op.gives_native_bits(backend.proven)
        # Autotuning changes the configs, and other people's planners expect plain integers.
        self._is_ours = op.plan.__module__.startswith("opreg.")
        self.can_be_traced = keep_tuned is None and self._is_ours
        self.reads_flags = op.reads_flags or not self._is_ours
        self._keep_tuned = keep_tuned
        self._decider_of = decider_of
        self._tuned_at: dict[tuple[Device, str], int] = {}
        self._inconclusive: Counter[Hashable] = Counter()
        self._warned = False

    def floor(self, device: torch.device) -> float:
        """The size under which every shape class goes native."""
        if self.force:
            return 0
        tunes = self._keep_tuned is not None
        entries = self.target(device).entries.values()
        return min([each.threshold(tunes) for each in entries], default=inf)

    def choose(
        self, target: Target, args: Sequence[Any], kwargs: dict[str, Any], inplace: bool
    ) -> Choice:
        try:
            planned = plan_call(self.op, target, args, kwargs, inplace)
            plan, entry = planned.plan, planned.entry
            if plan.seed is not None and not self.force:
                raise Decline(DRAWS)
            if plan.launches and not self.force and (reason := entry.why_native(plan.size)):
                is_near = not self.gives_native_bits and entry.is_near(plan.size, NEAR)
                return Choice(planned, f"{reason} (class {plan.shape_class})", is_near)
            target.device.admit(plan)
            if not self._is_ours and not all(map(fits_its_width, plan.launches)):
                raise Decline("an integer needs 64 bits, and the launch is not wide")
        except Decline as decline:
            return Choice(None, str(decline))
        return Choice(planned, None)

    def decide(
        self, call: Call, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Choice, Decision]:
        """`args` and `kwargs` are the call's, with a `TensorSpec` for each tensor."""
        choice = self.choose(target, args, kwargs, call.inplace)
        if choice.planned is not None:
            self._start_gradient(call, choice.planned)
        try:
            if choice.planned is not None and self._should_tune(choice.planned):
                self._tune(call, choice.planned)
                choice = self.choose(target, args, kwargs, call.inplace)
            if choice.why_native is None:
                assert choice.planned is not None
                return choice, self._prepare(call, choice.planned)
        except Decline as decline:
            return choice, Decision(str(decline), holds=not isinstance(decline, NotNow))
        except CompileError as error:
            if self.force:
                raise
            self._warn_once(f"opreg: using PyTorch's {self.op.name} where needed, as {error}")
            return choice, Decision("the kernel failed to compile")
        if choice.planned is not None and choice.is_near:
            variants_of(target.device).start(choice.planned.plan.launches)
        return choice, Decision(choice.why_native)

    def _start_gradient(self, call: Call, forward: Planned) -> None:
        device, predict = forward.target.device, self.op.gradient_call
        if predict is None or self._decider_of is None or device.compile_target is None:
            return
        if call.args[0].requires_grad:
            name, args = predict(forward.plan, *forward.args)
            decider = self._decider_of(name)
            choice = decider.choose(decider.target(forward.plan.result.device), args, {}, False)
            if choice.planned is not None and (choice.why_native is None or choice.is_near):
                variants_of(device).start(choice.planned.plan.launches)

    def _prepare(self, call: Call, planned: Planned) -> Decision:
        plan, device = planned.plan, planned.target.device
        must_run = self.force or report.verifier or not self.gives_native_bits
        if not must_run and (pending := variants_of(device).start(plan.launches)):
            if (is_waiting := partial(_is_waiting, pending, device))():
                return Decision(COMPILING, holds=is_waiting)
        prepared = Prepared(plan, device, planned.written_with, planned.resizes)
        if not plan.launches:
            return Decision("the result is empty: nothing to launch", prepared)
        can_check = self.checks_first_use and plan.seed is None
        is_settled = not can_check or self._check_first_use(call, planned)
        return Decision("supported", prepared, plan.shape_class, planned.entry.config, is_settled)

    def _should_tune(self, planned: Planned) -> bool:
        """A class whose tuning settled nothing is tried again on a much larger call."""
        if self._keep_tuned is None or not planned.plan.launches or planned.entry.measured:
            return False
        if planned.plan.seed is not None:  # each trial would advance the program's generator
            return False
        tuned_at = self._tuned_at.get((planned.target.device, planned.plan.shape_class), 0)
        return planned.plan.size > 16 * tuned_at

    def _tune(self, call: Call, planned: Planned) -> None:
        assert self._keep_tuned is not None
        target, plan = planned.target, planned.plan
        with _trial(call, planned, "tuned") as trial:
            tuned = tune_class(planned, trial)
        target.entries[plan.shape_class] = tuned
        self._tuned_at[target.device, plan.shape_class] = plan.size
        if tuned.measured and self.op.default is None:  # other programs lack a user's op
            self._keep_tuned(target.device.name, self.op.name, plan.shape_class, tuned)

    def _check_first_use(self, call: Call, planned: Planned) -> bool:
        """Decline a wrong kernel. False if it is right on this call, but that proves too little."""
        plan, device = planned.plan, planned.target.device
        subject, checked = subject_of(plan), variants_of(device).checked
        if subject not in checked:
            count = self._inconclusive[subject] = self._inconclusive[subject] + 1
            if self.gives_native_bits and count > INCONCLUSIVE_CHECKS and count & (count - 1):
                if self.is_bare:
                    return False
                raise NotNow("the kernel waits for a call that it can be checked on")
            try:
                with _trial(call, planned, "checked") as trial:
                    fault = trial.fault(plan)
            except Unjudged:  # as the CPU cannot redraw a bare chip's dropout for its gradient
                return True
            if fault is None and not trial.is_conclusive:
                return False
            checked[subject] = fault is None
            if fault is not None:
                warnings.warn(
                    f"opreg: a {self.op.name} kernel (class {plan.shape_class}) failed its check "
                    f"against PyTorch on {device.name}, and will not be used: {fault}. "
                    "Please report this with the output of `opreg check`.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        if not checked[subject]:
            raise Decline(DISABLED)
        return True

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)


@hide_from_dynamo
def _is_waiting(pending: list[Future[None]], device: Device) -> bool:
    """A graph would keep the slower kernel for good, so a capture waits for the compile."""
    if report.verifier or all([future.done() for future in pending]):
        return False
    return not device.is_capturing()


@contextmanager
def _trial(call: Call, planned: Planned, purpose: str) -> Iterator[Trial | UpdateTrial]:
    device = planned.target.device
    with device.guard():
        if device.is_capturing():
            raise NotNow(f"the kernel cannot be {purpose} during graph capture")
        try:
            if planned.plan.updates:
                yield UpdateTrial(call, planned)
            else:
                yield Trial(call, device, planned.plan.result, planned.op)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise NotNow(f"there is no memory to spare for the kernel to be {purpose}") from None
