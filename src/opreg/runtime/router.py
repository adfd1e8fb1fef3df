"""Carry out the decisions on one overload's calls, or on those of one of opreg's own functions.

The gate calls `floor`, `answer`, `refusal`, `note` and `object_to`, and does the rest itself.
`route` does it all in Python, where there is no gate, with a plain cache of the same answers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf
from typing import Any

import torch

from opreg.core.describe import describe, specs_of
from opreg.core.flags import flags
from opreg.core.op import Target
from opreg.core.plan import Decline, TensorSpec
from opreg.core.tensors import tensors_in
from opreg.core.torch_private import hide_from_dynamo, qualified, schema_of
from opreg.runtime import gate, report, trace
from opreg.runtime.checks.aside import Call, Routed
from opreg.runtime.decide import NEAR, Choice, Decider
from opreg.runtime.decision import Decision
from opreg.runtime.invariance import guard
from opreg.runtime.invariance.rules import Watch

# The cache is bounded by the tensors that its keys describe, as one key may describe thousands.
MAX_CACHED_TENSORS = 8192

_ORDINARY_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


class Router:
    is_in_forward = staticmethod(guard.is_in_forward)

    def __init__(
        self,
        decider: Decider,
        native: Callable[..., Any],
        overload: str = "",
        inplace: bool = False,
    ) -> None:
        self.decider = decider
        self.native = native
        self._reference = native  # what checks compare with
        if decider.is_bare:
            from opreg.runtime.bare.reference import through_cpu

            self._reference = through_cpu(native, overload)
        self.overload = overload  # empty for opreg's own functions
        self.inplace = inplace or is_inplace(overload)
        self.decisions: dict[Hashable, Decision] = {}
        # What the gate has learnt.
        self.routes: Any = gate.module and gate.module.Routes(decider.reads_flags, decider.watch)
        arguments = schema_of(overload).arguments if overload else ()
        self._keywords = ["out" if it.is_out else it.name for it in arguments if it.kwarg_only]
        returns = [str(each.type) for each in schema_of(overload).returns] if overload else []
        self._results = None if returns in ([], ["List[Tensor]"]) else len(returns)
        self._cached_tensors = 0
        self._native_dtypes = set(_ORDINARY_DTYPES)

    @hide_from_dynamo
    def route(self, *args: Any, **kwargs: Any) -> Any:
        was_inside = gate.exchange_inside(True)
        try:
            call = Call(args, kwargs, self._reference, self.inplace)
            result = self._run(call)
            if self._is_watched(result is None) and self.is_in_forward():
                self._object(call)
            return self.natively(*args, **kwargs) if result is None else result
        finally:
            gate.exchange_inside(was_inside)

    def natively(self, *args: Any, **kwargs: Any) -> Any:
        """For one of opreg's own functions. What its plain form calls is not patched, where
        there are native kernels to call.
        """
        was_inside = gate.exchange_inside(not self.decider.is_bare)
        try:
            return self.native(*args, **kwargs)
        finally:
            gate.exchange_inside(was_inside)

    @hide_from_dynamo
    def floor(self, tensor: torch.Tensor) -> tuple[float, float, bool]:
        """A `Router::Floor`, for the tensor's device."""
        decider = self.decider
        try:
            floor = decider.floor(tensor.device)
            compiles_ahead = decider.target(tensor.device).device.compile_target is not None
        except Decline:
            return 0, 0, False
        is_watched = compiles_ahead and not decider.gives_native_bits
        return floor, floor / NEAR if is_watched else inf, decider.refuse is not None

    @hide_from_dynamo
    def answer(
        self,
        values: list[Any],
        keywords: Iterable[str] | None,
        may_trace: bool,
        is_small: bool,
        is_long: bool,
    ) -> trace.Lesson | list[Any] | None:
        """A lesson, the call's results, or `None` for native. A small call goes native whatever
        the answer, and comes here only to have its kernels compiled ahead.
        """
        call = self._call(values, keywords)
        if report.verifier or self.refusal(values):
            result = None if is_small else self._run(call)
        else:
            try:
                target, args, kwargs = self._describe(call)
            except Decline as decline:
                return trace.Lesson(Decision(str(decline)), None, None, b"" if may_trace else None)
            choice, decision = self._decide(call, target, args, kwargs)
            if decision.holds and may_trace and self.decider.can_be_traced:
                specs = args, kwargs, self.inplace
                return trace.traced_lesson(self.decider, target, specs, choice, decision, is_long)
            if decision.holds:
                return trace.lesson(choice, decision)
            result = None if is_small else self._run(call, decision)
        if result is None or type(result) is list:  # of the tensors that were updated
            return result and []
        return [*result] if isinstance(result, tuple) else [result]

    @hide_from_dynamo
    def refusal(self, values: Sequence[Any]) -> str:
        """Why the vendor keeps the call native, for what its metadata does not show."""
        refuse = self.decider.refuse
        return next(filter(None, map(refuse, tensors_in(values))), "") if refuse else ""

    @hide_from_dynamo
    def note(self, values: list[Any], keywords: Iterable[str] | None, outcome: Any) -> None:
        decision = Decision(outcome) if isinstance(outcome, str) else outcome
        self._note(self._call(values, keywords), decision)

    @hide_from_dynamo
    def object_to(self, values: list[Any], keywords: Iterable[str] | None, reason: str) -> None:
        self._object(self._call(values, keywords), reason)

    def _is_watched(self, is_native: bool) -> bool:
        watch = self.decider.watch
        return watch is Watch.CALLS or (is_native and watch is not Watch.NOTHING)

    def _object(self, call: Call, reason: str = "") -> None:
        values = (*call.args, *call.kwargs.values())
        if not guard.may_round(values):
            return
        if self.decider.watch is Watch.CALLS:
            reason = guard.NO_ORDER
        elif not reason:
            try:
                reason = self.decider.choose(*self._describe(call), self.inplace).why_native or ""
            except Decline as decline:
                reason = str(decline)
        name = qualified(self.overload) if self.overload else f"opreg::{self.decider.op.name}"
        raise guard.refusal(name, reason or "the kernel cannot run on these tensors")

    def _call(self, values: list[Any], keywords: Iterable[str] | None) -> Call:
        if keywords is None:
            names = self._keywords
        else:  # the gate lists them after the values, for its key
            names = [*keywords]
            values = values[: len(values) - len(names)]
        split = len(values) - len(names)
        kwargs = dict(zip(names, values[split:]))
        return Call(tuple(values[:split]), kwargs, self._reference, self.inplace)

    def _run(self, call: Call, decision: Decision | None = None) -> Any:
        """The kernel's result, or `None` for native."""
        result, addresses = None, list[int]()
        values = (*call.args, *call.kwargs.values())
        try:
            if reason := self.refusal(values):
                raise Decline(reason)
            key = describe(values, addresses), *call.kwargs
            addresses += addresses[: self.inplace]
            decision = decision or self._look_up(call, key, len(addresses))
            if decision.prepared is not None and report.verifier:
                routed = Routed(call, decision.prepared, addresses)
                report.verifier.check(self.decider.op, self.overload, routed)
            if decision.prepared is not None and (self.decider.is_bare or not report.verifier):
                result = decision.prepared.run(addresses, call.written, call.generator)
        except Decline as decline:
            decision = Decision(str(decline))
        self._note(call, decision)
        return result

    def _look_up(self, call: Call, metadata: Hashable, tensors: int) -> Decision:
        key = metadata, flags()
        decision = self.decisions.get(key)
        if decision is None or not decision.still_holds:
            _, decision = self._decide(call, *self._describe(call))
            self._cached_tensors += tensors + 1
            if self._cached_tensors > MAX_CACHED_TENSORS:
                self.decisions, self._cached_tensors = {}, tensors
            self.decisions[key] = decision
        return decision

    def _describe(self, call: Call) -> tuple[Target, list[Any], dict[str, Any]]:
        tensors: list[TensorSpec] = []
        args = specs_of(call.args, tensors)
        kwargs = dict(zip(call.kwargs, specs_of(call.kwargs.values(), tensors)))
        if not tensors:
            raise Decline("there are no tensors")
        return self.decider.target(tensors[0].device), args, kwargs

    def _decide(
        self, call: Call, target: Target, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Choice, Decision]:
        choice, decision = self.decider.decide(call, target, args, kwargs)
        if choice.planned is None or decision.prepared is None:
            return choice, decision
        plan, due = choice.planned.plan, self._results
        if due not in (None, 1 + plan.returned + len(plan.integers)):
            raise TypeError(f"a plan for {self.decider.op.name} must give {due} results")
        dtypes = {tensor.dtype for tensor in choice.planned.tensors}
        if decision.config is not None and not dtypes <= self._native_dtypes:
            # Support for fp8 and its like varies by op, device and version. Where PyTorch has
            # none, this raises its error.
            (call.writing_to(call.args[0].clone()) if self.inplace else call).natively()
            self._native_dtypes |= dtypes
        return choice, decision

    def _note(self, call: Call, decision: Decision) -> None:
        if report.logs:
            op, backend = self.decider.op.name, self.decider.backend.name
            if self._is_watched(decision.prepared is None):
                decision = guard.marked(decision, (*call.args, *call.kwargs.values()))
            report.note(op, backend, decision, call.args, call.kwargs, self.overload)


def is_inplace(overload: str) -> bool:
    name = overload.partition(".")[0]
    return name.endswith("_") and not name.endswith("__")
