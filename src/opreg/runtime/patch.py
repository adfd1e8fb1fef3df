"""The only module that patches aten. Its caller holds the scopes' lock."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping
from functools import cache, lru_cache, partial, reduce
from typing import Any, ClassVar, NamedTuple

import torch

from opreg.core import torch_private
from opreg.core.op import Op
from opreg.runtime import gate, report
from opreg.runtime.gate.router import GateRouter
from opreg.runtime.planner import Planner
from opreg.runtime.router import Router, is_inplace


class Slot(NamedTuple):
    overload: str
    dispatch_key: str


# Torch 2.7, which Ascend's stack is built on, cannot give Python the kernel that a patch replaces.
_CAN_CAPTURE = hasattr(torch.library, "get_kernel")

# Ops that take Python numbers for tensors as pointwise ones do, without being tagged so.
_UNTAGGED_POINTWISE = ("floor_divide", "rsub")

# Ops whose result is not as large as their tensors broadcast: see `gate/size.h`.
_REACH = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "argmax", "argmin", "topk"), "REDUCES"),
    **dict.fromkeys(("index", "index_select"), "SELECTS"),
    **dict.fromkeys(("index_add_", "index_copy_", "scatter_", "scatter_add_"), "UPDATES"),
    "cat": "JOINS",
}


class GatePatch:
    """The C++ gate, which holds the native kernel and asks Python only when it must."""

    def __init__(self, slot: Slot, planner: Planner) -> None:
        self._overload, self._gate = slot.overload, _gate_at(slot)
        self._planner: Planner | None = None
        self.point_at(planner)

    def point_at(self, planner: Planner) -> None:
        if planner is not self._planner:
            router = _gate_router(planner, self._overload)
            self._gate.open(router.answer, router.verdicts)
            self._planner = planner

    def remove(self) -> None:
        self._gate.close()


class PythonPatch:
    """A Python kernel, for ops that can do without the gate where there is none."""

    # Unregistering frees a kernel that another thread may be about to enter, which crashes PyTorch.
    # A handle keeps it alive, long past the moment that such a thread waits for the GIL.
    _kept_alive: ClassVar[deque[Any]] = deque(maxlen=2**16)

    def __init__(self, slot: Slot, planner: Planner) -> None:
        name, key = f"aten::{slot.overload}", slot.dispatch_key
        if _CAN_CAPTURE:
            # Taken afresh each time: a handle dies when its kernel is unregistered.
            kernel = torch.library.get_kernel(name, key)
            native = partial(kernel.call_boxed, torch_private.keyset(key))
        else:
            native = partial(_through_out, getattr(torch.ops.aten, slot.overload).out)
        self._router = Router(planner, native, is_inplace(slot.overload), slot.overload)
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")
            if _CAN_CAPTURE:
                self._library.impl(slot.overload, self._router.route, key, allow_override=True)
                self._kept_alive.append(torch.library.get_kernel(name, key))
            else:
                self._library.impl(slot.overload, self._router.route, key)

    def point_at(self, planner: Planner) -> None:
        self._router.planner = planner

    def remove(self) -> None:
        torch_private.unregister(self._library)


_installed: dict[Slot, GatePatch | PythonPatch] = {}


def slots_of(op: Op, dispatch_key: str) -> list[Slot]:
    """Those of the op's overloads that can be patched here."""
    slots = list(filter(_has_native, (Slot(overload, dispatch_key) for overload in op.overloads)))
    if not slots or gate.why_missing() is None:
        return slots
    return [s for s in slots if not op.gated and (_CAN_CAPTURE or not s.overload.endswith(".out"))]


def reconcile(wanted: Mapping[Slot, Planner]) -> None:
    """Leave exactly these slots patched. Those that stay are only pointed at their new planner."""
    report.tell_gate()  # which may have been loaded since a log began
    for slot, planner in wanted.items():
        if slot in _installed:
            _installed[slot].point_at(planner)
        else:
            _install(slot, planner)
    for slot in _installed.keys() - wanted.keys():
        _installed.pop(slot).remove()


def _install(slot: Slot, planner: Planner) -> None:
    _installed[slot] = (PythonPatch if gate.why_missing() else GatePatch)(slot, planner)


@cache  # so that the answer is from before any patch
def _has_native(slot: Slot) -> bool:
    return torch_private.exists(slot.overload) and torch_private.has_native_kernel(*slot)


@cache
def _gate_at(slot: Slot) -> Any:
    name, _, variant = slot.overload.partition(".")
    is_tagged = torch.Tag.pointwise in torch_private.aten_overload(slot.overload).tags
    takes_numbers = is_tagged or name.removesuffix("_") in _UNTAGGED_POINTWISE
    parameters = {each.name for each in torch_private.schema_of(slot.overload).arguments}
    usual = "LOOKS_UP" if parameters & {"index", "indices"} else "BROADCASTS"
    reach = getattr(gate.module.Reach, _REACH.get(name, usual))
    return gate.module.Gate(f"aten::{name}", variant, slot.dispatch_key, takes_numbers, reach)


# Verdicts outlast a scope, so that one which is entered at every step starts warm.
_gate_router = lru_cache(maxsize=4096)(GateRouter)


def _through_out(out_overload: Any, source: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Reach the native kernel by the `out=` overload, which stays unpatched for the purpose."""
    tensors = source if isinstance(source, list) else [source]
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return out_overload(source, *args, **kwargs, out=tensors[0].new_empty(0, dtype=dtype))
