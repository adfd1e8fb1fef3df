"""Which back ends there are, and whose device is present."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from opreg import backends
from opreg.core.backend import Backend
from opreg.core.names import match_name


@cache
def known_backends() -> dict[str, Backend]:
    modules = pkgutil.iter_modules(backends.__path__, f"{backends.__name__}.")
    found = (import_module(module.name).BACKEND for module in modules)
    return {backend.name: backend for backend in found}


@cache
def detect() -> Backend | None:
    available = (backend for backend in known_backends().values() if backend.probe().available)
    return next(available, None)


def choose_backend(name: str | None, simulate: bool) -> Backend | None:
    """The back end that these options ask for; `None` if they leave nothing to run on."""
    if name is None:
        return detect() or (known_backends()["portable"] if simulate else None)
    backend = known_backends()[match_name(name, known_backends(), "back end")]
    if not simulate and backend is not detect() and not (evidence := backend.probe()).available:
        raise RuntimeError(
            f"back end {backend.name!r} has no device here: {evidence.detail}. "
            "Pass simulate=True to run its kernels on CPU tensors."
        )
    return backend
