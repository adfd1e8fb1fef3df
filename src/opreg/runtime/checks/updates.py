"""Check a call that updates lists of tensors in place, on copies of those lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opreg.core.describe import describe
from opreg.core.device import CompileError
from opreg.core.memory import is_out_of_memory
from opreg.core.plan import Decline, Plan
from opreg.core.tensors import map_tensors, tensors_in
from opreg.runtime.checks.aside import Call, copy_of
from opreg.runtime.planned import Planned
from opreg.runtime.prepared import Prepared


class OnCopies:
    """The call as a function of the lists that it updates, with one flat result for each."""

    def __init__(self, call: Call, prepared: Prepared) -> None:
        ends = [*accumulate(len(tensors_in(each)) for each in call.args)]
        count = ends.index(prepared.updates) + 1
        self._whole, self._prepared, self.device = call, prepared, prepared.device
        self.call = Call(call.args[:count], {}, partial(self._updated, call.native))
        self.natively = self.call.natively

    def on_kernel(self) -> list[Tensor]:
        return self._updated(self._launch, *self.call.args)

    def bound(self, function: Callable[..., Any] | None = None) -> Callable[[], Any]:
        """The kernel or `function`, to be timed on one set of copies."""
        args, kwargs = self._with_copies(self.call.args)
        return partial(function or self._launch, *args, **kwargs)

    def _launch(self, *args: Any, **kwargs: Any) -> None:
        addresses: list[int] = []
        describe((*args, *kwargs.values(), args[0][0]), addresses)
        self._prepared.run(addresses, tensors_in(args))

    def _updated(self, function: Callable[..., Any], *lists: list[Tensor]) -> list[Tensor]:
        args, kwargs = self._with_copies(lists)
        function(*args, **kwargs)
        return flattened(args[: len(lists)])

    def _with_copies(self, lists: Sequence[list[Tensor]]) -> tuple[list[Any], dict[str, Any]]:
        """The other arguments follow the lists to their device, but keep their dtypes."""
        rest = [*self._whole.args[len(lists) :]], self._whole.kwargs
        args, kwargs = [map_tensors(lambda each: each.to(lists[0][0].device), it) for it in rest]
        return [*map_tensors(lambda each: copy_of(each.detach()), lists), *args], kwargs


def flattened(lists: Sequence[list[Tensor]]) -> list[Tensor]:
    """On the host, where there is room."""
    return [torch.cat([each.detach().cpu().flatten() for each in it]) for it in lists if it]


class UpdateTrial:
    """What `Trial` is to other calls."""

    def __init__(self, call: Call, planned: Planned) -> None:
        self._call, self._planned = call, planned
        self._copies = self._on(planned.plan)
        self._expected = self._copies.natively()
        before = flattened(self._copies.call.args)
        self.is_conclusive = not all(map(torch.equal, before, self._expected))
        self._native: Callable[[], Any] | None = None

    def natively(self) -> None:
        self._native = self._native or self._copies.bound(self._call.native)
        self._native()

    def runner(self, plan: Plan) -> Callable[[], Any]:
        return self._on(plan).bound()

    def fault(self, plan: Plan) -> str | None:
        copies = self._on(plan)
        try:
            ours = copies.on_kernel()
        except Exception as error:
            if isinstance(error, Decline | CompileError) or is_out_of_memory(error):
                raise
            return f"the kernel raised {type(error).__name__}: {error}"
        call = copies.call.on_host(copies.device)
        return call.mismatch(self._planned.op, ours, self._expected)

    def _on(self, plan: Plan) -> OnCopies:
        prepared = Prepared(plan, self._planned.target.device, self._planned.written_with)
        return OnCopies(self._call, prepared)
