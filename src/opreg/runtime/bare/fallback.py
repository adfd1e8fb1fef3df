"""The kernel of every aten overload for which a bare chip has none, and opreg's has declined."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opreg.core import torch_private
from opreg.core.backend import Backend
from opreg.core.describe import describe
from opreg.core.device import BARE_TYPES
from opreg.core.plan import Decline
from opreg.core.tensors import map_tensors, tensors_in
from opreg.runtime import gate, report
from opreg.runtime.bare import calls, forms
from opreg.runtime.bare.rules import COMPOSITES, RULES, decomposition_of
from opreg.runtime.registry import shipped_ops

MERGED_DIMS = 5  # that the pointwise kernel of a chip with few cores walks

_libraries: list[torch.library.Library] = []  # which unregister their kernels when they are freed


class _Progress(threading.local):
    def __init__(self) -> None:
        self.calls: list[
            tuple[str, Hashable]
        ] = []  # that are being taken apart, the outermost first
        self.is_asking = False  # for the reason that a kernel declines


_progress = _Progress()


@cache
def install(backend: Backend) -> None:
    """For the rest of the process, and before any patch, which takes these for native kernels."""
    if reason := gate.why_missing():
        raise RuntimeError(
            f"{backend.name} needs opreg's C++ gate, which cannot be built: {reason}"
        )
    BARE_TYPES.add(backend.device_type)
    _share_the_cpus_generator(torch.get_device_module(backend.device_type))
    torch.backends.mha.set_fastpath_enabled(False)  # whose ops have no decomposition
    key = backend.dispatch_key
    served = [
        overload
        for overload in torch_private.aten_overloads()
        if overload in backend.set_aside or _is_missing(overload, key)
    ]
    fallback = Fallback(backend, frozenset(served))
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for overload in served:
            torch_private.override(library, overload, partial(fallback.serve, overload), key)
        for overload, composite in COMPOSITES.items():
            if not torch_private.has_own_kernel(overload, key):
                torch_private.override(library, overload, composite, key)
                torch_private.override(library, overload, composite, f"Autograd{key}")


def _share_the_cpus_generator(module: Any) -> None:
    """Random ops take their seeds from it. Checkpointing asks each device for its state."""
    if not hasattr(module, "get_rng_state"):
        module.get_rng_state = lambda device=None: torch.get_rng_state()
        module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)


def _is_missing(overload: str, key: str) -> bool:
    is_due = overload in RULES or torch_private.varies_by_device(overload)
    return is_due and not torch_private.has_own_kernel(overload, key)


class Fallback:
    def __init__(self, backend: Backend, served: frozenset[str]) -> None:
        self._device_type = backend.device_type
        self._served = served
        self._ops = {each: op.name for op in shipped_ops(backend).values() for each in op.overloads}

    @torch_private.hide_from_dynamo
    def serve(self, overload: str, /, *args: Any, **kwargs: Any) -> Any:
        if _progress.is_asking:
            raise Decline
        _progress.calls.append((overload, describe([*args, *kwargs.values()], [])))
        try:
            return self._take_apart(overload, args, kwargs)
        except Decline as decline:
            cause = str(decline)
            calls.on_meta(overload, args, kwargs)  # bad input gets PyTorch's own error
            raise self._refusal(overload, cause, args, kwargs) from None
        finally:
            _progress.calls.pop()

    def _take_apart(self, overload: str, args: Any, kwargs: dict[str, Any]) -> Any:
        # PyTorch's decompositions end in primitives that call the op again, with operands of one
        # dtype and shape. If the kernel declines those too, the same call comes round.
        if _progress.calls[-1] in _progress.calls[:-1]:
            raise Decline
        if overload not in RULES and (shared := torch_private.kernel_for_all_devices(overload)):
            return calls.call(overload, args, kwargs, shared)  # the chip's own is set aside
        tensors = tensors_in([args, *kwargs.values()])
        if any(each.device.type != self._device_type for each in tensors):
            return calls.call(overload, *calls.on_one_device(overload, args, kwargs))
        if overload not in RULES and (functional := forms.functional_of(overload)):
            # One that the device has of its own, or a composite, may call this very overload.
            is_served = functional in self._served
            compute = partial(calls.call if is_served else self._decompose, functional)
            if is_served or decomposition_of(functional):
                return forms.write(overload, functional, compute, args, kwargs)
        return self._decompose(overload, args, kwargs)

    def _decompose(self, overload: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in([args, *kwargs.values()])
        schema = torch_private.schema_of(overload)
        is_new = not schema.is_mutable and not any(each.alias_info for each in schema.returns)
        if is_new and not all(each.numel() for each in tensors):
            layouts = calls.on_meta(overload, args, kwargs)
            if tensors_in(layouts) and not any(each.numel() for each in tensors_in(layouts)):
                return map_tensors(partial(torch.empty_like, device=tensors[0].device), layouts)
        if is_new and overload in self._ops and (dense := _densely(overload, args)):
            return calls.call(overload, dense, kwargs)
        if (decomposition := decomposition_of(overload)) is None:
            raise Decline
        if (result := decomposition(*args, **kwargs)) is NotImplemented:
            raise Decline("PyTorch's decomposition does not cover these arguments")
        return map_tensors(partial(_apart_from, tensors), result) if is_new else result

    def _refusal(self, overload: str, cause: str, args: Any, kwargs: dict[str, Any]) -> Exception:
        if not cause and overload in self._ops:
            cause = self._why_declined(overload, partial(calls.call, overload, args, kwargs))
        cause = cause or "opreg has no kernel for it, and it does not decompose into ops that do"
        outermost, _ = _progress.calls[0]
        needed = f", which aten::{outermost} needs," * (outermost != overload)
        return NotImplementedError(
            f"aten::{overload}{needed} cannot run on {self._device_type}: {cause}"
        )

    def _why_declined(self, overload: str, call: Callable[[], object]) -> str:
        """The gate gives its reasons only to a log, so the call is made again with one attached."""
        op = self._ops[overload]
        _progress.is_asking = True
        try:
            with report.record() as log:
                call()
        except Decline:
            pass
        finally:
            _progress.is_asking = False
        reasons = [row.reason for row in log.rows if row.op == op and row.path == "native"]
        if not reasons:
            return f"opreg's {op} is not enabled, and the device has no kernel of its own"
        return f"opreg's {op} declines the call, as {reasons[-1]}"


def _densely(overload: str, args: Any) -> Any:
    """A pointwise op's arguments in one layout, if they have more dims than every kernel takes."""
    tensors = [each for each in tensors_in(args) if each.dim()]
    is_pointwise = torch.Tag.pointwise in torch_private.aten_overload(overload).tags
    if not is_pointwise or all(each.dim() <= MERGED_DIMS for each in tensors):
        return None
    shape = torch.broadcast_tensors(*tensors)[0].shape
    if all(each.shape == shape and each.is_contiguous() for each in tensors):
        return None
    return map_tensors(lambda each: each.expand(shape).contiguous() if each.dim() else each, args)


def _apart_from(inputs: list[Tensor], result: Tensor) -> Tensor:
    """Decompositions are written for compilers, and may return an input or an expanded view."""
    is_shared = any(torch_private.shares_storage(result, each) for each in inputs)
    repeats = any(size > 1 and not step for size, step in zip(result.shape, result.stride()))
    return result.clone() if is_shared or repeats else result
