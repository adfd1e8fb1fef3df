"""The hot path: describe a call, look up its step, and run that or the native kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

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

    def __init__(self, planner: Planner, native: Callable[..., Any], inplace: bool = False) -> None:
        self.planner = planner
        self.native = native
        self.inplace = inplace
        self._native_dtypes = set(_ORDINARY_DTYPES)

    @hide_from_dynamo
    def route(self, *args: Any, **kwargs: Any) -> Any:
        planner = self.planner
        addresses: list[int] = []
        values = (*args, *kwargs.values()) if kwargs else args
        try:
            if planner.triage is not None and len(args[0]) > LONG_LIST:
                planner.triage(planner.target(args[0][0].device), args[0])
            key = planner.describe(values, addresses) or describe(values, addresses)
            if kwargs:
                key = (key, *kwargs)
            if planner.op.ambient is not None:
                key = (key, *planner.op.ambient().values())
            out = kwargs.get("out")
            if self.inplace:
                key, out = (key, "inplace"), args[0]
                addresses.append(addresses[0])
            step = planner.steps.get(key) or self._plan(planner, key, args, kwargs)
            if step.run is not None:
                result = step.run(addresses, out)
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
