"""The only module that patches aten. Its caller holds the scopes' lock."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial, reduce
from typing import Any, ClassVar, NamedTuple

import torch

from opreg.core import torch_private
from opreg.core.op import Bound, Op
from opreg.runtime import gate, report, sdpa
from opreg.runtime.decide import Decider
from opreg.runtime.invariance.guard import Suspect, suspect
from opreg.runtime.invariance.rules import suspects
from opreg.runtime.router import Router, is_inplace


class Slot(NamedTuple):
    overload: str
    dispatch_key: str


# Torch 2.7, which Ascend's stack is built on, cannot give Python the kernel that a patch replaces.
_CAN_CAPTURE = hasattr(torch.library, "get_kernel")


class GatePatch:
    """The C++ gate, which holds the native kernel and asks Python only when it must."""

    def __init__(self, slot: Slot, decider: Decider | Suspect) -> None:
        self._overload, self._gate = slot.overload, _gate_at(slot)
        self._decider: Decider | Suspect | None = None
        self.point_at(decider)

    def point_at(self, decider: Decider | Suspect) -> None:
        if decider is self._decider:
            return
        if isinstance(decider, Suspect):
            gate.module.open(self._gate, decider.routes, decider, True, Bound.REDUCE)
        else:
            router, traits = (
                gate_router(decider, self._overload),
                _traits(decider.op, self._overload),
            )
            gate.module.open(self._gate, router.routes, router, *traits)
        self._decider = decider

    def remove(self) -> None:
        gate.module.close(self._gate)


class PythonPatch:
    """A Python kernel, for ops that can do without the gate where there is none."""

    # Unregistering frees a kernel that another thread may be about to enter, which crashes PyTorch.
    # A handle keeps it alive, long past the moment that such a thread waits for the GIL.
    _kept_alive: ClassVar[deque[Any]] = deque(maxlen=2**16)

    def __init__(self, slot: Slot, decider: Decider) -> None:
        name, key = f"aten::{slot.overload}", slot.dispatch_key
        if _CAN_CAPTURE:
            # Taken afresh each time: a handle dies when its kernel is unregistered.
            kernel = torch.library.get_kernel(name, key)
            native = partial(kernel.call_boxed, torch_private.keyset(key))
        else:
            native = partial(_through_out, getattr(torch.ops.aten, slot.overload).out)
        self._new_router = partial(Router, native=native, overload=slot.overload)
        self._router = self._new_router(decider)
        self._register(slot, self._route)

    def _register(self, slot: Slot, kernel: Callable[..., Any]) -> None:
        overload, key = slot
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")
            if _CAN_CAPTURE:
                self._library.impl(overload, kernel, key, allow_override=True)
                self._kept_alive.append(torch.library.get_kernel(f"aten::{overload}", key))
            else:
                self._library.impl(overload, kernel, key)

    def point_at(self, decider: Decider) -> None:
        if decider is not self._router.decider:
            self._router = self._new_router(decider)

    @torch_private.hide_from_dynamo
    def _route(self, *args: Any, **kwargs: Any) -> Any:
        return self._router.route(*args, **kwargs)

    def remove(self) -> None:
        torch_private.unregister(self._library)


class SdpaPatch(PythonPatch):
    """The one patch above autograd: see `sdpa`."""

    def __init__(self, slot: Slot, decider: Decider) -> None:
        assert decider.op.function is not None
        self._register(slot, partial(sdpa.attend, decider.op.function))

    def point_at(self, decider: Decider) -> None:
        """The op's function finds the live scope itself."""


_installed: dict[Slot, Any] = {}  # each slot's patch


def slots_of(op: Op, dispatch_key: str) -> list[Slot]:
    """Those of the op's overloads that can be patched here."""
    slots = list(filter(_has_native, (Slot(overload, dispatch_key) for overload in op.overloads)))
    if not slots or gate.why_missing() is None:
        return slots
    return [
        s for s in slots if not op.needs_gate and (_CAN_CAPTURE or not s.overload.endswith(".out"))
    ]


def guarded_slots(dispatch_key: str, backend: str) -> dict[Slot, Suspect]:
    """What `invariant` watches, unless one of our ops has the slot."""
    return {Slot(each, dispatch_key): suspect(each, backend) for each in suspects(dispatch_key)}


def reconcile(wanted: Mapping[Slot, Decider | Suspect]) -> None:
    """Leave exactly these slots patched. Those that stay are only pointed at their new decider."""
    report.tell_gate()  # which may have been loaded since a log began
    for slot, decider in wanted.items():
        if slot in _installed:
            _installed[slot].point_at(decider)
        else:
            _install(slot, decider)
    for slot in _installed.keys() - wanted.keys():
        _installed.pop(slot).remove()


def _install(slot: Slot, decider: Decider | Suspect) -> None:
    if isinstance(decider, Suspect):
        _installed[slot] = GatePatch(slot, decider)
    elif slot.overload == sdpa.OVERLOAD:
        _installed[slot] = SdpaPatch(slot, decider)
    else:
        _installed[slot] = (PythonPatch if gate.why_missing() else GatePatch)(slot, decider)


@cache
def sdpa_slots(dispatch_key: str) -> list[Slot]:
    """None where a vendor, or opreg for a bare chip, has already replaced the whole function."""
    keys = f"Autograd{dispatch_key}", dispatch_key  # the latter is for inference mode
    is_taken = any(torch_private.has_own_kernel(sdpa.OVERLOAD, key) for key in keys)
    return [] if is_taken else [Slot(sdpa.OVERLOAD, key) for key in keys]


@cache  # so that the answer is from before any patch
def _has_native(slot: Slot) -> bool:
    return torch_private.exists(slot.overload) and torch_private.has_native_kernel(*slot)


@cache
def _gate_at(slot: Slot) -> Any:
    name, _, variant = slot.overload.partition(".")
    return gate.module.make_gate(torch_private.qualified(name), variant, slot.dispatch_key)


@lru_cache(maxsize=4096)
def _traits(op: Op, overload: str) -> tuple[bool, int]:
    """Whether Python numbers may stand for its tensors, and the bound on its size."""
    is_tagged = torch.Tag.pointwise in torch_private.aten_overload(overload).tags
    copies = op.bound == Bound.UPDATE and not is_inplace(overload)
    takes_numbers = is_tagged or (op.family == "pointwise" and op.matches != "bits")
    return takes_numbers, Bound.LOOK_UP if copies else op.bound


@lru_cache(maxsize=4096)  # routes outlast a scope, so one that is entered at every step starts warm
def gate_router(decider: Decider, overload: str) -> Router:
    return Router(decider, partial(_call_again, overload), overload)


def _call_again(overload: str, *args: Any, **kwargs: Any) -> Any:
    """Call the overload as the gate was called. From inside the gate that reaches native."""
    parameters = torch_private.schema_of(overload).arguments
    values = [
        gate.as_number(value)
        if isinstance(value, int | float) and "Tensor" in str(parameter.type)
        else value
        for parameter, value in zip(parameters, (*args, *kwargs.values()))
    ]
    keywords = {each.name: value for each, value in zip(parameters, values) if each.kwarg_only}
    return torch_private.aten_overload(overload)(*values[: len(args)], **keywords)


def _through_out(out_overload: Any, source: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Reach the native kernel by the `out=` overload, which stays unpatched for the purpose."""
    tensors = source if isinstance(source, list) else [source]
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return out_overload(source, *args, **kwargs, out=tensors[0].new_empty(0, dtype=dtype))
