"""The only module that patches aten. Its caller holds the scopes' lock."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping
from functools import partial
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


def reconcile(wanted: Mapping[Slot, Planner]) -> None:
    """Leave exactly these slots patched. Those that stay are only pointed at their new planner."""
    for slot, planner in wanted.items():
        if slot in _installed:
            _installed[slot][1].planner = planner
        else:
            _install(slot, planner)
    for slot in _installed.keys() - wanted.keys():
        torch_private.unregister(_installed.pop(slot)[0])


def _install(slot: Slot, planner: Planner) -> None:
    name, key = f"aten::{slot.overload}", slot.dispatch_key
    # Taken afresh each time: a handle dies when the kernel that it points to is unregistered.
    native = torch.library.get_kernel(name, key)
    router = Router(planner, partial(native.call_boxed, torch_private.keyset(key)))
    library = torch.library.Library("aten", "IMPL")
    _installed[slot] = (library, router)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        library.impl(slot.overload, router.route, key, allow_override=True)
    _kept_alive.append(torch.library.get_kernel(name, key))
