"""Decide, once for each combination of metadata, how an op's calls run."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch

from opreg.core.describe import Describer, describe
from opreg.core.device import CompileError
from opreg.core.op import Op, Target
from opreg.core.plan import Decline, TensorSpec
from opreg.runtime.step import Runner, Step

# The cache is bounded by the tensors that its keys describe, as one key may describe thousands.
MAX_CACHED_TENSORS = 8192


class Planner:
    def __init__(
        self, op: Op, backend: str, force: bool, target: Callable[[torch.device], Target]
    ) -> None:
        self.op = op
        self.backend = backend
        self.force = force
        self.target = cache(target)
        self.triage = None if force else op.triage
        self.describe: Describer = describe
        self.steps: dict[Hashable, Step] = {}
        self._arrivals: deque[tuple[Hashable, int]] = deque()
        self._weight = 0
        self._lock = threading.Lock()
        self._warned = False

    def plan(
        self, tensors: Sequence[TensorSpec], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Step:
        """`args` and `kwargs` are the call's, with specs for tensors; `tensors` lists those."""
        try:
            return self._prepare(tensors, args, kwargs)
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

    def _prepare(
        self, tensors: Sequence[TensorSpec], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Step:
        if not tensors:
            raise Decline("there are no tensors")
        device = tensors[0].device
        for tensor in tensors:
            if tensor.device != device:
                raise Decline("the tensors are on different devices")
            if tensor.misalignment % tensor.dtype.itemsize:
                raise Decline("a tensor's address is not a multiple of its element size")
        target = self.target(device)
        plan = self.op.plan(target, *args, **kwargs)
        target.device.admit(plan)
        if plan.launches:
            entry = target.entries[plan.shape_class]
            if not self.force and entry.prefers_native(plan.size):
                raise Decline(f"native is faster at this size of class {plan.shape_class}")
            reason, config = "supported", entry.config
        else:
            reason, config = "the result is empty: nothing to launch", None
        runner = Runner(plan, target.device, tensors if "out" in kwargs else ())
        self.describe = target.device.describe
        return Step(runner.run, reason, plan.shape_class, config)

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
