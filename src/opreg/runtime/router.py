"""The hot path: describe a call, look up its step, and run that or the native kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.describe import describe
from opreg.core.plan import Decline, Resize, TensorSpec
from opreg.core.torch_private import hide_from_dynamo
from opreg.runtime import report
from opreg.runtime.planner import Planner
from opreg.runtime.step import Step
from opreg.runtime.trial import Call

LONG_LIST = 8

_ORDINARY_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


class Router:
    """Stands in for one native kernel. Its planner changes with the scope."""

    def __init__(self, planner: Planner, native: Callable[..., Tensor]) -> None:
        self.planner = planner
        self.native = native
        self._native_dtypes = set(_ORDINARY_DTYPES)

    @hide_from_dynamo
    def route(self, *args: Any, **kwargs: Any) -> Tensor:
        planner = self.planner
        addresses: list[int] = []
        values = (*args, *kwargs.values()) if kwargs else args
        try:
            if planner.triage is not None and len(args[0]) > LONG_LIST:
                planner.triage(planner.target(args[0][0].device), args[0])
            key = planner.describe(values, addresses) or describe(values, addresses)
            if kwargs:
                key = (key, *kwargs)
            step = planner.steps.get(key) or self._plan(planner, key, args, kwargs)
            if step.run is not None:
                result = step.run(addresses, kwargs.get("out"))
                if report.logs:
                    report.note(planner.op.name, planner.backend, step, args, kwargs)
                return result
        except Decline as decline:
            step = Step(None, str(decline))
        except Resize as resize:
            shape, strides = resize.result[:2]
            kwargs["out"].resize_(shape).as_strided_(shape, strides)
            return self.route(*args, **kwargs)
        if report.logs:
            report.note(planner.op.name, planner.backend, step, args, kwargs)
        return self.native(*args, **kwargs)

    def _plan(
        self, planner: Planner, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Step:
        tensors: list[TensorSpec] = []
        step = planner.plan(Call(args, kwargs, self.native), tensors)
        for tensor in tensors:
            if tensor.dtype not in self._native_dtypes and step.config is not None:
                # Support for fp8 and its like varies by op, device and version. Where PyTorch has
                # none, this raises its error.
                self.native(*args, **kwargs)
                self._native_dtypes.add(tensor.dtype)
        planner.remember(key, step, len(tensors))
        return step
