"""The only module that patches aten. Its caller holds the scopes' lock."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from opreg.core import torch_private
from opreg.runtime.planner import Planner
from opreg.runtime.router import Router


class Slot(NamedTuple):
    overload: str
    dispatch_key: str


_installed: dict[Slot, tuple[torch.library.Library, Router]] = {}

# Unregistering frees a kernel that another thread may be about to enter, which crashes PyTorch.
# A handle keeps it alive, long past the moment that such a thread waits for the GIL.
_kept_alive: deque[Any] = deque(maxlen=2**16)


# Torch 2.7, which Ascend's stack is built on, cannot hand out the kernel that a patch replaces.
_CAN_CAPTURE = hasattr(torch.library, "get_kernel")


def reconcile(wanted: Mapping[Slot, Planner]) -> None:
    """Leave exactly these slots patched. Those that stay are only pointed at their new planner."""
    for slot, planner in wanted.items():
        if slot in _installed:
            _installed[slot][1].planner = planner
        elif _CAN_CAPTURE or not slot.overload.endswith(".out"):
            _install(slot, planner)
    for slot in _installed.keys() - wanted.keys():
        torch_private.unregister(_installed.pop(slot)[0])


def _install(slot: Slot, planner: Planner) -> None:
    name, key = f"aten::{slot.overload}", slot.dispatch_key
    if _CAN_CAPTURE:
        # Taken afresh each time: a handle dies when the kernel that it points to is unregistered.
        native = partial(torch.library.get_kernel(name, key).call_boxed, torch_private.keyset(key))
    else:
        native = partial(_through_out, getattr(torch.ops.aten, slot.overload).out)
    router = Router(planner, native, inplace=slot.overload.partition(".")[0].endswith("_"))
    library = torch.library.Library("aten", "IMPL")
    _installed[slot] = (library, router)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        if _CAN_CAPTURE:
            library.impl(slot.overload, router.route, key, allow_override=True)
            _kept_alive.append(torch.library.get_kernel(name, key))
        else:
            library.impl(slot.overload, router.route, key)


def _through_out(out_overload: Any, source: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Reach the native kernel by the `out=` overload, which stays unpatched for the purpose."""
    tensors = source if isinstance(source, list) else [source]
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return out_overload(source, *args, **kwargs, out=tensors[0].new_empty(0, dtype=dtype))
