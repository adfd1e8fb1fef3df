"""The hot path: describe a call, look up its step, and run that or the native kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from opreg.core.describe import describe
from opreg.core.plan import Decline, TensorSpec
from opreg.core.torch_private import hide_from_dynamo
from opreg.runtime import gate, report
from opreg.runtime.checks.aside import Call, Routed
from opreg.runtime.planner import Planner
from opreg.runtime.step import Runner, Step

LONG_LIST = 8

_ORDINARY_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


class Router:
    """Stands in for one native kernel. Its planner changes with the scope."""

    def __init__(
        self,
        planner: Planner,
        native: Callable[..., Any],
        inplace: bool = False,
        overload: str = "",
    ) -> None:
        self.planner = planner
        self.native = native
        self.inplace = inplace
        self.overload = overload  # empty for direct calls
        self._native_dtypes = set(_ORDINARY_DTYPES)

    @hide_from_dynamo
    def route(self, *args: Any, **kwargs: Any) -> Any:
        planner, result = self.planner, None
        was_inside = gate.exchange_inside(True)
        try:
            try:
                step, addresses, out = self.look_up(args, kwargs)
                if step.runner is not None and not (
                    report.verifier and self.verified(step.runner, addresses, args, kwargs)
                ):
                    result = step.runner.run(addresses, out)
            except Decline as decline:
                step = Step(None, str(decline))
            if report.logs:
                report.note(planner.op.name, planner.backend, step, args, kwargs, self.overload)
            return self.native(*args, **kwargs) if result is None else result
        finally:
            gate.exchange_inside(was_inside)

    def verified(
        self, runner: Runner, addresses: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """Whether the scope has checked the kernel on the side, so that the call goes native."""
        if (verifier := report.verifier) is not None:
            call = Call(args, kwargs, self.native, self.inplace)
            verifier.check(self.planner.op, self.overload, Routed(call, runner, addresses))
        return verifier is not None

    def look_up(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Step, list[int], torch.Tensor | None]:
        """The call's step, its tensors' addresses, and the one of them that it writes."""
        planner = self.planner
        addresses: list[int] = []
        if planner.triage is not None and len(args[0]) > LONG_LIST:
            try:
                planner.triage(planner.target(args[0][0].device), args[0])
            except Decline as decline:
                return Step(None, str(decline)), addresses, None
        values = (*args, *kwargs.values()) if kwargs else args
        key = planner.describe(values, addresses) or describe(values, addresses)
        if kwargs:
            key = (key, *kwargs)
        if planner.op.ambient is not None:
            key = (key, *planner.op.ambient().values())
        out = kwargs.get("out")
        if self.inplace:
            key, out = (key, "inplace"), args[0]
            addresses.append(addresses[0])
        return planner.steps.get(key) or self._plan(planner, key, args, kwargs), addresses, out

    def _plan(
        self, planner: Planner, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Step:
        tensors: list[TensorSpec] = []
        step = planner.plan(Call(args, kwargs, self.native, self.inplace), tensors)
        for tensor in tensors:
            if tensor.dtype not in self._native_dtypes and step.config is not None:
                # Support for fp8 and its like varies by op, device and version. Where PyTorch has
                # none, this raises its error.
                first = args[0].clone() if self.inplace else args[0]
                self.native(first, *args[1:], **kwargs)
                self._native_dtypes.add(tensor.dtype)
        planner.remember(key, step, len(tensors))
        return step


def is_inplace(overload: str) -> bool:
    name = overload.partition(".")[0]
    return name.endswith("_") and not name.endswith("__")
