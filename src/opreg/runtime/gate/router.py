"""Answer the gate on the calls that it has no verdict on."""

from __future__ import annotations

from functools import partial
from typing import Any

from opreg.core.plan import Decline
from opreg.core.torch_private import aten_overload, hide_from_dynamo, schema_of
from opreg.runtime import gate, report
from opreg.runtime.gate.replay import replay_of
from opreg.runtime.planner import Planner
from opreg.runtime.router import Router, is_inplace
from opreg.runtime.step import Step

# The gate's other answers are a result, a `Replay` to run for this call and all that are alike, and
# the `Step.headroom` of a decline by size.
NATIVE_NOW, NATIVE_ALWAYS = None, False


class GateRouter(Router):
    """One planner's answers for one overload. `verdicts` is where the gate remembers them."""

    def __init__(self, planner: Planner, overload: str) -> None:
        super().__init__(planner, partial(_call_again, overload), is_inplace(overload), overload)
        self.verdicts = gate.module.Verdicts()
        self._results = len(schema_of(overload).returns)

    @hide_from_dynamo
    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: str | None) -> Any:
        """A call that the gate refuses comes here only to be logged."""
        planner = self.planner
        answer: Any = NATIVE_NOW
        try:
            if refusal is not None:
                raise Decline(refusal)
            step, addresses, out = self.look_up(args, kwargs)
            is_patient = planner.op.patient and not planner.force
            self.verdicts.hand_back_below(planner.native_below, planner.dense_below, is_patient)
            if (runner := step.runner) is None:
                answer = NATIVE_ALWAYS if step.headroom is None else step.headroom
            elif runner.returned + 1 != self._results:
                raise TypeError(f"a plan for {planner.op.name} must give {self._results} results")
            elif report.verifier and self.verified(runner, addresses, args, kwargs):
                answer = NATIVE_NOW
            elif step.holds and runner.is_replayable:
                if out is not None and report.logs:  # the replay checks too, but tells nobody
                    runner.claim(addresses, out)
                answer = replay_of(runner, len(addresses) - self.inplace, self.inplace)
            else:
                answer = runner.run(addresses, out)
        except Decline as decline:
            step = Step(None, str(decline))
        if report.logs:
            report.note(planner.op.name, planner.backend, step, args, kwargs, self.overload)
        return answer


def _call_again(overload: str, *args: Any, **kwargs: Any) -> Any:
    """Call the overload as the gate was called. From inside the gate that reaches native."""
    parameters = schema_of(overload).arguments
    values = [
        gate.module.wrap(value)
        if isinstance(value, int | float) and "Tensor" in str(parameter.type)
        else value
        for parameter, value in zip(parameters, (*args, *kwargs.values()))
    ]
    keywords = {each.name: value for each, value in zip(parameters, values) if each.kwarg_only}
    return aten_overload(overload)(*values[: len(args)], **keywords)
