"""Which back ends there are, and whose device is present."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from opreg import backends
from opreg.core.backend import Backend, Evidence
from opreg.core.names import match_name

ENTRY_POINTS = "opreg.backends"


@cache
def _discover() -> tuple[dict[str, Backend], dict[str, Evidence]]:
    """The back ends, and the plug-ins that failed to load."""
    found, broken = {}, {}
    # Plug-ins come first in detection: some vendors' cards answer to `torch.cuda` as well.
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            backend = entry.load()
            if not isinstance(backend, Backend):
                raise TypeError(f"{entry.value} is not a Backend")
            found[backend.name] = backend
        except Exception as error:
            broken[entry.name] = Evidence(False, f"the plug-in failed to load: {error!r}")
    for module in pkgutil.iter_modules(backends.__path__, f"{backends.__name__}."):
        backend = import_module(module.name).BACKEND
        found.setdefault(backend.name, backend)
    return found, broken


def known_backends() -> dict[str, Backend]:
    return _discover()[0]


@cache
def _probe(backend: Backend) -> Evidence:
    try:
        return backend.probe()
    except Exception as error:
        return Evidence(False, f"its probe failed: {error!r}")


def survey() -> dict[str, Evidence]:
    """The evidence for and against every back end."""
    return {name: _probe(backend) for name, backend in known_backends().items()} | _discover()[1]


@cache
def detect() -> Backend | None:
    return next((b for b in known_backends().values() if _probe(b).available), None)


def choose_backend(name: str | None, simulate: bool) -> Backend | None:
    """The back end that these options ask for; `None` if they leave nothing to run on."""
    found, broken = _discover()
    if name is None:
        return detect() or (found["portable"] if simulate else None)
    name = match_name(name, [*found, *broken], "back end")
    if name not in found:
        raise RuntimeError(f"back end {name!r} cannot be used: {broken[name].detail}")
    if not simulate and not (evidence := _probe(found[name])).available:
        raise RuntimeError(
            f"back end {name!r} has no device here: {evidence.detail}. "
            "simulate=True, or --simulate for `run` and `tune`, runs its kernels on CPU tensors."
        )
    return found[name]


def real_or_simulated(name: str | None) -> tuple[Backend, bool]:
    """The named or detected back end, and whether it can only be simulated here."""
    backend = choose_backend(name, simulate=True)
    assert backend is not None
    return backend, backend is not detect()
