"""Refuse, inside a module's forward, a call that could give a token other bits in another batch.

The gate asks only about such calls, so those that keep the promise pay nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from math import inf
from types import FrameType
from typing import Any

import torch

from opreg.core.tensors import tensors_in
from opreg.core.torch_private import (
    backward_pass_id,
    code_of_module_call,
    hide_from_dynamo,
    qualified,
)
from opreg.runtime import gate, report
from opreg.runtime.decision import Decision
from opreg.runtime.invariance.rules import Watch

NO_ORDER = "opreg has no kernel that fixes its order of summation"
MODULE_CALL = code_of_module_call()


@hide_from_dynamo
def is_in_forward() -> bool:
    """Hooks would tell the same, but would slow every module down."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            return True
        if code.co_name == "forward" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False


def may_round(values: Sequence[Any]) -> bool:
    """Sums of integers, and sums of nothing, are the same in any order."""
    tensors = list(tensors_in(values))
    asked = [each for each in values if isinstance(each, torch.dtype)]
    dtypes = asked or [each.dtype for each in tensors]
    rounds = any(each.is_floating_point or each.is_complex for each in dtypes)
    return rounds and all(each.numel() for each in tensors[:1])


def refusal(op: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"invariant=True: a module's forward calls {op}, whose result could depend on the batch: "
        f"{reason}. If no token's logits depend on it, call it under opreg.use(invariant=False)."
    )


def marked(decision: Decision, values: Sequence[Any]) -> Decision:
    """As `record()` shows a call that the guard would have refused."""
    if not may_round(values) or (backward_pass_id() != -1 and not torch.is_grad_enabled()):
        return decision
    return decision._replace(reason=f"{report.NOT_INVARIANT}{decision.reason}")


class Suspect:
    """The `Router` of an overload that opreg has no kernel for. All its calls go native."""

    is_in_forward = staticmethod(is_in_forward)

    def __init__(self, overload: str, backend: str) -> None:
        self.overload, self.backend = overload, backend
        self.routes = gate.module.Routes(False, Watch.CALLS)

    @hide_from_dynamo
    def floor(self, _: torch.Tensor) -> tuple[float, float, bool]:
        return inf, inf, False

    @hide_from_dynamo
    def object_to(self, values: list[Any], *_: Any) -> None:
        if may_round(values):
            raise refusal(qualified(self.overload), NO_ORDER)

    @hide_from_dynamo
    def note(self, values: list[Any], *_: Any) -> None:
        if (decision := marked(Decision(NO_ORDER), values)).reason != NO_ORDER:
            report.note(self.overload.partition(".")[0], self.backend, decision, values, {})


suspect = cache(Suspect)
